//! Requests are served, and sleepers woken, whatever the programs are doing.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

/// Confines this thread, and the threads and processes that it starts, to one core.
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

/// Sleeps on the descriptor alone, so that a lost wake-up is never made good by a poll.
fn awaited(cq: &CompletionQueue) -> Completion {
    loop {
        cq.arm().unwrap();
        assert!(readable(cq.descriptor().unwrap(), PATIENCE), "a wake-up was lost");
        if let Some(completion) = cq.poll().unwrap() {
            return completion.ok().unwrap();
        }
    }
}

/// Sends each number and takes the other end's, in the order that `serves` says.
fn rally(
    qp: &mut QueuePair,
    rounds: u64,
    serves: bool,
    mut next: impl FnMut(&CompletionQueue) -> Completion,
) {
    let mut buffer = room(qp, 8);
    for round in 0..rounds {
        qp.post_recv(round, buffer).unwrap();
        let send = |qp: &mut QueuePair| qp.post_send(Request::send(&round.to_ne_bytes())).unwrap();
        let mut take = |qp: &QueuePair| next(qp.recv_cq());
        let received = if serves {
            send(qp);
            let both = [take(qp), take(qp)];
            both.into_iter().find(|it| it.opcode() == CompletionOpcode::Receive).unwrap()
        } else {
            let received = take(qp);
            send(qp);
            assert_eq!(take(qp).opcode(), CompletionOpcode::Send);
            received
        };
        assert_eq!(received.data(), round.to_ne_bytes());
        buffer = received.into_buffer().unwrap();
    }
}

/// Plays a rally with a peer that waits in the same way.
fn rally_with_peer(rounds: u64, next: impl FnMut(&CompletionQueue) -> Completion + Clone) {
    let options = ConnectOptions { min_rnr_timer: 1, ..Default::default() };
    let stage = Stage::with_peer(|line| {
        rally(&mut line.connect_with(&open().qp(), options), rounds, false, next.clone());
    });
    let mut peer = stage.start();
    let mut qp = peer.connect_with(&stage.pd.qp(), options);
    rally(&mut qp, rounds, true, next);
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

/// The target polls for some messages, which earns it the device, and then spins on a word.
fn computing_target_serves() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        while let Some((memory, messages)) = line.listen() {
            let region = line.offer(qp.pd(), memory, TARGET_BYTES + 8);
            qp.recv_cq().poll().unwrap();
            rally(&mut qp, messages, false, polled);
            while region.word(TARGET_BYTES).load(Acquire) == 0 {
                std::hint::spin_loop();
            }
        }
    });
    let (mut peer, mut qp) = stage.connected();
    for (memory, messages) in Memory::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 50)]) {
        peer.tell((memory, messages));
        let remote = peer.accept(&mut qp);
        rally(&mut qp, messages, true, polled);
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
    rally_with_peer(500, polled);
}

#[test]
fn a_long_send_goes_on_while_both_programs_sleep() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        rally(&mut qp, 50, false, polled);
        qp.post_send(Request::send(holding(&qp, &pattern(1, 8 * TARGET_BYTES)))).unwrap();
        line.listen::<()>();
    });
    let (peer, mut qp) = stage.connected();
    rally(&mut qp, 50, true, polled);
    receive(&mut qp, 1, 8 * TARGET_BYTES);
    same_bytes(awaited(qp.recv_cq()).data(), &pattern(1, 8 * TARGET_BYTES));
    peer.finish();
}

#[test]
fn no_wake_up_is_lost_in_armed_round_trips() {
    rally_with_peer(5000, awaited);
}

#[test]
fn no_wake_up_is_lost_between_polling_and_sleeping() {
    let mut random = fastrand::Rng::with_seed(5);
    let mut polls_left = 0;
    rally_with_peer(5000, move |cq| {
        // Runs of polls earn a lease, which the next sleep must give up.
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
