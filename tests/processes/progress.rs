//! Requests are served, and sleepers woken, whatever the programs are doing.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::atomic::Ordering::Acquire;
use std::sync::mpsc::TryRecvError;
use std::time::{Duration, Instant};

const POLLING_TIME: Duration = Duration::from_secs(2);

/// Confines this thread to one core, and the peers that it starts with all their threads.
fn take_one_core() {
    let mut cores = CpuSet::new();
    cores.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &cores).unwrap();
}

fn polled(cq: &CompletionQueue) -> Completion {
    let start = Instant::now();
    loop {
        if let Some(completion) = cq.poll().unwrap() {
            return completion.ok().unwrap();
        }
        assert!(start.elapsed() < PATIENCE, "nothing completed");
    }
}

/// Waits only on the descriptor, so that no poll can hide a lost wake-up.
fn awaited(cq: &CompletionQueue) -> Completion {
    loop {
        cq.arm().unwrap();
        assert!(readable(cq.descriptor().unwrap(), PATIENCE), "a wake-up was lost");
        if let Some(completion) = cq.poll().unwrap() {
            return completion.ok().unwrap();
        }
    }
}

/// Sends numbers and takes their echoes, for so many rounds or until the time is up. On a busy
/// machine a poller can lose a time slice in each round.
fn ping(
    qp: &mut QueuePair,
    rounds: u64,
    time: Duration,
    mut next: impl FnMut(&CompletionQueue) -> Completion,
) {
    let (start, mut buffer) = (Instant::now(), room(qp, 8));
    for round in 1..=rounds {
        let is_last = round == rounds || start.elapsed() > time;
        qp.post_recv(0, buffer).unwrap();
        qp.post_send(Request::send_with_immediate(&round.to_ne_bytes(), is_last.into())).unwrap();
        let both = [(); 2].map(|()| next(qp.recv_cq()));
        let echo = both.into_iter().find(|it| it.opcode() == CompletionOpcode::Receive).unwrap();
        assert_eq!(echo.data(), round.to_ne_bytes());
        buffer = echo.into_buffer().unwrap();
        if is_last {
            return;
        }
    }
}

/// The other end of [`ping`].
fn pong(qp: &mut QueuePair, mut next: impl FnMut(&CompletionQueue) -> Completion) {
    let (mut buffer, mut is_last) = (room(qp, 8), false);
    while !is_last {
        qp.post_recv(0, buffer).unwrap();
        let message = next(qp.recv_cq());
        qp.post_send(Request::send(message.data())).unwrap();
        assert_eq!(next(qp.recv_cq()).opcode(), CompletionOpcode::Send);
        is_last = message.immediate() == Some(1);
        buffer = message.into_buffer().unwrap();
    }
}

/// Runs a ping-pong with a peer that waits in the same way.
fn ping_pong(
    rounds: u64,
    time: Duration,
    next: impl FnMut(&CompletionQueue) -> Completion + Clone,
) {
    let options = ConnectOptions { min_rnr_timer: 1, ..Default::default() };
    let stage = Stage::with_peer(|line| {
        pong(&mut line.connect_with(&open().qp(), options), next.clone());
    });
    let mut peer = stage.start();
    let mut qp = peer.connect_with(&stage.pd.qp(), options);
    ping(&mut qp, rounds, time, next);
    peer.finish();
}

fn sleeping_target_serves() {
    let stage = Stage::with_peer(sleeping_target);
    for memory in Memory::ALL {
        let (peer, mut qp, remote) = start_target(&stage, memory, Default::default());
        std::thread::sleep(QUIET);
        use_every_one_sided_opcode(&mut qp, remote);
        peer.finish();
    }
}

/// The target polls for some messages, which puts its engine in polling mode, and then spins on a
/// word.
fn computing_target_serves() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        while let Some((memory, messages)) = line.listen::<(_, u64)>() {
            let region = line.offer(qp.pd(), memory, TARGET_BYTES + 8);
            qp.recv_cq().poll().unwrap();
            if messages != 0 {
                pong(&mut qp, polled);
            }
            while region.word(TARGET_BYTES).load(Acquire) == 0 {
                std::hint::spin_loop();
            }
        }
    });
    let (mut peer, mut qp) = stage.connected();
    for (memory, messages) in Memory::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 50)]) {
        peer.tell((memory, messages));
        let remote = peer.accept(&mut qp);
        ping(&mut qp, messages, POLLING_TIME, polled);
        use_every_one_sided_opcode(&mut qp, remote);
        run(&mut qp, Request::write(&[1; 8], remote.at(TARGET_BYTES)));
    }
    peer.finish();
}

#[test]
fn a_sleeping_target_serves() {
    sleeping_target_serves();
}

#[test]
fn a_target_that_polls_and_then_only_computes_serves() {
    computing_target_serves();
}

#[test]
fn a_sleeping_target_serves_on_one_core() {
    take_one_core();
    sleeping_target_serves();
}

#[test]
fn a_computing_target_serves_on_one_core() {
    take_one_core();
    computing_target_serves();
}

#[test]
fn two_pollers_share_one_core() {
    take_one_core();
    ping_pong(500, POLLING_TIME, polled);
}

#[test]
fn a_long_send_goes_on_while_both_programs_sleep() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        pong(&mut qp, polled);
        qp.post_send(Request::send(holding(&qp, &pattern(1, 8 * TARGET_BYTES)))).unwrap();
        line.listen::<()>();
    });
    let (peer, mut qp) = stage.connected();
    ping(&mut qp, 50, POLLING_TIME, polled);
    receive(&mut qp, 1, 8 * TARGET_BYTES);
    same_bytes(awaited(qp.recv_cq()).data(), &pattern(1, 8 * TARGET_BYTES));
    peer.finish();
}

#[test]
fn no_wake_up_is_lost_in_armed_round_trips() {
    ping_pong(5000, Duration::MAX, awaited);
}

#[test]
fn no_wake_up_is_lost_beside_a_thread_that_only_computes() {
    take_one_core();
    let (_running, is_over) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || while is_over.try_recv() == Err(TryRecvError::Empty) {});
    ping_pong(5000, POLLING_TIME, |cq| {
        let start = Instant::now();
        let completion = done(cq);
        // A wait polls once more at its timeout, which would hide a lost wake-up.
        assert!(start.elapsed() < PATIENCE, "a wake-up was lost");
        completion
    });
}

#[test]
fn no_wake_up_is_lost_between_polling_and_sleeping() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut polls_left = 0;
    ping_pong(20_000, POLLING_TIME, move |cq| {
        // A run of polls enters polling mode, which the next sleep must leave.
        if polls_left != 0 {
            polls_left -= 1;
            return polled(cq);
        }
        polls_left = random.u32(..40).saturating_sub(15);
        let (start, pause) = (Instant::now(), Duration::from_micros(random.u64(..80)));
        while start.elapsed() < pause {}
        awaited(cq)
    });
}
