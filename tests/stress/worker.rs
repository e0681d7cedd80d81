//! A process that calls others and takes their calls, until it is killed or told to leave.
#![allow(unsafe_code)]

use crate::board::*;
use crate::holdings::Holdings;
use crate::peer::Line;
use crate::script::{LONGEST, MOST_STEPS, noise};
use crate::session::*;
use crate::support::*;
use crate::{caller, host};
use bnxt_re::*;
use bnxt_re_os::Uninherited;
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

/// The seat whose worker is never killed, so that whatever the dead leave piles up in it.
pub const SURVIVOR: usize = 0;
/// Enough for every host to be absent for a whole bout.
const SHARED_RECEIVES: usize = HOSTS * MOST_STEPS;

static IS_LEAVING: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub folder: std::path::PathBuf,
    pub seat: usize,
    pub seed: u64,
}

/// What each of a worker's threads has.
pub struct Thread {
    pub board: Board,
    pub rng: Rng,
    pub pool: Pool,
    pub is_sole_caller: bool,
    seat: usize,
    index: usize,
    /// The only way in which this worker waits, if it has just one.
    habit: Option<Manner>,
}

impl Thread {
    pub fn manner(&mut self) -> Manner {
        self.habit.or(self.rng.choice(Manner::ALL)).unwrap()
    }

    fn pulse(&self) {
        self.board.pulse(self.seat, self.index).store(self.board.round().load(SeqCst), SeqCst);
    }

    fn rest(&self) {
        self.board.pulse(self.seat, self.index).store(0, SeqCst);
    }

    /// Between bouts: shows that it is not stuck, and forks if that has been ordered.
    pub fn step(&mut self, qp: &mut QueuePair) {
        self.pulse();
        if self.index != CHILD && self.board.fork_order(self.seat).swap(0, SeqCst) != 0 {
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

    /// Tries its parent's QP, then makes a call from a device of its own, and never closes that.
    fn be_child(&self, inherited: &mut QueuePair, mut rng: Rng) {
        // Nobody else would end a child that hangs.
        alarm::set(3 * PATIENCE.as_secs() as u32);
        let round = self.board.round().load(SeqCst);
        if self.board.pulse(self.seat, CHILD).compare_exchange(0, round, SeqCst, SeqCst).is_err() {
            return;
        }
        let _ = inherited.post_send(Request::send_with_immediate(b"a child's", u32::MAX));
        let _ = inherited.recv_cq().poll();
        assert!(matches!(inherited.query(), Err(Error::Inherited)));
        let (pool, seat) = (Pool::new(&open(&mut rng)), rng.usize(..SEATS));
        let mut child = Self { board: self.board.clone(), rng, pool, index: CHILD, ..*self };
        let _ = caller::call(&mut child, seat);
        child.board.count(Tally::Forks, 1);
        child.rest();
        std::mem::forget(child);
    }

    fn make_calls(mut self) {
        while !IS_LEAVING.load(SeqCst) {
            self.pulse();
            // A lane to itself would stay, and spoil the survivor's count.
            let seat = self.rng.usize(usize::from(self.seat == SURVIVOR)..SEATS);
            if caller::call(&mut self, seat).is_err() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
        self.rest();
    }

    fn take_calls(mut self, listener: &UnixListener, srq: &SharedReceiveQueue) {
        let mut watched = None;
        loop {
            let mut knock = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            is_ready(&mut knock, PATIENCE);
            if knock[0].revents().unwrap().contains(PollFlags::POLLHUP) {
                return;
            }
            let Ok(talk) = Talk::open(|| Ok(listener.accept()?.0)) else { continue };
            self.pulse();
            let revoked = host::serve(&mut self, srq, talk).ok();
            std::mem::replace(&mut watched, revoked).inspect(host::Revoked::is_untouched);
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

/// Plays the part that the director gives it. It leaves when that hangs up.
pub fn work(line: &mut Line) {
    let Part { folder, seat, seed } = line.hear();
    let (board, mut rng) = (Board::in_folder(&folder), Rng::with_seed(seed));
    let (report, shown) = (std::panic::take_hook(), board.clone());
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("seat {seat}, process {}:", std::process::id());
        report(panic);
        shown.panics().fetch_add(1, SeqCst);
    }));

    let register = board.register();
    if seat != SURVIVOR {
        register.lock_shared().unwrap();
    }
    // It stays on the heap from its first use.
    noise(&mut rng, 0);
    let closed = Holdings::now();
    let pd = open(&mut rng);
    let srq = pd.srq(SHARED_RECEIVES as u32, 1).unwrap();
    (0..SHARED_RECEIVES).for_each(|_| srq.post_recv(0, pd.buffer(LONGEST).unwrap()).unwrap());
    let alone = Holdings::now();

    let _ = std::fs::remove_file(board.socket(seat));
    let listener = Uninherited::open(|| UnixListener::bind(board.socket(seat))).unwrap();
    listener.set_nonblocking(true).unwrap();
    // One that makes no calls and is absent never polls while its memory is used.
    let (callers, habit) = match seat {
        SURVIVOR => (CALLERS, None),
        _ => (rng.usize(..=CALLERS), rng.choice(Manner::ALL).filter(|_| rng.bool())),
    };
    let mut thread = |index| {
        let (board, rng, pool) = (board.clone(), rng.fork(), Pool::new(&pd));
        Thread { board, rng, pool, seat, index, habit, is_sole_caller: callers == 1 }
    };
    std::thread::scope(|scope| {
        for host in (0..HOSTS).map(&mut thread) {
            scope.spawn(|| host.take_calls(&listener, &srq));
        }
        let callers: Vec<_> = (HOSTS..HOSTS + callers)
            .map(thread)
            .map(|it| scope.spawn(|| it.make_calls()))
            .collect();
        line.listen::<()>();
        IS_LEAVING.store(true, SeqCst);
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        shutdown(listener.as_raw_fd(), Shutdown::Both).unwrap();
    });
    drop(listener);
    reap(None);

    if seat == SURVIVOR {
        // Every other worker has gone by now.
        let after = alone.are_regained();
        eprintln!("the survivor had {alone} before its first call, and {after} after its last");
        assert!(after.heap_bytes < alone.heap_bytes + (192 << 10));
    }
    has_every_receive(&pd, &srq);
    drop((srq, pd));
    closed.are_regained();
}

/// No sender that died in mid-message has cost the SRQ a receive.
fn has_every_receive(pd: &ProtectionDomain, srq: &SharedReceiveQueue) {
    let once = ConnectOptions { rnr_retry: 0, ..impatient() };
    let (mut from, _to) = join_with(pd.qp(), pd.qp().srq(srq), once);
    (0..SHARED_RECEIVES).for_each(|_| drop(run(&mut from, Request::send(()))));
}
