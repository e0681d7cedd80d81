//! The hooks that record one NIC's doorbells, WQEs, incoming requests and CQEs.

use super::record::{Arrival, DeviceInfo, MAX_BYTES, QpInfo, ReceiveInfo, Record, SendInfo};
use super::recording::Writer;
use bnxt_re_backend::{CqId, OsContext, QpSpec, ReceiveSource, Refusal, Result, Transport};
use bnxt_re_backend::{host_name, this_host};
use bnxt_re_emulator::hooks::{Hooks, PostedReceive, PostedSend, QpView, Receiver};
use bnxt_re_emulator::transport::shm::Fragment;
use bnxt_re_emulator::{GRH_BYTES, Nic};
use bnxt_re_hw::{Cqe, CqeType, Doorbell, MAX_SGE, Sge};
use bnxt_re_os::{Barrier, BiasedLock, Span};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// To save clock reads, a WQE reuses its doorbell's time, and a receive CQE its message's time.
pub struct Recorder {
    writer: BiasedLock<Writer>,
    payloads: bool,
    is_in_cluster: bool,
}

/// Copies a WQE into an array, and returns the array and the number of words used.
#[inline]
fn flatten(header: [u64; 4], sges: impl Iterator<Item = Sge>) -> ([u64; 4 + 2 * MAX_SGE], usize) {
    let (mut words, mut used) = ([0; _], header.len());
    words[..used].copy_from_slice(&header);
    for sge in sges.take(MAX_SGE) {
        words[used..used + 2].copy_from_slice(&sge.to_words());
        used += 2;
    }
    (words, used)
}

impl Recorder {
    pub fn open(path: &Path, nic: &Nic) -> Result<Self> {
        let (identity, fabric) = (nic.identity(), nic.fabric());
        let mut writer = Writer::open(path).in_order_to(format_args!(
            "record in {}, which `bnxt-re run --trace` or `Trace::create` should have made",
            path.display()
        ))?;
        let info = (DeviceInfo::new().with_process(identity.process).with_device(identity.device))
            .with_has_rank(identity.rank.is_some())
            .with_rank(identity.rank.unwrap_or(0));
        // A cluster's hosts count as one fabric, so that flows can cross between them. They take QP
        // numbers from different ranges.
        let folder = this_host().and(fabric.path().parent()).unwrap_or(fabric.path());
        let folder = folder.metadata().map(|folder| (folder.dev(), folder.ino())).ok();
        let fabric = BuildHasherDefault::<DefaultHasher>::new().hash_one(folder);
        let program = std::fs::read("/proc/self/comm").unwrap_or_default();
        let host = this_host().map(|host| format!(" on {}", host_name(host))).unwrap_or_default();
        let program = &[program.trim_ascii(), host.as_bytes()].concat();
        Record::Device { info, fabric, program }.append_to(writer.now());
        let (payloads, is_in_cluster) = (writer.wants_payloads, this_host().is_some());
        Ok(Self { writer: BiasedLock::new(writer, Barrier::new()), payloads, is_in_cluster })
    }
}

impl Hooks for Recorder {
    fn qp_created(&self, qp: &QpView<'_>, spec: &QpSpec) {
        let mut info =
            (QpInfo::new().with_number(qp.number.0).with_is_variable(spec.send_geometry.variable))
                .with_is_datagram(qp.transport == Transport::Ud);
        if let ReceiveSource::Shared(srq) = spec.receives {
            info = info.with_has_srq(true).with_srq(srq.0);
        }
        Record::Qp { info, handle: spec.handle }.append_to(self.writer.lock().now());
    }

    fn doorbell(&self, doorbell: Doorbell) {
        Record::Doorbell(doorbell).append_to(self.writer.lock().now());
    }

    fn send(&self, qp: &QpView<'_>, posted: &PostedSend<'_>) {
        let info = (SendInfo::new().with_qp(qp.number.0).with_slot(posted.at.slot()))
            .with_next_index(posted.next_index)
            .with_psn(posted.psn);
        let Ok(wqe) = &posted.wqe else {
            return Record::Send(info, &[]).append_to(&mut self.writer.lock());
        };
        let slots = if wqe.is_inline() && !self.payloads { 0 } else { MAX_SGE };
        let (words, used) = flatten(wqe.header.0, wqe.entries().take(slots));
        Record::Send(info, &words[..used]).append_to(&mut self.writer.lock());
    }

    fn receive(&self, queue: Receiver, posted: &PostedReceive<'_>) {
        let info = match queue {
            Receiver::Qp(qp) => ReceiveInfo::new().with_queue(qp.0),
            Receiver::Srq(srq) => ReceiveInfo::new().with_queue(srq.0).with_is_shared(true),
        };
        let ([a, b], entries) = (posted.header.to_words(), posted.entries.unwrap_or_default());
        let (words, used) = flatten([a, b, 0, 0], entries.iter().copied());
        let record = Record::Receive(info.with_index(posted.index), &words[..used]);
        record.append_to(&mut self.writer.lock());
    }

    fn answered(
        &self,
        qp: &QpView<'_>,
        fragment: &Fragment,
        payload: Span<'_>,
        refusal: Option<&Refusal>,
    ) {
        let &Fragment { mut route, tag, remaining, .. } = fragment;
        // An RC packet from another host does not name its sender.
        if self.is_in_cluster && route.from() == 0 {
            let peer = qp.attributes.dest_qp.and_then(|peer| route.with_from_checked(peer.0).ok());
            route = peer.unwrap_or(route);
        }
        let (is_first, is_refused) = (tag.first() || tag.datagram(), refusal.is_some());
        if !is_first && !tag.last() && !is_refused {
            return;
        }
        let header = if tag.datagram() { GRH_BYTES } else { 0 };
        let mut bytes = refusal.map(|refusal| refusal.to_string().into_bytes()).unwrap_or_default();
        if self.payloads && is_first && !is_refused && !tag.kind().is_atomic() {
            let start = payload.split(header as usize).1.split(MAX_BYTES).0;
            bytes.resize(start.len(), 0);
            Span::from(&mut bytes[..]).copy_from(start);
        }
        let remaining = if is_refused { 0 } else { remaining.saturating_sub(header) };
        let arrival = Arrival { route, tag, is_refused, remaining, bytes: &bytes };
        Record::Arrival(arrival).append_to(self.writer.lock().now());
    }

    fn completion(&self, cq: CqId, cqe: Cqe) {
        let mut writer = self.writer.lock();
        if !cqe.control.is_successful(CqeType::RC_RECEIVE) {
            writer.now();
        }
        Record::Completion { cq: cq.0, cqe }.append_to(&mut writer);
    }
}
