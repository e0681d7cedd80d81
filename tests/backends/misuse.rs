//! Attempts to break the safe API: by forgetting, panicking and threads.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// More acquisitions than it takes to become a lock's bias owner.
const MANY: usize = 600;

/// Panics without a message.
pub fn fail() -> ! {
    resume_unwind(Box::new(()))
}

pub fn panics(act: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(act)).is_err());
}

/// Leaves a request in the ring, with no doorbell.
fn post_and_forget<D: Source>(qp: &mut QueuePair, request: Request<D>) {
    let mut chain = qp.chain();
    chain.post_send(request).unwrap();
    forget(chain);
}

#[test]
fn a_forgotten_chain_goes_with_the_next_doorbell() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let region = net.far.register(pattern(1, 64), Access::REMOTE).unwrap();
        let into = room(&a, 64);
        post_and_forget(&mut a, Request::read(into, region.remote()).id(1));
        stays_empty(a.send_cq());
        a.post_send(Request::write((), region.remote()).id(2)).unwrap();
        assert_eq!(completes(a.send_cq(), 1, Status::Success).data(), pattern(1, 64));
        completes(a.send_cq(), 2, Status::Success);
    });
}

#[test]
fn a_forgotten_chain_never_runs_once_its_buffer_is_back() {
    each_net(|net| {
        let region = net.far.register(pattern(1, 64), Access::REMOTE).unwrap();
        for is_flushed in [false, true] {
            let (mut a, mut b) = net.pair();
            let into = room(&a, 64);
            post_and_forget(&mut a, Request::read(into, region.remote()));
            let flushed = is_flushed.then(|| {
                move_to(&mut a, QpState::Error);
                completes(a.send_cq(), 0, Status::Flushed).into_buffer().unwrap()
            });
            let back = move_to(&mut a, QpState::Reset).next().or(flushed).unwrap();
            move_to(&mut b, QpState::Reset);
            a.connect(b.endpoint()).unwrap();
            b.connect(a.endpoint()).unwrap();
            exchange(&mut a, &mut b);
            assert_eq!(&back[..], [0; 64]);
            on_the_emulator(|| assert_eq!(counters(&a).requested.reads, 0));
        }
    });
}

#[test]
fn a_forgotten_qp_keeps_what_it_uses() {
    let net = net();
    let (mut a, mut b) = net.pair();
    let cq = b.recv_cq().clone();
    receive(&mut b, 1, 100_000);
    forget(b);
    drop(net);
    let message = holding(&a, &pattern(2, 100_000));
    run(&mut a, Request::send(message));
    same_bytes(done(&cq).data(), &pattern(2, 100_000));
    sweep_after(a.pd().device());
}

#[test]
fn forgotten_completions_and_buffers_take_no_room_from_a_queue() {
    let net = net();
    let srq = net.far.srq(1, 1).unwrap();
    let (mut a, b) = join(widest(&net.near, 2), net.far.qp().srq(&srq));
    for message in net.near.buffers(MANY, 8).unwrap() {
        srq.post_recv(0, room(&b, 8)).unwrap();
        a.post_send(Request::write((), RemoteAddress::default()).unsignalled()).unwrap();
        forget(run(&mut a, Request::send(message)));
        forget(done(b.recv_cq()).into_buffers());
    }
    assert_eq!(a.destroy().chain(b.destroy()).count(), 0);
    sweep_after(net.far.device());
}

#[test]
fn a_panic_in_a_chain_rings_its_doorbell() {
    let (mut a, mut b) = net().pair();
    receive(&mut b, 1, 8);
    panics(|| {
        let mut chain = a.chain();
        chain.post_send(Request::send(b"unwound")).unwrap();
        fail()
    });
    assert_eq!(done(b.recv_cq()).data(), b"unwound");
    done(a.send_cq());
    exchange(&mut a, &mut b);
}

#[test]
fn a_range_that_is_refused_changes_nothing() {
    let pd = net().near;
    let (region, mut buffer) = (pd.region(16, Access::REMOTE).unwrap(), pd.buffer(8).unwrap());
    for offset in [9, 17, usize::MAX - 7, usize::MAX] {
        panics(|| region.write(offset, &[1; 8]));
        panics(|| region.read(offset, &mut [0; 8]));
        panics(|| _ = region.word(offset));
        panics(|| buffer.set_len(offset));
    }
    panics(|| _ = region.word(4));
    assert_eq!((region.to_vec(), buffer.len()), (vec![0; 16], 8));
}

/// Each thread becomes the bias owner of the CQs and the engines, and the next often reuses its
/// identity.
#[test]
fn queues_pass_through_threads_that_exit_or_panic() {
    let mut pair = net().pair();
    for turn in 0..12 {
        let take_turn = || {
            let (a, b) = &mut pair;
            (0..MANY).for_each(|_| assert!([&*a, b].iter().all(|qp| is_empty(qp.recv_cq()))));
            exchange(a, b);
            (turn % 2 == 0).then(|| fail());
        };
        let outcome = thread::scope(|scope| scope.spawn(take_turn).join());
        assert!(outcome.is_ok() == (turn % 2 == 1) && outcome.err().is_none_or(|it| it.is::<()>()));
    }
    exchange(&mut pair.0, &mut pair.1);
}

fn is_empty(cq: &CompletionQueue) -> bool {
    cq.poll().unwrap().is_none()
}

#[test]
fn queues_work_in_a_threads_last_destructors() {
    struct Farewell(QueuePair);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let (pd, qp) = (self.0.pd().clone(), &mut self.0);
            assert!(qp.modify(&QpAttributes::to(QpState::Init)).is_err());
            drop(pd.connected_pair().unwrap());
            run(qp, Request::send(pd.buffer_from(b"farewell").unwrap()));
        }
    }
    thread_local!(static LAST: RefCell<Option<Farewell>> = const { RefCell::new(None) });
    let (a, mut b) = net().pair();
    receive(&mut b, 1, 8);
    let live = move || {
        // Destructors run in reverse, so the library's own variables go first.
        let (pd, cq) = (a.pd().clone(), a.send_cq().clone());
        LAST.set(Some(Farewell(a)));
        drop(pd.connected_pair().unwrap());
        (0..MANY).for_each(|_| assert!(is_empty(&cq)));
    };
    thread::spawn(live).join().unwrap();
    assert_eq!(done(b.recv_cq()).data(), b"farewell");
}

/// Whoever gets a buffer back fills it, and would see the device write to it afterwards.
#[test]
fn each_buffer_comes_back_once_and_for_good_while_other_threads_poll() {
    const READS: usize = 6;
    let net = net();
    let cq = net.near.device().create_cq(256).unwrap();
    let region = net.far.register(vec![1; 4 * FRAGMENT], Access::REMOTE).unwrap();
    let (sender, returned) = std::sync::mpsc::channel();
    let keep = |mut buffer: Buffer| {
        buffer.fill(2);
        sender.send(buffer).unwrap();
    };
    thread::scope(|scope| {
        let owner = scope.spawn(|| {
            for round in 0..30 {
                let (mut a, _b) = join(net.near.qp().cq(&cq), net.far.qp());
                for buffer in net.near.buffers(READS, region.len()).unwrap() {
                    a.post_send(Request::read(buffer, region.remote())).unwrap();
                }
                let state = [QpState::Reset, QpState::Error, QpState::Rts][round % 3];
                move_to(&mut a, state).chain(a.destroy()).for_each(keep);
            }
        });
        while !owner.is_finished() {
            cq.poll().unwrap().into_iter().flat_map(Completion::into_buffers).for_each(keep);
        }
    });
    let returned: Vec<_> = returned.try_iter().collect();
    assert_eq!(returned.len(), 30 * READS);
    let filled = vec![2; region.len()];
    returned.iter().for_each(|buffer| same_bytes(buffer, &filled));
}

#[test]
fn a_revoked_vector_holds_still_while_a_peer_writes() {
    let net = net();
    for _ in 0..20 {
        let (mut a, _b) = net.pair();
        let region = net.far.register(vec![0; 16 * FRAGMENT], Access::REMOTE).unwrap();
        for fill in 1..=4 {
            let bytes = holding(&a, &vec![fill; region.len()]);
            a.post_send(Request::write(bytes, region.remote())).unwrap();
        }
        let bytes = region.revoke();
        let at_revocation = bytes.clone();
        (0..4).for_each(|_| drop(a.send_cq().wait(PATIENCE).unwrap()));
        same_bytes(&bytes, &at_revocation);
    }
}

/// Small WRITEs with pauses between them use cross-memory writes, where the kernel allows that.
#[test]
fn a_revoked_vector_holds_still_while_another_thread_drips_on_it() {
    let net = net();
    for _ in 0..8 {
        let (mut a, _b) = net.pair();
        let region = net.far.register(vec![0; 8], Access::REMOTE).unwrap();
        let crossed = |qp: &QueuePair| is_emulated().then(|| counters(qp).inlet_writes);
        let (remote, direct) = (region.remote(), crossed(&a));
        let start = Instant::now();
        let drip = |number: &u64| {
            assert!(start.elapsed() < PATIENCE, "WRITEs still succeed");
            if crossed(&a) == direct {
                thread::sleep(Duration::from_micros(100));
            }
            a.post_send(Request::write(&number.to_ne_bytes(), remote)).unwrap();
            a.send_cq().wait(PATIENCE).unwrap().status() == Status::Success
        };
        thread::scope(|scope| {
            let dripper = scope.spawn(|| (1..).take_while(drip).last());
            eventually("many have landed", || region.word(0).load(Relaxed) > 200);
            let mut bytes = region.revoke();
            let last = u64::from_ne_bytes(bytes[..].try_into().unwrap());
            bytes.fill(0);
            assert_eq!((dripper.join().unwrap(), bytes), (Some(last), vec![0; 8]));
        });
    }
}

#[test]
fn threads_share_an_srq_while_its_cq_is_resized_and_its_qps_go() {
    const THREADS: u8 = 3;
    const ROUNDS: u8 = 20;
    let net = net();
    let (cq, srq) = (net.far.device().create_cq(64).unwrap(), net.far.srq(64, 1).unwrap());
    let take_part = |thread: u8| {
        let mut buffers = Vec::new();
        for round in 0..ROUNDS {
            let (mut a, b) = join(net.near.qp(), net.far.qp().cq(&cq).srq(&srq));
            srq.post_recv(0, room(&b, 2)).unwrap();
            run(&mut a, Request::send(&[thread, round]));
            cq.resize(64 << (round % 3)).unwrap();
            // A message that nobody has polled comes back with its QP.
            buffers.extend(cq.poll().unwrap().into_iter().flat_map(Completion::into_buffers));
            buffers.extend(b.destroy());
        }
        buffers
    };
    let mut messages: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|it| scope.spawn(move || take_part(it))).collect();
        threads.into_iter().flat_map(|it| it.join().unwrap()).map(|it| (it[0], it[1])).collect()
    });
    messages.sort_unstable();
    let sent = (0..THREADS).flat_map(|thread| (0..ROUNDS).map(move |round| (thread, round)));
    assert_eq!(messages, Vec::from_iter(sent));
}

#[test]
fn forgotten_regions_stay_valid() {
    let net = net();
    let (mut a, _b) = net.pair();
    let region = net.far.register(vec![0; 64], Access::REMOTE).unwrap();
    let remote = region.remote();
    forget(region);
    run(&mut a, Request::write(b"is alive", remote));
    let into = room(&a, 8);
    assert_eq!(run(&mut a, Request::read(into, remote)).data(), b"is alive");
    sweep_after(net.far.device());
}
