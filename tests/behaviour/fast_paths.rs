//! Access checks on the fast paths. A QP's first request, and the first with each key, takes the
//! slow path, so these tests use the connection before they break a rule.

use crate::support::raw::{post, register};
use crate::support::requests::OneSided;
use crate::support::*;
use bnxt_re::*;

/// Uses a zeroed region by another right than `lacking`, until the next request takes a fast path.
fn warm(qp: &mut QueuePair, memory: Memory, at: RemoteAddress, lacking: Access) {
    let (before, mut word) = (counters(qp).direct, Some(room(qp, 8)));
    let allowed = if lacking == Access::REMOTE_READ { OneSided::Write } else { OneSided::Read };
    eventually("the way is open", || {
        word = run(qp, allowed.with(word.take().unwrap(), at)).into_buffer();
        memory == Memory::Ordinary || counters(qp).direct > before
    });
}

#[test]
fn the_region_and_the_qp_must_each_give_the_right() {
    each_layout(|net| {
        for (memory, (operation, right)) in
            Memory::ALL.into_iter().flat_map(|memory| OneSided::ALL.map(|it| (memory, it)))
        {
            let (all, rest) = (Access::REMOTE, Access::REMOTE - right);
            for (access, of_region, lacks) in [(rest, all, "flags lack"), (all, rest, "lacks")] {
                let (mut a, _b) = net.pair_with(ConnectOptions { access, ..Default::default() });
                let region = memory.region(&net.far, 8, of_region);
                warm(&mut a, memory, region.remote(), right);
                let request = operation.at(&net.near, region.remote());
                says(fails(&mut a, request, Status::RemoteAccess), format!("{lacks} {right}"));
                assert_eq!(region.to_vec(), [0; 8]);
            }
        }
    });
}

#[test]
fn a_receive_needs_local_write() {
    each_layout(|net| {
        let (mut bytes, (mut a, mut b)) = ([1; 8], net.pair());
        let own = register(&net.far, &mut bytes, Access::empty());
        exchange(&mut a, &mut b);
        receive(&mut a, 0, 8);
        post(&mut b, Request::send(&[own.sge(0, 8)][..]));
        [a.recv_cq(), b.send_cq()].map(done);
        #[allow(unsafe_code)]
        // SAFETY: no reference covers the bytes until `own` is dropped.
        unsafe { b.post_recv_raw(1, &[own.sge(0, 8)]) }.unwrap();
        says(fails(&mut a, Request::send(b"x"), Status::RemoteOperation), "lacks LOCAL_WRITE");
        drop(own);
        assert_eq!(bytes, [1; 8]);
    });
}

#[test]
fn what_is_fetched_directly_needs_local_write() {
    each_layout(|net| {
        let (mut bytes, region) = ([1; 8], net.far.shared_region(8, Access::REMOTE).unwrap());
        let own = register(&net.near, &mut bytes, Access::empty());
        let (into, at) = (&[own.sge(0, 8)][..], region.remote());
        for request in [Request::read(into, at), Request::fetch_add(into, at, 0)] {
            let (mut a, _b) = net.pair();
            go_direct(&mut a, at);
            post(&mut a, request);
            let completion = completes(a.send_cq(), 0, Status::LocalProtection);
            says(completion.error().unwrap(), "lacks LOCAL_WRITE");
        }
        drop(own);
        assert_eq!(bytes, [1; 8]);
    });
}

#[test]
fn an_srqs_receives_use_the_keys_of_its_own_domain() {
    each_layout(|net| {
        let other = net.far.device().alloc_pd().unwrap();
        let srq = other.srq(1, 1).unwrap();
        let (mut a, mut b) = join(net.near.qp(), net.far.qp().srq(&srq));
        let mut theirs = other.buffer(8).unwrap();
        for _ in 0..3 {
            srq.post_recv(0, theirs).unwrap();
            run(&mut a, Request::send(b"its own!"));
            theirs = done(b.recv_cq()).into_buffer().unwrap();
        }
        receive(&mut a, 0, 8);
        let request = Request::send(room(&b, 8));
        srq.post_recv(0, run(&mut b, request).into_buffers()).unwrap();
        done(a.recv_cq());
        says(fails(&mut a, Request::send(b"x"), Status::RemoteOperation), "domain");
    });
}
