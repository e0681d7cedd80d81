//! A process that starts and accepts sessions, until it is killed or told to exit.
#![allow(unsafe_code)]

use crate::board::*;
use crate::peer::Line;
use crate::script::{LONGEST, MOST_STEPS, noise};
use crate::session::*;
use crate::support::*;
use crate::usage::Usage;
use crate::{requester, responder};
use bnxt_re::*;
use bnxt_re_os::CloseOnFork;
use fastrand::Rng;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{Shutdown, shutdown};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// The slot whose worker is never killed, so that anything leaked for a dead peer piles up in it.
pub const SURVIVOR: usize = 0;
/// Enough for every responder to make no calls for a whole batch.
const SHARED_RECEIVES: usize = RESPONDERS * MOST_STEPS;

static IS_LEAVING: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub folder: std::path::PathBuf,
    pub slot: usize,
    pub seed: u64,
}

/// What each of a worker's threads has.
pub struct Thread {
    pub board: Board,
    pub rng: Rng,
    pub pool: Pool,
    pub is_sole_requester: bool,
    slot: usize,
    index: usize,
    /// The only way in which this worker waits, if it has just one.
    fixed_mode: Option<WaitMode>,
}

impl Thread {
    pub fn wait_mode(&mut self) -> WaitMode {
        self.fixed_mode.or(self.rng.choice(WaitMode::ALL)).unwrap()
    }

    fn heartbeat(&self) {
        self.board.heartbeat(self.slot, self.index).store(self.board.round().load(SeqCst), SeqCst);
    }

    fn rest(&self) {
        self.board.heartbeat(self.slot, self.index).store(0, SeqCst);
    }

    /// Between batches: reports progress, and forks if the supervisor has asked.
    pub fn step(&mut self, qp: &mut QueuePair) {
        self.heartbeat();
        if self.index != CHILD && self.board.fork_order(self.slot).swap(0, SeqCst) != 0 {
            reap(Some(WaitPidFlag::WNOHANG));
            let seed = self.rng.u64(..);
            // SAFETY: the child takes no lock of the test's, and the device's are under test.
            if let ForkResult::Child = unsafe { fork() }.unwrap() {
                self.be_child(qp, Rng::with_seed(seed));
                // SAFETY: it takes no pointers.
                unsafe { nix::libc::_exit(0) }
            }
        }
    }

    /// Tries its parent's QP, then runs a session from a device of its own, which it never closes.
    fn be_child(&self, inherited: &mut QueuePair, mut rng: Rng) {
        // Nobody else would end a child that hangs.
        alarm::set(3 * PATIENCE.as_secs() as u32);
        let round = self.board.round().load(SeqCst);
        if self
            .board
            .heartbeat(self.slot, CHILD)
            .compare_exchange(0, round, SeqCst, SeqCst)
            .is_err()
        {
            return;
        }
        let _ = inherited.post_send(Request::send_with_immediate(b"a child's", u32::MAX));
        let _ = inherited.recv_cq().poll();
        assert!(matches!(inherited.query(), Err(Error::Inherited)));
        let (pool, slot) = (Pool::new(&open(&mut rng)), rng.usize(..SLOTS));
        let mut child = Self { board: self.board.clone(), rng, pool, index: CHILD, ..*self };
        let _ = requester::call(&mut child, slot);
        child.board.count(Tally::Forks, 1);
        child.rest();
        std::mem::forget(child);
    }

    fn make_calls(mut self) {
        while !IS_LEAVING.load(SeqCst) {
            self.heartbeat();
            // A link to itself would never close, and would spoil the survivor's resource count.
            let slot = self.rng.usize(usize::from(self.slot == SURVIVOR)..SLOTS);
            if requester::call(&mut self, slot).is_err() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
        self.rest();
    }

    fn take_calls(mut self, listener: &UnixListener, srq: &SharedReceiveQueue) {
        let mut watched = None;
        loop {
            let mut incoming = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            is_ready(&mut incoming, PATIENCE);
            if incoming[0].revents().unwrap().contains(PollFlags::POLLHUP) {
                return;
            }
            let Ok(socket) = ControlSocket::open(|| Ok(listener.accept()?.0)) else { continue };
            self.heartbeat();
            let revoked = responder::serve(&mut self, srq, socket).ok();
            std::mem::replace(&mut watched, revoked).inspect(responder::Revoked::is_untouched);
            self.rest();
        }
    }
}

fn open(rng: &mut Rng) -> ProtectionDomain {
    let chip = rng.choice(Profile::ALL).unwrap();
    Device::open_as(&Fabric::from_env().unwrap(), chip).unwrap().alloc_pd().unwrap()
}

fn reap(flags: Option<WaitPidFlag>) {
    while let Some(status) = waitpid(None, flags).ok().filter(|it| it.pid().is_some()) {
        assert!(matches!(status, WaitStatus::Exited(_, 0)), "a child ended as {status:?}");
    }
}

/// Runs the role that the supervisor sends, until the supervisor closes the socket.
pub fn work(line: &mut Line) {
    let Part { folder, slot, seed } = line.hear();
    let (board, mut rng) = (Board::in_folder(&folder), Rng::with_seed(seed));
    let (report, shown) = (std::panic::take_hook(), board.clone());
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("seat {slot}, process {}:", std::process::id());
        report(panic);
        shown.panics().fetch_add(1, SeqCst);
    }));

    let register = board.register();
    if slot != SURVIVOR {
        register.lock_shared().unwrap();
    }
    // The noise stays on the heap after its first use, so allocate it before measuring.
    noise(&mut rng, 0);
    let closed = Usage::now();
    let pd = open(&mut rng);
    let srq = pd.srq(SHARED_RECEIVES as u32, 1).unwrap();
    (0..SHARED_RECEIVES).for_each(|_| srq.post_recv(0, pd.buffer(LONGEST).unwrap()).unwrap());
    let alone = Usage::now();

    let _ = std::fs::remove_file(board.socket(slot));
    let listener = CloseOnFork::open(|| UnixListener::bind(board.socket(slot))).unwrap();
    listener.set_nonblocking(true).unwrap();
    // A worker with no requesters and the `Absent` mode never polls while its memory is used.
    let (requesters, fixed_mode) = match slot {
        SURVIVOR => (REQUESTERS, None),
        _ => (rng.usize(..=REQUESTERS), rng.choice(WaitMode::ALL).filter(|_| rng.bool())),
    };
    let mut thread = |index| {
        let (board, rng, pool) = (board.clone(), rng.fork(), Pool::new(&pd));
        Thread { board, rng, pool, slot, index, fixed_mode, is_sole_requester: requesters == 1 }
    };
    std::thread::scope(|scope| {
        for responder in (0..RESPONDERS).map(&mut thread) {
            scope.spawn(|| responder.take_calls(&listener, &srq));
        }
        let requesters: Vec<_> = (RESPONDERS..RESPONDERS + requesters)
            .map(thread)
            .map(|it| scope.spawn(|| it.make_calls()))
            .collect();
        line.listen::<()>();
        IS_LEAVING.store(true, SeqCst);
        requesters.into_iter().for_each(|requester| requester.join().unwrap());
        shutdown(listener.as_raw_fd(), Shutdown::Both).unwrap();
    });
    drop(listener);
    reap(None);

    if slot == SURVIVOR {
        // Every other worker has gone by now.
        let after = alone.await_release();
        eprintln!("the survivor had {alone} before its first call, and {after} after its last");
        assert!(after.heap_bytes < alone.heap_bytes + (192 << 10));
    }
    has_every_receive(&pd, &srq);
    drop((srq, pd));
    closed.await_release();
}

/// Checks that no sender that died in mid-message has cost the SRQ a receive.
fn has_every_receive(pd: &ProtectionDomain, srq: &SharedReceiveQueue) {
    let once = ConnectOptions { rnr_retry: 0, ..impatient() };
    let (mut from, _to) = join_with(pd.qp(), pd.qp().srq(srq), once);
    (0..SHARED_RECEIVES).for_each(|_| drop(run(&mut from, Request::send(()))));
}
