//! One device: its CQ, its buffers, and the UD QP that carries connection requests.

use super::posting::INLINE_BYTES;
use super::{SendPath, WrId};
use crate::comm::peers::host_name;
use crate::comm::{Exchange, Failure, Limits, Pool, Record};
use crate::{
    AddressHandle, Capabilities, Completion, CompletionQueue, Device, Gid, QpAttributes, QpState,
    QueuePair, Refusal, Request,
};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

const RECEIVE_ID: u64 = WrId::Datagram { is_receive: true }.id();

pub struct LocalDevice {
    /// This process's rank.
    pub rank: usize,
    /// How long a peer may leave a connection request or a ping unanswered.
    pub timeout: Duration,
    pub cq: CompletionQueue,
    pub pool: Arc<Pool>,
    pub record: Record,
    datagrams: QueuePair,
    address_handles: HashMap<Gid, AddressHandle>,
    /// The completions that the UD QP can have outstanding.
    ud_cqes: u32,
    limits: Limits,
}

impl LocalDevice {
    pub fn new(
        device: &Device,
        job: &dyn Exchange,
        limits: Limits,
        timeout: Duration,
    ) -> crate::Result<Self> {
        // Every rank may connect at once. A datagram that does not fit is retransmitted.
        let depth = (4 * job.size()).clamp(16, 1024) as u32;
        let (pd, ud_cqes) = (device.alloc_pd()?, 2 * depth + 1);
        let cq = device.create_cq(ud_cqes)?;
        // Make the descriptor now: at the first sleep the process may have none left.
        cq.descriptor()?;
        // A random Q_Key rejects datagrams for an earlier job whose QP had this number. The top bit
        // is reserved.
        let qkey = fastrand::u32(1..1 << 31);
        let mut datagrams = pd.qp().depth(depth, depth).cq(&cq).ud(qkey)?;
        for buffer in pd.buffers(depth as usize, Completion::GRH_BYTES + INLINE_BYTES)? {
            datagrams.post_recv(RECEIVE_ID, buffer)?;
        }
        let (host, name) = (host_name(), device.name().to_owned());
        let record = Record { host, device: name, gid: device.gid(), qp: datagrams.number(), qkey };
        let (pool, address_handles) = (Arc::new(Pool::new(pd, &limits)), HashMap::new());
        let rank = job.rank();
        Ok(Self { rank, timeout, cq, pool, record, datagrams, address_handles, ud_cqes, limits })
    }

    /// Grows the CQ to hold every completion that this many endpoints can have outstanding.
    pub fn make_room(&self, endpoints: usize) -> crate::Result<()> {
        let tokens = u32::from(self.limits.send_tokens);
        let each = SendPath::CONNECTIONS.map(|path| tokens + path.receives(&self.limits) + 1);
        let needed = |endpoints: usize| self.ud_cqes + endpoints as u32 * (each[0] + each[1]);
        if self.cq.capacity() >= needed(endpoints) {
            return Ok(());
        }
        let most = self.pool.pd.device().limits().max_cqe;
        self.cq.resize(needed(2 * endpoints).min(most).max(needed(endpoints)))
    }

    /// A QP for one connection, with no receives yet.
    pub fn create_qp(&self, path: SendPath) -> crate::Result<QueuePair> {
        let capabilities = Capabilities {
            max_send_wr: self.limits.send_tokens.into(),
            max_recv_wr: path.receives(&self.limits),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline: INLINE_BYTES as u32,
        };
        self.pool.pd.qp().capabilities(capabilities).cq(&self.cq).rc()
    }

    /// Sends a datagram. If the send queue is full it is dropped, and later retransmitted.
    pub fn send(&mut self, to: &Record, bytes: &[u8]) -> crate::Result<()> {
        let handle = match self.address_handles.entry(to.gid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.pool.pd.address_handle(crate::Path::to(to.gid))?),
        };
        let request = Request::send(bytes).to(handle, to.qp, to.qkey);
        match self.datagrams.post_send(request.id(WrId::Datagram { is_receive: false }.id())) {
            Err(refused) if !matches!(refused.error, crate::Error::SendQueueFull { .. }) => {
                Err(refused.error)
            }
            _ => Ok(()),
        }
    }

    /// Handles a completion of the UD QP. Returns the datagram, if one was received.
    pub fn complete(&mut self, completion: Completion) -> crate::Result<Option<Vec<u8>>> {
        let datagram = match completion.error() {
            None => (completion.id() == RECEIVE_ID).then(|| completion.data().to_vec()),
            Some(error) => match self.datagrams.state()? {
                QpState::Error => return Err(error),
                // A failed send counts as a lost datagram.
                QpState::Sqe => {
                    self.datagrams.modify(&QpAttributes::to(QpState::Rts)).map(|_| None)?
                }
                _ => None,
            },
        };
        if let Some(buffer) = completion.into_buffer() {
            self.datagrams.post_recv(RECEIVE_ID, buffer)?;
        }
        Ok(datagram)
    }

    /// Why a recent datagram to this peer could never arrive, if the device knows.
    pub fn absence_of(&self, peer: &Record) -> Option<Refusal> {
        self.pool.pd.device().peer_absence(self.record.qp, peer.gid, peer.qp)
    }

    /// Fails if either end has lacked the descriptors or memory for a link with this peer since the
    /// given time. If the peer's reply `is_overdue`, any link that the device has declined is
    /// assumed to be the peer's.
    pub fn check_link(
        &self,
        peer: &Record,
        since: Instant,
        is_overdue: bool,
    ) -> Result<(), Failure> {
        let failure = |qp| self.pool.pd.device().link_shortage(peer.gid, qp, since);
        let refusal = failure(Some(peer.qp)).or_else(|| failure(None).filter(|_| is_overdue));
        refusal.map_or(Ok(()), |refusal| Err(Failure::NoLink(refusal)))
    }
}
