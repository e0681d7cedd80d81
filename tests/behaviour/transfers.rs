//! The PSNs, counts and fairness of requests that succeed.

use crate::support::requests::{to_rtr, to_rts};
use crate::support::*;
use bnxt_re::*;

#[test]
fn psns_count_one_per_path_mtu_and_wrap() {
    each_profile(|net| {
        for mtu in Mtu::ALL {
            let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
            let (options, mut psn) = (ConnectOptions { mtu, ..Default::default() }, 0xff_fffd);
            b.connect_with(Endpoint { psn, ..a.endpoint() }, options).unwrap();
            a.modify(&to_rtr(b.endpoint(), mtu)).unwrap();
            a.modify(&to_rts(psn)).unwrap();
            let (region, mtu) =
                (net.far.region(3 * FRAGMENT, Access::REMOTE).unwrap(), mtu.bytes() as usize);
            for len in [0, 1, mtu, mtu + 1, 3 * FRAGMENT - 1] {
                for request in [Request::write, Request::read] {
                    run(&mut a, request(net.near.buffer(len).unwrap(), region.remote()));
                    psn = (psn + len.div_ceil(mtu).max(1) as u32) % (1 << 24);
                    assert_eq!(a.query().unwrap().sq_psn, Some(psn));
                    assert_eq!(b.query().unwrap().rq_psn, Some(psn));
                }
            }
        }
    });
}

#[test]
fn counters_count_messages_and_bytes_at_both_ends() {
    each_profile(|net| {
        let (mut a, mut b) = net.pair();
        let region = net.far.region(3 * FRAGMENT, Access::REMOTE).unwrap();
        let buffer = |len| net.near.buffer(len).unwrap();
        exchange(&mut a, &mut b);
        run(&mut a, Request::write(buffer(3 * FRAGMENT), region.remote()));
        run(&mut a, Request::write(b"abc", region.remote()));
        run(&mut a, Request::read(buffer(100), region.remote()));
        run(&mut a, Request::fetch_add(buffer(8), region.remote(), 1));
        let (near, far) = (counters(&a), counters(&b));
        let Traffic { sends, writes, reads, atomics, bytes, .. } = near.requested;
        assert_eq!([sends, writes, reads, atomics, bytes], [1, 2, 1, 1, 3 * FRAGMENT as u64 + 119]);
        assert_eq!((far.served, far.requested), (near.requested, Traffic::default()));
        assert_eq!([near.direct, near.failures, near.retries, far.rnr_naks_sent], [0; 4]);
    });
}

/// What has reached each end when the first of two opposite messages is whole.
fn shares_of_a_duplex_transfer(length: usize) -> [u64; 2] {
    let (mut slow, mut quick) = Net::two_devices(Profile::Thor, Profile::Thor).pair();
    exchange(&mut slow, &mut quick);
    exchange(&mut quick, &mut slow);
    let messages = [&mut slow, &mut quick].map(|qp| {
        receive(qp, 0, length);
        (room(qp, length), qp)
    });
    for (message, qp) in messages {
        qp.post_send(Request::send(message)).unwrap();
    }
    let is_idle = |qp: &QueuePair| qp.send_cq().poll().unwrap().is_none();
    let start = std::time::Instant::now();
    while is_idle(&slow) && (0..32).all(|_| is_idle(&quick)) {
        assert!(start.elapsed() < PATIENCE, "nothing completed");
    }
    [&slow, &quick].map(|qp| counters(qp).served.bytes)
}

#[test]
fn the_slower_end_receives_about_as_much_as_it_sends() {
    // Single runs prove nothing: a progress thread can even one out, and a descheduled thread can
    // skew it.
    let mut streak = 0;
    let is_steady = |[a, b]: [u64; 2]| {
        streak = if 5 * a.min(b) > 4 * a.max(b) { streak + 1 } else { 0 };
        streak == 8
    };
    assert!((0..200).map(|_| shares_of_a_duplex_transfer(32 << 20)).any(is_steady));
}

#[test]
fn a_message_past_the_cards_limit_is_refused() {
    each_profile(|net| {
        let (mut a, mut b) = net.pair();
        let refused =
            a.post_send(Request::send(scatter(&net.near, &[1 << 30, 1], &[]))).unwrap_err();
        assert_eq!(refused.error.errno(), nix::libc::EINVAL);
        says(refused, "1073741825 bytes, and the limit is 1073741824");
        exchange(&mut a, &mut b);
    });
}
