//! Management datagrams as RoCEv2 packets between two QPs 1.

use super::mad::Mad;
use crate::transport::roce::{Batch, Capture, Envelope, Header, Operation, Port, icrc};
use bnxt_re_backend::{Gid, Key, QpNum};
use bnxt_re_hw::{Psn, WqeType};
use std::convert::Infallible;

const QP: QpNum = QpNum(1);
const QKEY: Key = Key(0x8001_0000);
const SEND: Operation = Operation::Datagram(WqeType::SEND);
/// Room for whatever a port reads at once.
const BATCH_BYTES: usize = 1 << 18;

/// QP 1.
pub struct Datagrams {
    batch: Batch,
    psn: u32,
    pub capture: Option<Capture>,
}

impl Datagrams {
    pub fn new(capture: Option<Capture>) -> Self {
        Self { batch: Batch::new(BATCH_BYTES), psn: 0, capture }
    }

    /// Sends one through the port. Without a port it is only captured.
    pub fn send(&mut self, port: Option<&mut dyn Port>, from: Gid, to: Gid, mad: &Mad) {
        let header = Header::only(SEND, QP, Psn::from_bits(self.psn));
        self.psn = (self.psn + 1) & 0xff_ffff;
        self.batch.entries.clear();
        let (envelope, header) =
            (Envelope::between(from, to), Header { key: QKEY, from: QP, ..header });
        let Ok(()) = self.batch.push(envelope, &header, Mad::BYTES, |room| {
            room.copy_from_slice(&mad.encode());
            Ok::<_, Infallible>(())
        });
        match port {
            Some(port) => port.send(&mut self.batch),
            None => self.batch.seal(0),
        }
        self.capture.as_ref().inspect(|capture| capture.record(self.batch.packets()));
    }

    /// The sound ones among some of what has come, each with its source. `None` if nothing has.
    pub fn receive(&mut self, port: &mut dyn Port) -> Option<Vec<(Gid, Mad)>> {
        self.batch.entries.clear();
        port.receive(&mut self.batch);
        let Batch { bytes, entries } = &mut self.batch;
        entries.first()?;
        let read = entries.iter_mut().map(|entry| {
            let packet = &bytes[entry.range.clone()];
            let is_whole = icrc::check(&mut entry.envelope, packet);
            let (header, payload) = Header::decode(packet).filter(|_| is_whole)?;
            let is_ours = (header.operation, header.to, header.key) == (SEND, QP, QKEY);
            Some((entry.envelope.source, Mad::decode(&packet[payload]).filter(|_| is_ours)?))
        });
        let read: Vec<_> = read.collect();
        if let Some(capture) = &self.capture {
            let each = self.batch.packets().zip(&read);
            let kept =
                each.filter(|((_, packet), mad)| mad.is_some() || capture.admits_stray(packet));
            capture.record(kept.map(|(packet, _)| packet));
        }
        Some(read.into_iter().flatten().collect())
    }
}
