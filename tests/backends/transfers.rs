//! Requests that succeed: their bytes, completions, order and counts.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use std::sync::atomic::Ordering::SeqCst;

const LENGTHS: [usize; 14] = {
    const F: usize = FRAGMENT;
    [0, 1, 8, 33, 65, 4095, 4096, 4097, F - 1, F, F + 1, F + 9, 2 * F + 1, 100 * F + 3]
};

#[test]
fn each_opcode_moves_exactly_its_bytes() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        for len in LENGTHS {
            let (bytes, id) = (pattern(len as u64, len), len as u64);
            let padded = [&bytes[..], &[0; 8]].concat();
            receive(&mut b, !id, len + 8);
            a.post_send(Request::send(holding(&a, &bytes)).id(id)).unwrap();
            let sent = completes(a.send_cq(), id, Status::Success);
            assert_eq!((sent.opcode(), sent.qp()), (CompletionOpcode::Send, a.number()));
            let got = completes(b.recv_cq(), !id, Status::Success);
            assert_eq!((got.opcode(), got.qp()), (CompletionOpcode::Receive, b.number()));
            assert_eq!((got.byte_len(), got.immediate(), got.source_qp()), (len, None, None));
            same_bytes(&got.into_buffer().unwrap(), &padded);

            let region = net.far.region(3 + len + 8, Access::REMOTE).unwrap();
            let at = region.remote().at(3);
            let write = Request::write(holding(&a, &bytes), at);
            assert_eq!(run(&mut a, write).opcode(), CompletionOpcode::Write);
            same_bytes(&region.to_vec(), &[&[0; 3], &padded[..]].concat());
            let read = Request::read(room(&a, len), at);
            let read = run(&mut a, read);
            assert_eq!(read.opcode(), CompletionOpcode::Read);
            same_bytes(read.data(), &bytes);
        }
    });
}

#[test]
fn immediates_reach_the_receiver() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        let (region, bytes) = (
            net.far.region(2 * FRAGMENT + 5, Access::REMOTE).unwrap(),
            pattern(1, 2 * FRAGMENT + 5),
        );
        receive(&mut b, 1, 8);
        receive(&mut b, 2, 8);
        run(&mut a, Request::send_with_immediate(b"hi", 0x0102_0304));
        let got = done(b.recv_cq());
        assert_eq!((got.immediate(), got.data()), (Some(0x0102_0304), &b"hi"[..]));

        let data = holding(&a, &bytes);
        run(&mut a, Request::write_with_immediate(data, region.remote(), u32::MAX));
        let got = done(b.recv_cq());
        assert_eq!(got.opcode(), CompletionOpcode::ReceiveWrite);
        assert_eq!((got.immediate(), got.byte_len()), (Some(u32::MAX), bytes.len()));
        assert_eq!(*got.into_buffer().unwrap(), [0; 8]);
        same_bytes(&region.to_vec(), &bytes);
    });
}

#[test]
fn empty_requests_need_no_memory_and_no_key() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        b.post_recv(1, ()).unwrap();
        run(&mut a, Request::send(()));
        assert_eq!(done(b.recv_cq()).byte_len(), 0);
        run(&mut a, Request::write((), RemoteAddress::default()));
        run(&mut a, Request::read((), RemoteAddress::default()));
    });
}

#[test]
fn scatter_lists_cross_fragment_boundaries() {
    const F: usize = FRAGMENT;
    let cuts: [&[usize]; 4] =
        [&[F - 1, 2, F - 1, F], &[F, 0, F, F], &[1, 3 * F - 4, 1, 1, 1], &[3 * F]];
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        for (seed, (from, into)) in (0..).zip(cuts.iter().flat_map(|a| cuts.map(|b| (a, b)))) {
            let bytes = pattern(seed, 3 * F);
            b.post_recv(0, scatter(&net.far, into, &[])).unwrap();
            run(&mut a, Request::send(scatter(&net.near, from, &bytes)));
            same_bytes(&gathered(done(b.recv_cq()).into_buffers()), &bytes);
            for memory in Memory::ALL {
                let region = memory.region(&net.far, 3 * F, Access::REMOTE);
                run(&mut a, Request::write(scatter(&net.near, from, &bytes), region.remote()));
                let read =
                    run(&mut a, Request::read(scatter(&net.near, into, &[]), region.remote()));
                same_bytes(&gathered(read.into_buffers()), &bytes);
            }
        }
    });
}

/// Runs an atomic on the middle one of three words, and gives what it fetched and left.
fn atomic(
    net: &Net,
    before: u64,
    request: impl Fn(Buffer, RemoteAddress) -> Request<Buffer>,
) -> (CompletionOpcode, Option<u64>, u64) {
    let (mut a, _b) = net.pair();
    let region = net.far.region(24, Access::REMOTE_ATOMIC).unwrap();
    region.word(8).store(before, SeqCst);
    let completion = run(&mut a, request(net.near.buffer(8).unwrap(), region.remote().at(8)));
    assert_eq!([0, 16].map(|at| region.word(at).load(SeqCst)), [0, 0]);
    (completion.opcode(), completion.fetched(), region.word(8).load(SeqCst))
}

#[test]
fn compare_and_swap_swaps_only_on_a_match() {
    const OLD: u64 = 0x0102_0304_0506_0708;
    each_net(|net| {
        for (expected, after) in [(OLD, !OLD), (OLD ^ 1 << 63, OLD), (0, OLD)] {
            let outcome =
                atomic(net, OLD, |into, at| Request::compare_swap(into, at, expected, !OLD));
            assert_eq!(outcome, (CompletionOpcode::CompareSwap, Some(OLD), after));
        }
    });
}

#[test]
fn fetch_and_add_carries_and_wraps() {
    each_net(|net| {
        for (before, addend, after) in [(5, 0, 5), (0xffff_ffff, 1, 1 << 32), (2, u64::MAX, 1)] {
            let outcome = atomic(net, before, |into, at| Request::fetch_add(into, at, addend));
            assert_eq!(outcome, (CompletionOpcode::FetchAdd, Some(before), after));
        }
    });
}

#[test]
fn a_fence_waits_for_the_read_before_it() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let bytes = pattern(2, 100 * FRAGMENT);
        let source = net.far.register(bytes.clone(), Access::REMOTE).unwrap();
        let copy = net.far.region(64, Access::REMOTE).unwrap();
        let mut staging = vec![0_u8; bytes.len()];
        let staged = raw::register(&net.near, &mut staging, Access::LOCAL_WRITE);
        let (whole, tail) = (staged.sge(0, bytes.len() as u32), staged.sge(bytes.len() - 64, 64));
        raw::post(&mut a, Request::read(&[whole][..], source.remote()).unsignalled());
        raw::post(&mut a, Request::write(&[tail][..], copy.remote()).fenced());
        done(a.send_cq());
        same_bytes(&copy.to_vec(), &bytes[bytes.len() - 64..]);
    });
}

#[test]
fn reads_beyond_the_read_depth_wait_their_turn() {
    each_net(|net| {
        let (mut a, _b) = net.pair_with(ConnectOptions { read_depth: 1, ..Default::default() });
        let region = net.far.region(8, Access::REMOTE).unwrap();
        for _ in 0..100 {
            a.post_send(Request::fetch_add(room(&a, 8), region.remote(), 1)).unwrap();
        }
        (0..100).for_each(|count| assert_eq!(done(a.send_cq()).fetched(), Some(count)));
    });
}

#[test]
fn empty_buffers_and_regions_can_be_made_and_used() {
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        assert!(net.near.buffers(0, 8).unwrap().is_empty());
        let regions =
            [net.far.region(0, Access::REMOTE), net.far.register(Vec::new(), Access::REMOTE)];
        for region in regions.map(Result::unwrap) {
            let mut shortened = room(&a, 8);
            shortened.set_len(0);
            for empty in [room(&a, 0), shortened] {
                let written = run(&mut a, Request::write(empty, region.remote()));
                let read = run(&mut a, Request::read(written.into_buffers(), region.remote()));
                assert_eq!((read.byte_len(), read.into_buffers().count()), (0, 1));
            }
            assert!(region.revoke().is_empty());
        }
        receive(&mut b, 1, 0);
        net.near.with_registered(&[], |none| run(&mut a, Request::send(none.slice(0..0)))).unwrap();
        assert_eq!(done(b.recv_cq()).into_buffers().count(), 1);
    });
}

#[test]
fn borrowed_bytes_are_sent_in_place_and_only_while_they_are_registered() {
    each_net(|net| {
        let ((mut a, _b), bytes) = (net.pair(), pattern(1, 10_000));
        let target = net.far.region(9000, Access::REMOTE).unwrap();
        let late = net.near.with_registered(&bytes, |region| {
            run(&mut a, Request::write(region.slice(1000..10_000), target.remote()));
            region.slice(0..9000)
        });
        // This may be given the key that the slice has.
        let _next = net.near.buffer(10_000).unwrap();
        fails_somehow(
            &mut a,
            Request::write(late.unwrap(), target.remote()),
            Status::LocalProtection,
        );
        same_bytes(&target.to_vec(), &bytes[1000..]);
    });
}

#[test]
fn constant_bytes_can_be_borrowed() {
    static BYTES: [u8; 200] = [7; 200];
    each_net(|net| {
        let (mut a, mut b) = net.pair();
        receive(&mut b, 1, 200);
        net.near
            .with_registered(&BYTES, |all| run(&mut a, Request::send(all.slice(0..200))))
            .unwrap();
        assert_eq!(done(b.recv_cq()).data(), BYTES);
    });
}
