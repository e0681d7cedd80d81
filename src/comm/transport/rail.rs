//! One device: its CQ, its buffers, and the UD QP that carries connection requests.

use super::connection::{Owner, Path};
use super::pool::Pool;
use super::sending::INLINE_BYTES;
use crate::comm::peers::host_name;
use crate::comm::{Failure, Limits, Record};
use crate::{
    AddressHandle, Capabilities, Cause, Completion, CompletionQueue, Device, Gid, QpAttributes,
    QpState, QueuePair, Refusal, Request,
};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

pub struct Rail {
    pub cq: CompletionQueue,
    pub pool: Arc<Pool>,
    pub record: Record,
    datagrams: QueuePair,
    ways: HashMap<Gid, AddressHandle>,
    /// The completions that the UD QP can have outstanding.
    own_entries: u32,
    limits: Limits,
}

impl Rail {
    pub fn new(device: &Device, ranks: usize, limits: Limits) -> crate::Result<Self> {
        // Every rank may ask at once. What does not fit is sent again.
        let depth = (4 * ranks).clamp(16, 1024) as u32;
        let (pd, own_entries) = (device.alloc_pd()?, 2 * depth + 1);
        let cq = device.create_cq(own_entries)?;
        // The first sleep would make it, when there may be no descriptor left.
        cq.descriptor()?;
        // It keeps out the datagrams of a job whose QP had this number. The top bit is reserved.
        let qkey = fastrand::u32(1..1 << 31);
        let mut datagrams = pd.qp().depth(depth, depth).cq(&cq).ud(qkey)?;
        for buffer in pd.buffers(depth as usize, Completion::GRH_BYTES + INLINE_BYTES)? {
            datagrams.post_recv(Owner::Rail { is_receive: true }.id(), buffer)?;
        }
        let (host, name) = (host_name(), device.name().to_owned());
        let record = Record { host, device: name, gid: device.gid(), qp: datagrams.number(), qkey };
        let (pool, ways) = (Arc::new(Pool::new(pd, &limits)), HashMap::new());
        Ok(Self { cq, pool, record, datagrams, ways, own_entries, limits })
    }

    /// Makes sure that the CQ holds all that this many endpoints can complete.
    pub fn make_room(&self, endpoints: usize) -> crate::Result<()> {
        let tokens = u32::from(self.limits.send_tokens);
        let each = Path::CONNECTIONS.map(|path| tokens + path.receives(&self.limits) + 1);
        let needed = |endpoints: usize| self.own_entries + endpoints as u32 * (each[0] + each[1]);
        if self.cq.capacity() >= needed(endpoints) {
            return Ok(());
        }
        let most = self.pool.pd.device().limits().max_cqe;
        self.cq.resize(needed(2 * endpoints).min(most).max(needed(endpoints)))
    }

    /// A QP for one connection, with no receives yet.
    pub fn create_qp(&self, path: Path) -> crate::Result<QueuePair> {
        let capabilities = Capabilities {
            max_send_wr: self.limits.send_tokens.into(),
            max_recv_wr: path.receives(&self.limits),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline: INLINE_BYTES as u32,
        };
        self.pool.pd.qp().capabilities(capabilities).cq(&self.cq).rc()
    }

    /// Sends a datagram, or loses it: the sender repeats what goes unanswered.
    pub fn send(&mut self, to: &Record, bytes: &[u8]) -> crate::Result<()> {
        let way = match self.ways.entry(to.gid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.pool.pd.address_handle(crate::Path::to(to.gid))?),
        };
        let request = Request::send(bytes).to(way, to.qp, to.qkey);
        match self.datagrams.post_send(request.id(Owner::Rail { is_receive: false }.id())) {
            Err(refused) if !matches!(refused.error, crate::Error::SendQueueFull { .. }) => {
                Err(refused.error)
            }
            _ => Ok(()),
        }
    }

    /// Takes a completion of the UD QP, and gives the datagram that it brought, if any.
    pub fn complete(
        &mut self,
        completion: Completion,
        is_receive: bool,
    ) -> crate::Result<Option<Vec<u8>>> {
        let datagram = match completion.error() {
            None => is_receive.then(|| completion.data().to_vec()),
            Some(error) => match self.datagrams.state()? {
                QpState::Error => return Err(error),
                // One datagram has failed, which is no worse than its loss.
                QpState::Sqe => {
                    self.datagrams.modify(&QpAttributes::to(QpState::Rts)).map(|_| None)?
                }
                _ => None,
            },
        };
        if let Some(buffer) = completion.into_buffer() {
            self.datagrams.post_recv(Owner::Rail { is_receive }.id(), buffer)?;
        }
        Ok(datagram)
    }

    /// QP numbers are one host's own, and the device knows nothing of another's.
    fn is_on_this_host(&self, peer: &Record) -> bool {
        let is_loopback = |record: &Record| record.gid.to_canonical().is_loopback();
        peer.gid == self.record.gid || is_loopback(peer) && !is_loopback(&self.record)
    }

    /// Fails if a shortage at either end has prevented a link with this peer since a given time.
    /// If its answer `is_overdue`, a caller that the device has declined is taken to be the peer.
    pub fn check_link(
        &self,
        peer: &Record,
        since: Instant,
        is_overdue: bool,
    ) -> Result<(), Failure> {
        if !self.is_on_this_host(peer) {
            return Ok(());
        }
        let failure = |qp| self.pool.pd.device().link_failure(qp, since);
        let refusal = failure(Some(peer.qp)).or_else(|| failure(None).filter(|_| is_overdue));
        refusal.map_or(Ok(()), |refusal| Err(Failure::NoLink(refusal)))
    }

    /// Why a recent datagram to this peer could never arrive, if the device knows.
    pub fn absence_of(&self, peer: &Record) -> Option<Refusal> {
        let is_here = self.is_on_this_host(peer);
        let is_about_peer = |refusal| match refusal {
            Refusal::NoRoute(gid) => gid == peer.gid,
            refusal => is_here && matches!(refusal, Refusal::NoSuchQp | Refusal::PeerGone),
        };
        let incidents = self.pool.pd.device().incidents().ok()?;
        incidents.iter().find_map(|incident| match *incident.cause {
            Cause::Dropped { from, to, refusal }
                if (from, to) == (self.record.qp, peer.qp) && is_about_peer(refusal) =>
            {
                Some(refusal)
            }
            _ => None,
        })
    }
}
