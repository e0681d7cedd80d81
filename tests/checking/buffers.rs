//! Buffers that are changed or deregistered while a request uses them.
#![allow(unsafe_code)]

use crate::support::*;
use crate::{each_chip, finds, finds_nothing};
use bnxt_re::Severity::{Error, Warning};
use bnxt_re::*;

/// A region that a test can modify while its own requests are outstanding.
struct RawMemory(Region);

impl RawMemory {
    fn new(pd: &ProtectionDomain, len: usize) -> Self {
        Self(pd.region(len, Access::LOCAL_WRITE).unwrap())
    }

    fn sge(&self, offset: usize, length: usize) -> [Sge; 1] {
        let RemoteAddress { address, key } = self.0.remote().at(offset);
        [Sge::new(address, key.0, length as u32)]
    }
}

fn post(qp: &mut QueuePair, request: Request<&[Sge]>) {
    // SAFETY: the SGEs point into a region, which no reference covers.
    unsafe { qp.post_send_raw(request) }.unwrap();
}

fn post_receive(qp: &mut QueuePair, into: &[Sge]) {
    // SAFETY: as above.
    unsafe { qp.post_recv_raw(0, into) }.unwrap();
}

#[test]
fn changing_any_byte_before_the_poll_is_an_error() {
    for (len, at) in [(1, 0), (8, 7), (9, 8), (300, 150), (1 << 20, 777_777)] {
        each_chip(|net| {
            let ((mut a, mut b), memory) = (net.pair(), RawMemory::new(&net.near, len));
            receive(&mut b, 0, len);
            post(&mut a, Request::send(&memory.sge(0, len)));
            drop(done(b.recv_cq()));
            memory.0.write(at, b"x");
            drop(done(a.send_cq()));
            let address = memory.0.remote().address;
            let words = format!("the {len}-byte buffer at {address:#x}");
            let finding = finds(net.near.device(), Error, Mistake::BufferChanged, &words);
            assert!(finding.message.contains(&format!("request 1 of QP {}", a.number())));
            assert!(finding.stack[0].contains("checking/buffers.rs"), "{finding}");
        });
    }
}

#[test]
fn an_unsignalled_buffer_is_in_use_until_a_later_completion_and_repeats_are_merged() {
    each_chip(|net| {
        let ((mut a, _b), memory) = (net.pair(), RawMemory::new(&net.near, 8));
        let target = net.far.region(8, Access::LOCAL_WRITE | Access::REMOTE).unwrap();
        // Enough requests to wrap the ring.
        for round in 1..=2000_u64 {
            post(&mut a, Request::write(&memory.sge(0, 8)[..], target.remote()).unsignalled());
            memory.0.write(0, &round.to_ne_bytes());
            drop(run(&mut a, Request::write((), target.remote())));
        }
        let finding = finds(net.near.device(), Error, Mistake::BufferChanged, "RDMA_WRITE");
        assert_eq!(finding.count, 2000);
    });
}

#[test]
fn a_datagrams_buffer_is_in_use_until_its_cqe_is_polled() {
    each_chip(|net| {
        let (mut qp, memory) = (net.near.qp().ud(7).unwrap(), RawMemory::new(&net.near, 64));
        let ah = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
        let peer = net.far.qp().ud(7).unwrap();
        post(&mut qp, Request::send(&memory.sge(0, 64)[..]).to(&ah, peer.number(), 7));
        memory.0.write(0, b"x");
        drop(done(qp.send_cq()));
        finds(net.near.device(), Error, Mistake::BufferChanged, "64-byte buffer");
    });
}

#[test]
fn a_change_after_a_reply_is_a_warning() {
    each_chip(|net| {
        let ((mut a, mut b), memory) = (net.pair(), RawMemory::new(&net.near, 8));
        receive(&mut b, 0, 8);
        post(&mut a, Request::send(&memory.sge(0, 8)[..]).unsignalled());
        drop(done(b.recv_cq()));
        exchange(&mut b, &mut a);
        memory.0.write(0, b"x");
        exchange(&mut a, &mut b);
        finds(net.near.device(), Warning, Mistake::BufferChanged, "only if a reply");
        assert_eq!(net.near.device().findings().unwrap().len(), 1);
    });
}

#[test]
fn reuse_after_the_poll_and_a_fenced_write_of_read_data_are_correct() {
    each_chip(|net| {
        let ((mut a, _b), memory) = (net.pair(), RawMemory::new(&net.near, 8));
        let target = net.far.region(16, Access::LOCAL_WRITE | Access::REMOTE).unwrap();
        let sge = &memory.sge(0, 8)[..];
        for round in 0..1000_u64 {
            target.write(0, &round.to_ne_bytes());
            post(&mut a, Request::read(sge, target.remote()).unsignalled());
            post(&mut a, Request::write(sge, target.remote().at(8)).fenced());
            post(&mut a, Request::write(sge, target.remote().at(8)));
            drop(done(a.send_cq()));
            drop(done(a.send_cq()));
            memory.0.write(0, b"changed!");
        }
        drop(memory);
        finds_nothing(net.near.device());
        finds_nothing(net.far.device());
    });
}

#[test]
fn deregistering_during_a_send_is_an_error_with_the_callers_backtrace() {
    each_chip(|net| {
        let ((mut a, mut b), memory) = (net.pair(), RawMemory::new(&net.near, 8));
        receive(&mut b, 0, 8);
        post(&mut a, Request::send(&memory.sge(0, 8)));
        drop(done(b.recv_cq()));
        let key = memory.0.remote().key;
        memory.0.revoke();
        drop(done(a.send_cq()));
        let words = format!("region {key} was deregistered while it held the 8-byte buffer");
        let finding = finds(net.near.device(), Error, Mistake::Deregistered, &words);
        assert!(finding.stack[0].contains("checking/buffers.rs"), "{finding}");
    });
}

#[test]
fn deregistering_a_posted_receive_is_a_warning_until_its_qp_is_in_error() {
    each_chip(|net| {
        let (mut a, _b) = net.pair();
        let (early, late) = (RawMemory::new(&net.near, 8), RawMemory::new(&net.near, 16));
        post_receive(&mut a, &early.sge(0, 8));
        post_receive(&mut a, &late.sge(0, 16));
        drop(early);
        move_to(&mut a, QpState::Error);
        drop(late);
        let finding = finds(net.near.device(), Warning, Mistake::Deregistered, "8-byte buffer");
        assert_eq!(finding.count, 1);
    });
}

#[test]
fn receives_overlap_by_one_byte_but_not_once_the_first_is_done() {
    each_chip(|net| {
        let ((mut a, mut b), memory) = (net.pair(), RawMemory::new(&net.far, 300));
        post_receive(&mut b, &memory.sge(0, 100));
        post_receive(&mut b, &memory.sge(100, 100));
        drop(run(&mut a, Request::send(b"first")));
        drop(done(b.recv_cq()));
        post_receive(&mut b, &memory.sge(0, 100));
        finds_nothing(net.far.device());
        post_receive(&mut b, &memory.sge(199, 50));
        let words =
            format!("overlaps the 100-byte buffer at {:#x}", memory.0.remote().at(100).address);
        finds(net.far.device(), Warning, Mistake::OverlappingReceives, &words);
    });
}
