//! The responder's end of a session.

use crate::board::Tally;
use crate::script::{Batch, Bytes, LONGEST, REGION_BYTES};
use crate::session::*;
use crate::support::*;
use crate::worker::Thread;
use bnxt_re::test_support::nic;
use bnxt_re::*;
use bnxt_re_backend::{Backend, RegionMemory};
use bnxt_re_os::{Registered, SharedMemory};
use std::collections::VecDeque;
use std::thread::sleep;
use std::time::Duration;

const RIGHTS: Access = Access::LOCAL_WRITE.union(Access::REMOTE);
static ZEROS: [u8; REGION_BYTES] = [0; REGION_BYTES];

/// Memory whose access has been revoked, and the contents that it must keep.
pub struct Revoked(Registered, Vec<u8>);

impl Revoked {
    #[track_caller]
    pub fn is_untouched(&self) {
        same_bytes(&self.0.clone().into_vec(), &self.1);
    }
}

struct Responder<'a> {
    thread: &'a mut Thread,
    socket: ControlSocket,
    qp: QueuePair,
    /// Not a `Region`, which would free its memory with its key.
    memory: Registered,
    key: Key,
    is_registered: bool,
    revoked: Option<Revoked>,
    /// Receives to come that have not been posted.
    unposted: usize,
}

/// Serves a requester until it goes, and returns the memory that it was using.
pub fn serve(
    thread: &mut Thread,
    srq: &SharedReceiveQueue,
    socket: ControlSocket,
) -> Result<Revoked, Gone> {
    let (Greeting { kind, memory, from }, pd) = (socket.hear()?, thread.pool.pd.clone());
    let mut qp = match kind {
        Kind::OwnReceives => pd.qp().rc(),
        Kind::SharedReceives => pd.qp().srq(srq).rc(),
        Kind::Datagrams => pd.qp().ud(QKEY),
    }
    .unwrap();
    if kind != Kind::Datagrams {
        qp.connect_with(from, ConnectOptions { min_rnr_timer: 5, ..impatient() }).unwrap();
    }
    let memory = match memory {
        Memory::Ordinary => Registered::from_vec(ZEROS.to_vec()),
        Memory::Shared => SharedMemory::allocate(REGION_BYTES).unwrap(),
    };
    let address = memory.span().address() as u64;
    let owned = RegionMemory::Owned(memory.clone());
    let key = nic(pd.device()).reg_mr(pd.id(), owned, address, RIGHTS.into()).unwrap();
    let mut responder = Responder {
        thread,
        socket,
        qp,
        memory,
        key,
        is_registered: true,
        revoked: None,
        unposted: 0,
    };
    let Err(Gone) = responder.run(RemoteAddress { address, key });
    // A dead requester's requests may still be in its ring.
    if responder.revoked.is_none() {
        responder.close(Ending::Deregister);
    }
    if responder.is_registered {
        nic(pd.device()).dereg_mr(key).unwrap();
    }
    let buffers = responder.qp.destroy();
    match kind {
        Kind::SharedReceives => buffers.for_each(|buffer| srq.post_recv(0, buffer).unwrap()),
        _ => responder.thread.pool.give(buffers),
    }
    responder.revoked.ok_or(Gone)
}

impl Responder<'_> {
    fn run(&mut self, region: RemoteAddress) -> Result<std::convert::Infallible, Gone> {
        self.socket.tell((self.qp.endpoint(), region))?;
        loop {
            self.thread.step(&mut self.qp);
            match self.socket.hear()? {
                Order::Batch { seed, mix } => self.batch(&Batch::new(seed, mix))?,
                Order::Flood => self.flood()?,
            }
        }
    }

    fn is_datagrams(&self) -> bool {
        self.qp.transport() == Transport::Ud
    }

    fn batch(&mut self, batch: &Batch) -> Result<(), Gone> {
        let (wait_mode, mut messages) = (self.thread.wait_mode(), VecDeque::from(batch.messages()));
        self.memory.span().copy_from_slice(batch.before);
        self.unposted = if self.qp.srq().is_some() { 0 } else { messages.len() };
        // With too few receives, the requester gets RNR NAKs and retransmits.
        let is_sparing =
            wait_mode != WaitMode::Absent && !self.is_datagrams() && self.thread.rng.bool();
        (0..if is_sparing { 2 } else { messages.len() }).for_each(|_| self.post_receive());
        self.socket.tell(())?;
        if wait_mode != WaitMode::Absent {
            self.receive(&mut messages, wait_mode, self.is_datagrams());
        }
        let may_have_lost: bool = self.socket.hear()?;
        if may_have_lost {
            return Err(Gone);
        }
        // Whatever has completed at the requester arrives, even if the requester has died since.
        while let Some(message) = messages.pop_front() {
            let completion = wait_mode.wait(self.qp.recv_cq(), None, &self.thread.board).unwrap();
            self.check(completion, message);
        }
        same_bytes(&self.memory.clone().into_vec(), &batch.after);
        if wait_mode != WaitMode::Absent {
            assert!(self.qp.recv_cq().poll().unwrap().is_none(), "a message came twice");
        }
        Ok(())
    }

    /// Receives messages until the requester goes or, if they can be lost, has finished.
    fn receive(
        &mut self,
        messages: &mut VecDeque<(u32, usize, Bytes)>,
        wait_mode: WaitMode,
        lossy: bool,
    ) {
        while !messages.is_empty() {
            let instead = if lossy { self.socket.readable() } else { self.socket.hang_up() };
            let Some(completion) =
                wait_mode.wait(self.qp.recv_cq(), Some(instead), &self.thread.board)
            else {
                return;
            };
            if lossy && Some(messages[0].0) < completion.immediate() {
                // A datagram was lost. The requester must report that, or the later wait for it
                // fails.
                return self.thread.pool.give(completion.into_buffers());
            }
            self.check(completion, messages.pop_front().unwrap());
        }
    }

    fn check(&mut self, completion: Completion, (index, len, bytes): (u32, usize, Bytes)) {
        let completion = completion.ok().unwrap();
        let header = if self.is_datagrams() { Completion::GRH_BYTES } else { 0 };
        assert_eq!((completion.immediate(), completion.byte_len()), (Some(index), header + len));
        same_bytes(completion.data(), bytes);
        let tally = match self.qp.srq() {
            Some(srq) => {
                srq.post_recv(0, completion.into_buffers()).unwrap();
                Tally::SharedReceives
            }
            None => {
                self.thread.pool.give(completion.into_buffers());
                self.post_receive();
                if self.is_datagrams() { Tally::Datagrams } else { Tally::Messages }
            }
        };
        self.thread.board.count(tally, 1);
    }

    fn post_receive(&mut self) {
        if self.unposted != 0 {
            self.unposted -= 1;
            self.qp.post_recv(0, self.thread.pool.take(LONGEST)).unwrap();
        }
    }

    fn flood(&mut self) -> Result<(), Gone> {
        self.memory.span().copy_from_slice(&ZEROS);
        let ending = self.thread.rng.choice([Ending::Deregister, Ending::MoveQpToError]).unwrap();
        self.socket.tell(ending)?;
        let pause = |rng: &mut fastrand::Rng| sleep(Duration::from_micros(rng.u64(..700)));
        // Registering again must change nothing that the requester can notice.
        for _ in 0..self.thread.rng.usize(..3) {
            pause(&mut self.thread.rng);
            let (pd, memory) = (self.qp.pd(), self.memory.clone());
            let address = memory.span().address() as u64;
            let memory = Some(RegionMemory::Owned(memory));
            nic(pd.device()).rereg_mr(self.key, pd.id(), memory, address, RIGHTS.into()).unwrap();
        }
        pause(&mut self.thread.rng);
        let landed = self.close(ending);
        let succeeded: u64 = self.socket.hear()?;
        assert_eq!(landed, succeeded, "those that landed, and that succeeded, before {ending:?}");
        self.revoked.iter().for_each(Revoked::is_untouched);
        self.thread.board.count(Tally::Revocations, (succeeded != 0).into());
        Ok(())
    }

    /// Revokes the requester's access, and returns the memory's last word.
    fn close(&mut self, ending: Ending) -> u64 {
        let to_error = QpAttributes { state: Some(QpState::Error), ..Default::default() };
        match ending {
            Ending::Deregister => nic(self.qp.pd().device()).dereg_mr(self.key).unwrap(),
            Ending::MoveQpToError => self.thread.pool.give(self.qp.modify(&to_error).unwrap()),
        }
        self.is_registered = ending != Ending::Deregister;
        let mut bytes = self.memory.clone().into_vec();
        let last = u64::from_ne_bytes(*bytes.last_chunk().unwrap());
        // Zeroing reveals a late copy of the same bytes, but also unshares pages from a stopped
        // peer, so do it only half the time.
        if self.thread.rng.bool() {
            bytes.fill(0);
            self.memory.span().copy_from_slice(&bytes);
        }
        self.revoked = Some(Revoked(self.memory.clone(), bytes));
        last
    }
}
