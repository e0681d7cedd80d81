//! One device: its CQ, its buffers, and the UD QP that carries connection requests.

use super::{SendPath, WrId};
use crate::comm::{Exchange, Failure, Limits, Pool, Record};
use crate::{
    AddressHandle, Buffer, Capabilities, Completion, CompletionQueue, ConnectOptions, Device, Gid,
    Path, QpAttributes, QpState, QueuePair, Refusal, Request,
};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

const SEND_ID: u64 = WrId::Datagram { is_receive: false }.id();
const RECEIVE_ID: u64 = WrId::Datagram { is_receive: true }.id();

/// The longest datagram. It fits the smallest MTU.
pub const DATAGRAM_BYTES: usize = 256;
/// The longest fragment that is posted inline, if the device allows it.
pub const INLINE_BYTES: u32 = 96;

pub struct LocalDevice {
    /// This process's rank.
    pub rank: usize,
    /// How long a peer may leave a connection request or a ping unanswered.
    pub timeout: Duration,
    pub cq: CompletionQueue,
    pub pool: Arc<Pool>,
    pub record: Record,
    datagrams: QueuePair,
    /// A buffer for each free slot of the UD QP's send queue.
    send_buffers: Vec<Buffer>,
    address_handles: HashMap<(Gid, u16), AddressHandle>,
    /// The completions that the UD QP can have outstanding.
    ud_cqes: u32,
    limits: Limits,
}

/// The completions that this many endpoints can have outstanding.
fn endpoint_cqes(endpoints: usize, limits: &Limits) -> u32 {
    let tokens = u32::from(limits.send_tokens);
    let [eager, max] = SendPath::CONNECTIONS.map(|path| tokens + path.receives(limits) + 1);
    (eager + max).saturating_mul(endpoints as u32)
}

/// A CQ that can grow or, since resizing is optional in verbs, one that holds `most` already.
fn create_cq(device: &Device, least: u32, most: u32) -> crate::Result<CompletionQueue> {
    let cq = device.create_cq(least)?;
    match cq.resize(least + 1) {
        Ok(()) => Ok(cq),
        Err(_) => device.create_cq(most.min(device.limits().max_cqe)),
    }
}

fn capabilities(max_send_wr: u32, max_recv_wr: u32, max_inline: u32) -> Capabilities {
    Capabilities { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline }
}

impl LocalDevice {
    pub fn new(
        device: &Device,
        job: &dyn Exchange,
        limits: Limits,
        timeout: Duration,
    ) -> crate::Result<Self> {
        // Every rank may connect at once. A datagram that does not fit is retransmitted.
        let depth = ((4 * job.size()).clamp(16, 1024) as u32).min(device.limits().max_qp_wr);
        let (pd, ud_cqes) = (device.alloc_pd()?, 2 * depth + 1);
        let all_cqes = endpoint_cqes(job.size(), &limits).saturating_add(ud_cqes);
        let cq = create_cq(device, ud_cqes, all_cqes)?;
        // Make the descriptor now: at the first sleep the process may have none left.
        cq.descriptor()?;
        // A random Q_Key rejects datagrams for an earlier job whose QP had this number. The top bit
        // is reserved.
        let qkey = fastrand::u32(1..1 << 31);
        let mut datagrams = pd.qp().capabilities(capabilities(depth, depth, 0)).cq(&cq).ud(qkey)?;
        let mut send_buffers =
            pd.buffers(2 * depth as usize, Completion::GRH_BYTES + DATAGRAM_BYTES)?;
        for buffer in send_buffers.drain(depth as usize..) {
            datagrams.post_recv(RECEIVE_ID, buffer)?;
        }
        Ok(Self {
            rank: job.rank(),
            timeout,
            cq,
            pool: Arc::new(Pool::new(pd, &limits)),
            record: Record::of(device, datagrams.number(), qkey),
            datagrams,
            send_buffers,
            address_handles: HashMap::new(),
            ud_cqes,
            limits,
        })
    }

    /// Grows the CQ to hold every completion that this many endpoints can have outstanding.
    pub fn make_room(&self, endpoints: usize) -> crate::Result<()> {
        let needed = |count| endpoint_cqes(count, &self.limits).saturating_add(self.ud_cqes);
        if self.cq.capacity() >= needed(endpoints) {
            return Ok(());
        }
        let most = self.pool.pd.device().limits().max_cqe;
        self.cq.resize(needed(2 * endpoints).min(most).max(needed(endpoints)))
    }

    /// A QP for one connection, with no receives yet.
    pub fn create_qp(&self, path: SendPath) -> crate::Result<QueuePair> {
        let (sends, receives) = (self.limits.send_tokens.into(), path.receives(&self.limits));
        let inline = INLINE_BYTES.min(self.pool.pd.device().limits().max_inline);
        self.pool.pd.qp().capabilities(capabilities(sends, receives, inline)).cq(&self.cq).rc()
    }

    /// The attributes of a connection to this peer.
    pub fn connect_options(&self, peer: &Record) -> ConnectOptions {
        if self.record.is_emulated && peer.is_emulated {
            return ConnectOptions::default();
        }
        // A dead peer shows only as a lack of ACKs, so allow for congestion: each try takes 0.54 s.
        ConnectOptions { timeout: 17, ..ConnectOptions::default() }
    }

    /// Sends a datagram. If the send queue is full it is dropped, and later retransmitted.
    pub fn send(&mut self, to: &Record, bytes: &[u8]) -> crate::Result<()> {
        let path = Path { lid: to.lid, ..Path::to(to.gid) };
        let handle = match self.address_handles.entry((to.gid, to.lid)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.pool.pd.address_handle(path)?),
        };
        let Some(mut buffer) = self.send_buffers.pop() else { return Ok(()) };
        buffer.set_len(bytes.len());
        buffer.copy_from_slice(bytes);
        let request = Request::send(buffer).to(handle, to.qp, to.qkey).id(SEND_ID);
        self.datagrams.post_send(request).map_err(|refused| {
            self.send_buffers.push(refused.data);
            refused.error
        })
    }

    /// Handles a completion of the UD QP. Returns the datagram, if one was received.
    pub fn complete(&mut self, completion: Completion) -> crate::Result<Option<Vec<u8>>> {
        let is_receive = completion.id() == RECEIVE_ID;
        let datagram = match completion.error() {
            None => is_receive.then(|| completion.data().to_vec()),
            Some(error) => match self.datagrams.state()? {
                QpState::Error => return Err(error),
                // A failed send counts as a lost datagram.
                QpState::Sqe => {
                    self.datagrams.modify(&QpAttributes::to(QpState::Rts)).map(|_| None)?
                }
                _ => None,
            },
        };
        match completion.into_buffer() {
            Some(buffer) if is_receive => self.datagrams.post_recv(RECEIVE_ID, buffer)?,
            sent => self.send_buffers.extend(sent),
        }
        Ok(datagram)
    }

    /// Why a recent datagram to this peer could never arrive. Only an emulated device knows.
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
