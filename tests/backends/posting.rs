//! What a post refuses, how room and buffers come back, and rings that wrap.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use nix::libc::{EINVAL, ENOMEM};

/// Posts WRITEs with rising ids until the queue is full, and says how many it took.
fn fill(qp: &mut QueuePair, to: RemoteAddress, signalled: bool) -> u64 {
    for id in 0..10_000 {
        let request = Request::write(holding(qp, b"fill"), to).id(id);
        if let Err(refused) = qp.post_send(if signalled { request } else { request.unsignalled() })
        {
            assert_eq!((refused.error.errno(), &*refused.data), (ENOMEM, &b"fill"[..]));
            says(refused, format!("QP {} is full with {id} requests", qp.number()));
            return id;
        }
    }
    panic!("the send queue never filled");
}

#[test]
fn send_slots_come_free_only_when_a_completion_is_polled() {
    each_net(|net| {
        let region = net.far.region(8, Access::REMOTE).unwrap();
        let (mut a, _b) = join(net.near.qp().depth(4, 1), net.far.qp());
        let taken = fill(&mut a, region.remote(), true);
        assert!(taken >= 4);
        on_the_emulator(|| eventually("all are done", || counters(&a).requested.writes == taken));
        a.post_send(Request::write(room(&a, 1), region.remote())).unwrap_err();
        (0..taken).for_each(|id| drop(completes(a.send_cq(), id, Status::Success)));

        assert_eq!(fill(&mut a, region.remote(), false), taken);
        stays_empty(a.send_cq());
        a.post_send(Request::write(room(&a, 1), region.remote())).unwrap_err();
    });
}

#[test]
fn a_full_receive_queue_hands_the_buffer_back() {
    each_net(|net| {
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().depth(1, 3));
        let granted = b.capabilities().max_recv_wr;
        on_the_emulator(|| assert_eq!(granted, 3));
        (0..granted.into()).for_each(|id| receive(&mut b, id, 8));
        let refused = b.post_recv(3, room(&b, 5)).unwrap_err();
        assert_eq!((refused.error.errno(), refused.data.len()), (ENOMEM, 5));
        says(&refused, format!("full with {granted} requests"));
        run(&mut a, Request::send(()));
        done(b.recv_cq());
        b.post_recv(3, refused.data).unwrap();
    });
}

#[test]
fn malformed_requests_are_refused_and_leave_the_queue_working() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        let at = RemoteAddress::default();
        let list = |lengths: &[usize]| scatter(&net.near, lengths, &[]);
        let Capabilities { max_send_sge, max_recv_sge, max_inline, .. } = a.capabilities();
        on_the_emulator(|| assert_eq!([max_send_sge, max_recv_sge, max_inline], [6, 6, 96]));
        let past = |limit: u32| list(&vec![1; limit as usize + 1]);
        let too_many =
            |limit| format!("{} scatter entries, and the queue was created for {limit}", limit + 1);
        let cases = [
            (Request::send(past(max_send_sge)), &*too_many(max_send_sge)),
            (Request::fetch_add(list(&[4, 4]), at, 1), "2 of 8 bytes"),
            (Request::fetch_add(list(&[]), at, 1), "0 of 0 bytes"),
            (Request::compare_swap(list(&[16]), at, 0, 1), "1 of 16 bytes"),
        ];
        for (request, message) in cases {
            let refused = a.post_send(request).unwrap_err();
            assert_eq!(refused.error.errno(), EINVAL);
            says(refused, message);
        }
        says(a.post_recv(0, past(max_recv_sge)).unwrap_err(), too_many(max_recv_sge));
        assert_eq!(a.post_send(Request::read(b"inline", at)).unwrap_err().error.errno(), EINVAL);
        let refused =
            a.post_send(Request::send(&vec![0; max_inline as usize + 1][..])).unwrap_err();
        assert_eq!(refused.error.errno(), ENOMEM);
        says(
            refused,
            format!("{} inline bytes, and the QP was created for {max_inline}", max_inline + 1),
        );
        exchange(&mut a, &mut b);
    });
}

#[test]
fn a_refusal_in_a_chain_undoes_nothing() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        (0..4).for_each(|id| receive(&mut b, id, 8));
        let too_many = vec![1; a.capabilities().max_send_sge as usize + 1];
        let mut chain = a.chain();
        chain.post_send(Request::send(&[0]).id(0)).unwrap();
        chain.post_send(Request::send(&[1]).id(1)).unwrap();
        let refused = chain.post_send(Request::send(scatter(&net.near, &too_many, b"refused")));
        assert_eq!(&gathered(refused.unwrap_err().data)[..7], b"refused");
        assert_eq!(chain.accepted(), 2);
        stays_empty(b.recv_cq());
        chain.post_send(Request::send(&[2]).id(2)).unwrap();
        drop(chain);
        for id in 0..3 {
            assert_eq!(completes(a.send_cq(), id, Status::Success).qp(), a.number());
            assert_eq!(completes(b.recv_cq(), id, Status::Success).data(), [id as u8]);
        }
        stays_empty(b.recv_cq());
    });
}

#[test]
fn inline_bytes_are_copied_at_the_post() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        let mut bytes = [1; 96];
        a.post_send(Request::send(&bytes)).unwrap();
        bytes.fill(2);
        receive(&mut b, 0, 96);
        assert_eq!(done(b.recv_cq()).data(), [1; 96]);
    });
}

#[test]
fn requests_of_every_size_wrap_around_small_rings() {
    each_net(|net| {
        let (mut a, mut b) = join(widest(&net.near, 3), widest(&net.far, 3));
        let Capabilities { max_inline, max_send_sge, .. } = a.capabilities();
        let mut random = fastrand::Rng::with_seed(3);
        for round in 0..1500 {
            let lengths = vec![16; random.usize(1..=max_send_sge as usize)];
            let bytes =
                pattern(round, random.usize(..=16 * lengths.len()).min(max_inline as usize));
            b.post_recv(round, scatter(&net.far, &lengths, &[])).unwrap();
            match random.bool() {
                true => run(&mut a, Request::send(&bytes[..])),
                false => run(&mut a, Request::send(scatter(&net.near, &lengths, &bytes))),
            };
            let got = completes(b.recv_cq(), round, Status::Success);
            same_bytes(&gathered(got.into_buffers())[..bytes.len()], &bytes);
        }
    });
}

#[test]
fn unsignalled_buffers_come_back_with_the_next_completion() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let region = net.far.region(8, Access::REMOTE).unwrap();
        let write =
            |lengths, bytes| Request::write(scatter(&net.near, lengths, bytes), region.remote());
        a.post_send(write(&[1, 1], b"ab").unsignalled()).unwrap();
        a.post_send(Request::write(b"inline", region.remote()).unsignalled()).unwrap();
        a.post_send(write(&[1], b"c").unsignalled()).unwrap();
        let mut last = run(&mut a, write(&[1, 1], b"de").id(4));
        assert_eq!((last.id(), gathered(last.take_unsignalled())), (4, b"abc".to_vec()));
        assert_eq!(gathered(last.into_buffers()), b"de");
    });
}

#[test]
fn an_unsignalled_failure_is_reported_and_brings_back_the_earlier_buffers() {
    each_net(|net| {
        let ((mut a, _b), region) = (net.pair(), net.far.region(8, Access::REMOTE).unwrap());
        a.post_send(Request::write(holding(&a, b"f"), region.remote()).unsignalled()).unwrap();
        let bad = Request::write(holding(&a, b"g"), RemoteAddress::default());
        a.post_send(bad.id(6).unsignalled()).unwrap();
        let mut failed = completes(a.send_cq(), 6, Status::RemoteAccess);
        assert_eq!(gathered(failed.take_unsignalled()), b"f");
        assert_eq!(gathered(failed.into_buffers()), b"g");
    });
}

#[test]
fn signal_all_overrides_unsignalled() {
    each_net(|net| {
        let (mut a, _b) = join(net.near.qp().signal_all(), net.far.qp());
        let request = Request::write((), RemoteAddress::default()).id(9).unsignalled();
        assert_eq!(run(&mut a, request).id(), 9);
    });
}

#[test]
fn an_unsignalled_success_keeps_its_buffer_through_a_flush_or_a_destruction() {
    each_net(|net| {
        for is_flushed in [true, false] {
            let (mut a, mut b) = net.pair();
            receive(&mut b, 0, 8);
            a.post_send(Request::send(holding(&a, b"a")).unsignalled()).unwrap();
            done(b.recv_cq());
            // This one waits for a receive.
            a.post_send(Request::send(holding(&a, b"b")).id(2).unsignalled()).unwrap();
            stays_empty(a.send_cq());
            if is_flushed {
                move_to(&mut a, QpState::Error);
                let mut flushed = completes(a.send_cq(), 2, Status::Flushed);
                assert_eq!(gathered(flushed.take_unsignalled()), b"a");
                assert_eq!(gathered(flushed.into_buffers()), b"b");
            }
            assert_eq!(gathered(a.destroy()), if is_flushed { &b""[..] } else { b"ab" });
        }
    });
}

#[test]
fn a_chain_can_fill_the_queue_and_every_id_comes_back() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let depth = a.capabilities().max_send_wr;
        for _ in 0..3 {
            // Ids need not be small, nor differ.
            let ids = (0..u64::from(depth)).map(|index| u64::MAX - index / 2);
            let mut chain = a.chain();
            for id in ids.clone() {
                chain.post_send(Request::write((), RemoteAddress::default()).id(id)).unwrap();
            }
            drop(chain);
            ids.for_each(|id| drop(completes(a.send_cq(), id, Status::Success)));
        }
    });
}
