//! QP 1, the general services QP: sends and receives MADs as RoCEv2 packets.

use crate::protocol::Mad;
use bnxt_re_backend::{Gid, Key, QpNum};
use bnxt_re_emulator::transport::roce::{
    Batch, Capture, Header, IpUdpFields, Operation, Port, icrc,
};
use bnxt_re_hw::{Psn, WqeType};
use std::convert::Infallible;

const QP: QpNum = QpNum(1);
/// The well-known Q_Key of QP 1.
const QKEY: Key = Key(0x8001_0000);
const SEND: Operation = Operation::Datagram(WqeType::SEND);
/// Room for the most that a port reads at once.
const BATCH_BYTES: usize = 1 << 18;

pub struct Qp1 {
    batch: Batch,
    psn: Psn,
    pub capture: Option<Capture>,
}

impl Qp1 {
    pub fn new(capture: Option<Capture>) -> Self {
        Self { batch: Batch::new(BATCH_BYTES), psn: Psn::default(), capture }
    }

    /// Makes a MAD's packet, for `transmit` to seal and send.
    pub fn send(&mut self, from: Gid, to: Gid, mad: &Mad, transmit: impl FnOnce(&mut Batch)) {
        let header = Header { key: QKEY, from: QP, ..Header::only(SEND, QP, self.psn) };
        self.psn = self.psn.plus(1);
        self.batch.entries.clear();
        let Ok(()) = self.batch.push(IpUdpFields::between(from, to), &header, Mad::BYTES, |room| {
            room.copy_from_slice(&mad.encode());
            Ok::<_, Infallible>(())
        });
        transmit(&mut self.batch);
        self.capture.as_ref().inspect(|capture| capture.record(self.batch.packets()));
    }

    /// Reads one batch, and returns its valid MADs with their sources. `None` if the port is empty.
    pub fn receive(&mut self, port: &mut dyn Port) -> Option<Vec<(Gid, Mad)>> {
        self.batch.entries.clear();
        port.receive(&mut self.batch);
        let Batch { bytes, entries } = &mut self.batch;
        entries.first()?;
        let read = entries.iter_mut().map(|entry| {
            let packet = &bytes[entry.range.clone()];
            let is_intact = icrc::check(&mut entry.envelope, packet);
            let (header, payload) = Header::decode(packet).filter(|_| is_intact)?;
            let is_ours = (header.operation, header.to, header.key) == (SEND, QP, QKEY);
            Some((entry.envelope.source, Mad::decode(&packet[payload]).filter(|_| is_ours)?))
        });
        let read: Vec<_> = read.collect();
        if let Some(capture) = self.capture.as_ref().filter(|capture| !capture.has_every_host()) {
            let each = self.batch.packets().zip(&read);
            let kept =
                each.filter(|((_, packet), mad)| mad.is_some() || capture.admits_unmatched(packet));
            capture.record(kept.map(|(packet, _)| packet));
        }
        Some(read.into_iter().flatten().collect())
    }
}
