//! Chaos mode exposes ordering bugs, and does not break correct programs.

use crate::net_with;
use crate::support::*;
use bnxt_re::*;

/// How many of 60 READs see the WRITE that follows them.
fn reads_passed(rules: &str, is_fenced: bool) -> usize {
    let net = net_with(rules);
    let (mut a, _b) = net.pair();
    let region = net.far.region(8, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    let is_passed = |round: &u8| {
        let (read, after) = (Request::read(room(&a, 8), region.remote()), [*round; 8]);
        a.post_send(read).unwrap();
        let write = Request::write(&after, region.remote());
        a.post_send(if is_fenced { write.fenced() } else { write }).unwrap();
        let [read, _] = [(); 2].map(|()| done(a.send_cq()));
        read.data() == after
    };
    (1..=60).filter(is_passed).count()
}

#[test]
fn only_an_unfenced_write_passes_a_read() {
    assert_ne!(reads_passed("chaos=1", false), 0);
    assert_eq!((reads_passed("chaos=1", true), reads_passed("", false)), (0, 0));
}

#[test]
fn qps_overtake_each_other_and_each_keeps_its_order() {
    let net = net_with("chaos=2");
    let cq = net.far.device().create_cq(256).unwrap();
    let mut pairs =
        [(); 2].map(|()| join(net.near.qp().depth(64, 1), net.far.qp().depth(1, 64).cq(&cq)));
    for number in 0..100_u8 {
        let (from, to) = &mut pairs[usize::from(number % 2)];
        receive(to, 0, 1);
        from.post_send(Request::send(&[number])).unwrap();
    }
    let order: Vec<u8> = (0..100).map(|_| done(&cq).data()[0]).collect();
    assert!(!order.is_sorted());
    for (parity, (from, _)) in (0..).zip(&pairs) {
        assert!(order.iter().filter(|&number| number % 2 == parity).is_sorted());
        (0..50).for_each(|_| drop(done(from.send_cq())));
    }
}

#[test]
#[allow(unsafe_code)]
fn a_buffer_is_read_after_its_post_has_returned() {
    let net = net_with("chaos=3");
    let (mut a, mut b) = net.pair();
    let is_late = |_: &u32| {
        let source = net.near.region(8, Access::empty()).unwrap();
        let RemoteAddress { address, key } = source.remote();
        receive(&mut b, 0, 8);
        // SAFETY: the region outlives the request, and is never a slice.
        unsafe { a.post_send_raw(Request::send(&[Sge::new(address, key.0, 8)][..])) }.unwrap();
        source.write(0, b"too late");
        done(a.send_cq());
        done(b.recv_cq()).data() == b"too late"
    };
    assert_ne!((0..60).filter(is_late).count(), 0);
}
