//! CQs that are too small, and connections with mismatched attributes.

use crate::support::*;
use crate::{each_chip, finds, finds_nothing};
use bnxt_re::Severity::{Error, Warning};
use bnxt_re::*;

fn pair_with(net: &Net, near: ConnectOptions, far: ConnectOptions) -> (QueuePair, QueuePair) {
    let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
    a.connect_with(b.endpoint(), near).unwrap();
    b.connect_with(a.endpoint(), far).unwrap();
    (a, b)
}

#[test]
fn a_cq_that_could_overrun_is_a_warning_and_one_that_is_overfull_an_error() {
    each_chip(|net| {
        let device = net.far.device();
        let cq = device.create_cq(4).unwrap();
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().recv_cq(&cq));
        (0..4).for_each(|id| receive(&mut b, id, 8));
        for id in 0..50 {
            drop(run(&mut a, Request::send(b"in time")));
            drop(done(&cq));
            receive(&mut b, id, 8);
        }
        finds_nothing(device);
        receive(&mut b, 4, 8);
        finds(device, Warning, Mistake::CqTooSmall, "holds 4, and 5 signalled requests");
        (0..5).for_each(|_| drop(run(&mut a, Request::send(b"unread"))));
        // The ACK precedes the CQE. This query returns only after the CQE is written.
        b.state().unwrap();
        finds(device, Error, Mistake::CqTooSmall, "holds 4, and more completions");
    });
}

#[test]
fn resets_and_resizes_leave_nothing_outstanding() {
    each_chip(|net| {
        let cq = net.far.device().create_cq(4).unwrap();
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().recv_cq(&cq));
        for round in 0..12 {
            (0..150 * round).for_each(|_| exchange(&mut a, &mut b));
            (0..4).for_each(|id| receive(&mut b, id, 8));
            (0..3).for_each(|_| drop(run(&mut a, Request::send(b"unread"))));
            cq.resize(4 + round % 3).unwrap();
            drop(done(&cq));
            move_to(&mut a, QpState::Reset);
            move_to(&mut b, QpState::Reset);
            a.connect(b.endpoint()).unwrap();
            b.connect(a.endpoint()).unwrap();
        }
        finds_nothing(net.near.device());
        finds_nothing(net.far.device());
    });
}

#[test]
fn different_mtus_are_an_error_though_a_short_message_passes() {
    each_chip(|net| {
        let small = ConnectOptions { mtu: Mtu::B1024, ..ConnectOptions::default() };
        let (mut a, mut b) = pair_with(net, small, ConnectOptions::default());
        exchange(&mut a, &mut b);
        let words = format!("MTU of 4096, and its peer, QP {}, of 1024", a.number());
        finds(net.far.device(), Error, Mistake::MtuMismatch, &words);
    });
}

#[test]
fn excess_max_rd_atomic_is_a_warning_until_the_requester_uses_it() {
    each_chip(|net| {
        let depth = |read_depth| ConnectOptions { read_depth, ..ConnectOptions::default() };
        let ((mut a, mut b), device) = (pair_with(net, depth(8), depth(2)), net.far.device());
        let source = net.far.region(8, Access::REMOTE_READ).unwrap();
        exchange(&mut a, &mut b);
        finds_nothing(device);
        let mut read = |count| {
            let mut chain = a.chain();
            for _ in 0..count {
                chain
                    .post_send(Request::read(net.near.buffer(8).unwrap(), source.remote()))
                    .unwrap();
            }
            drop(chain);
            (0..count).for_each(|_| drop(done(a.send_cq())));
        };
        read(2);
        finds(device, Warning, Mistake::ReadDepthMismatch, "a max_rd_atomic of 8");
        assert_eq!(device.findings().unwrap().len(), 1);
        read(3);
        finds(device, Error, Mistake::ReadDepthMismatch, "had 3 READs and atomics outstanding");
    });
}

#[test]
fn findings_of_one_kind_are_bounded() {
    each_chip(|net| {
        let small = ConnectOptions { mtu: Mtu::B1024, ..ConnectOptions::default() };
        for _ in 0..20 {
            let (mut a, mut b) = pair_with(net, small, ConnectOptions::default());
            exchange(&mut a, &mut b);
        }
        let findings = net.far.device().findings().unwrap();
        let counts: Vec<u64> = findings.iter().map(|finding| finding.count).collect();
        assert_eq!(counts, [1, 1, 1, 1, 1, 1, 1, 13]);
    });
}

#[test]
fn an_unchecked_device_finds_nothing() {
    let net = Net::two_devices(Profile::Thor, Profile::Thor);
    let small = ConnectOptions { mtu: Mtu::B1024, ..ConnectOptions::default() };
    let (mut a, mut b) = pair_with(&net, small, ConnectOptions::default());
    exchange(&mut a, &mut b);
    finds_nothing(net.far.device());
}
