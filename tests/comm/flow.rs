//! Credits, tokens, queues and the paths that messages take.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Job, Kinds, Limits, State};
use std::time::Duration;

/// Sends numbered messages until the queue is full, and says how many it took.
fn fill(job: &Job, length: usize, first: u64) -> u64 {
    for number in first..first + 100 {
        match job.try_send(1, &pattern(number, length)) {
            Err(Error::Full { rank: 1 }) => return number - first,
            other => other.unwrap(),
        }
    }
    panic!("the queue has no bound");
}

#[test]
fn sends_wait_in_order_for_a_stopped_peer_until_the_queue_is_full() {
    with_process(
        |job| job,
        |job, line| {
            while let Some((length, count)) = line.listen() {
                (0..count).for_each(|at| same_bytes(&job.recv().unwrap(), &pattern(at, length)));
                line.meet();
            }
        },
        |[job], mut peer| {
            // The first of them wait for the connection, and the others for credits and tokens.
            for length in [100, 8, 100, 400, 3000] {
                peer.stop();
                let taken = fill(&job, length, 0);
                std::thread::sleep(QUIET);
                let taken = taken + fill(&job, length, taken);
                assert_ne!(job.endpoint(1).unwrap().state(), State::Failed);
                peer.resume();
                job.send(1, &pattern(taken, length)).unwrap();
                peer.tell((length, taken + 1));
                peer.meet();
            }
            never_met_an_empty_queue(&job);
            peer.finish();
        },
    );
}

#[test]
fn a_peer_that_does_not_receive_pushes_back_and_collectives_pass() {
    directed_with(
        |_, job| job.limits(Limits { unreceived_bytes: 10 * (36 + 64), ..Limits::default() }),
        |[a, b]| {
            assert_eq!(fill(&a, 36, 0), 10);
            at_once([&a, &b], |job| job.barrier().unwrap());
            assert_eq!(fill(&a, 36, 10), 0);
            std::thread::scope(|scope| {
                let sender = scope.spawn(|| a.send(1, &pattern(10, 36)).unwrap());
                std::thread::sleep(QUIET);
                assert!(!sender.is_finished());
                (0..=10).for_each(|number| same_bytes(&b.recv().unwrap(), &pattern(number, 36)));
            });
        },
    );
}

#[test]
fn two_sides_that_are_both_out_of_tokens_go_on() {
    spmd(2, TINY, |job| {
        let message = |number: usize| pattern(number as u64, LENGTHS[number / 25 % 4]);
        (0..400).for_each(|number| job.send(1 - job.rank(), &message(number)).unwrap());
        (0..400).for_each(|number| same_bytes(&job.recv().unwrap(), &message(number)));
    });
}

#[test]
fn threads_that_share_an_endpoint_each_keep_their_order() {
    directed(|[a, b]| {
        let message = |thread: u8, number: u8| {
            [vec![thread], vec![number; LENGTHS[usize::from(number + thread) % 4]]].concat()
        };
        at_once(0..6, |thread| (0..40).for_each(|at| a.send(1, &message(thread, at)).unwrap()));
        let mut next = [0; 6];
        for _ in 0..6 * 40 {
            let found = b.recv().unwrap();
            let number = &mut next[usize::from(found[0])];
            same_bytes(&found, &message(found[0], *number));
            *number += 1;
        }
    });
}

/// Passes small messages one at a time, and says how many RDMA WRITEs the sender made.
fn writes_for(count: u64, from: &Job, to: &Job) -> u64 {
    let before = totals(from).requested.writes;
    for number in 0..count {
        from.send(to.rank(), &number.to_le_bytes()).unwrap();
        let arrived = std::iter::repeat_with(|| {
            from.progress();
            to.recv_within(Duration::ZERO).unwrap()
        });
        assert_eq!(*arrived.flatten().next().unwrap(), number.to_le_bytes());
    }
    totals(from).requested.writes - before
}

#[test]
fn a_busy_peer_gets_a_ring_and_is_still_heard_after_a_rest() {
    directed_with(
        |_, job| job.limits(Limits { ring_credits: 4, ..Limits::default() }),
        |[a, b]| {
            assert!(writes_for(20, &a, &b) < 10, "a peer that is not busy has a ring");
            let received = bound(&b, Kinds::RECEIVE);
            for _ in 0..3 {
                eventually("the ring carries them", || writes_for(40, &a, &b) >= 40);
                converse(&a, &b);
                std::thread::sleep(QUIET);
                received.set(0);
                a.send(1, b"wake").unwrap();
                eventually("it arrives with no call", || received.value() == 1);
                assert_eq!(&*b.recv().unwrap(), b"wake");
            }
            never_met_an_empty_queue(&a);
        },
    );
}

/// Credits returned in the ring, behind a fragment that waits for credits, would never be read.
#[test]
fn credits_do_not_wait_in_a_ring_behind_what_needs_them() {
    let limits = Limits { ring_credits: 8, send_tokens: 64, backlog: 8, eager_credits: 8, ..TINY };
    let bursts = |ways: &[(&Job, &Job)]| {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            ways.iter().for_each(|(from, to)| _ = writes_for(8, from, to));
            let lengths = [(); 16].map(|()| rng.choice([8, 400, 400, 600]).unwrap());
            let each =
                || lengths.iter().flat_map(|&length| ways.iter().map(move |way| (length, way)));
            each().for_each(|(length, (from, to))| {
                from.send(to.rank(), &pattern(6, length)).unwrap()
            });
            each()
                .for_each(|(length, (_, to))| same_bytes(&to.recv().unwrap(), &pattern(6, length)));
        }
    };
    directed_with(
        move |_, job| job.limits(limits),
        move |[a, b]| {
            bursts(&[(&a, &a)]);
            bursts(&[(&a, &b), (&b, &a)]);
        },
    );
}

#[test]
fn the_ring_carries_every_size_that_needs_no_answer() {
    directed_with(
        |_, job| job.limits(Limits::default()),
        |[a, b]| {
            let Limits { eager_bytes: eager, max_bytes: max, .. } = *a.limits();
            let edges = [10, 80, 504, eager - 16, 2 * eager - 48, max - 16, 4 * max];
            for length in edges.into_iter().flat_map(|edge| [edge - 9, edge, edge + 1]) {
                eventually("it goes by the ring", || {
                    writes_for(40, &a, &b);
                    let (sends, bytes) =
                        (totals(&a).requested.sends, pattern(length as u64, length));
                    a.send(1, &bytes).unwrap();
                    same_bytes(&b.recv().unwrap(), &bytes);
                    totals(&a).requested.sends == sends || length > 4 * max
                });
            }
        },
    );
}

#[test]
fn what_is_in_a_ring_outlives_its_connection() {
    directed_with(
        |_, job| job.limits(Limits::default()),
        |[a, b]| {
            converse(&a, &b);
            eventually("the ring carries them", || writes_for(40, &a, &b) >= 40);
            (0..14).for_each(|number| a.send(1, &[number]).unwrap());
            a.endpoint(1).unwrap().flush().unwrap();
            b.devices()[0].inject(&"on=any status=loc_prot_err".parse().unwrap()).unwrap();
            _ = b.send(0, b"fails");
            (0..14).for_each(|number| assert_eq!(*b.recv_from(0).unwrap(), [number]));
            assert_fails!(b.recv_from(0), Error::Peer { rank: 0, .. });
        },
    );
}

#[test]
fn with_no_ring_credits_there_is_no_ring() {
    directed_with(
        |_, job| job.limits(Limits { ring_credits: 0, ..Limits::default() }),
        // The few WRITEs are liveness probes.
        |[a, b]| assert!(writes_for(1000, &a, &b) < 100),
    );
}

#[test]
fn the_last_of_a_coalesced_stream_leave_with_no_further_call() {
    directed_with(
        |_, job| job.limits(Limits::default()),
        |[a, b]| {
            (0..50_001_u32).for_each(|number| a.send(1, &number.to_le_bytes()).unwrap());
            (0..50_001_u32).for_each(|number| assert_eq!(*b.recv().unwrap(), number.to_le_bytes()));
        },
    );
}

#[test]
fn a_large_buffer_goes_in_one_write_and_may_pass_every_limit() {
    directed(|[a, b]| {
        let (to_b, bytes) = (a.endpoint(1).unwrap(), pattern(4, TINY.unreceived_bytes + 1));
        let mut buffer = to_b.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        to_b.send_buffer(buffer).unwrap();
        same_bytes(&b.recv().unwrap().into_vec(), &bytes);
        to_b.flush().unwrap();
        let requested = totals(&a).requested;
        assert!(requested.writes < 100 && requested.sends < 100, "{requested:?}");
        converse(&a, &b);
    });
}

#[test]
fn a_long_message_is_sent_from_where_it_is_and_is_free_on_return() {
    spmd(2, Limits::default(), |job| {
        let (peer, part) = (1 - job.rank(), 4 * job.limits().max_bytes);
        let mut bytes = vec![0; 12 * part + 1];
        for round in 1..=20 {
            bytes.fill(round);
            job.send(peer, &bytes).unwrap();
            bytes.fill(0);
            let message = job.recv().unwrap();
            assert!(message.len() == bytes.len() && message.iter().all(|&byte| byte == round));
        }
        // Copies would take four WRITEs for each part.
        assert!(totals(job).requested.writes < 20 * 2 * 12);
    });
}

#[test]
fn a_long_message_is_copied_if_it_cannot_be_registered() {
    directed(|[a, b]| {
        let (device, bytes) = (&a.devices()[0], pattern(9, 20 * TINY.max_bytes + 1));
        converse(&a, &b);
        device.inject(&"on=reg_mr nth=1 errno=ENOMEM".parse().unwrap()).unwrap();
        a.send(1, &bytes).unwrap();
        same_bytes(&b.recv().unwrap(), &bytes);
        assert_eq!(device.faults_fired().unwrap(), [1]);
    });
}

/// A reply that arrives while its receiver polls the ring bypasses the inbox.
#[test]
fn quick_replies_are_whole_counted_and_paid_for() {
    spmd(2, Limits { unreceived_bytes: 1 << 14, ..Limits::default() }, |job| {
        let (peer, received) = (1 - job.rank(), bound(job, Kinds::RECEIVE));
        job.barrier().unwrap();
        let messages: Vec<_> = (0..531).map(|length| pattern(3, length)).collect();
        for (turn, message) in messages.iter().cycle().take(4000).enumerate() {
            match turn % 2 == peer {
                true => same_bytes(&job.recv().unwrap(), message),
                false => job.send(peer, message).unwrap(),
            }
        }
        assert_eq!(received.value(), 2000);
    });
}

/// The guest runs this with 8 MiB of `ulimit -l` for each rank. The first messages, which also make
/// the connections, almost fill that, and the last exceed it.
#[test]
fn two_ranks_exchange_messages_of_many_mebibytes() {
    fn exchange(job: &bnxt_re::comm::Job) {
        let other = 1 - job.rank();
        for length in [7400 << 10, 4 << 20, 9 << 20] {
            // A prime period shows misplaced bytes, and repeating it is quick in the guest.
            let message = |rank| pattern(rank as _, 4099).repeat(length / 4099);
            job.send(other, &message(job.rank())).unwrap();
            assert!(*job.recv_from(other).unwrap() == message(other), "{length} bytes differ");
        }
        job.endpoint(other).unwrap().flush().unwrap();
    }
    with_process_set(
        [|job| job.limits(Limits::default()); 2],
        |job, _| exchange(job),
        |[job], peer| {
            exchange(&job);
            peer.finish();
        },
    );
}
