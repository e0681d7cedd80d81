//! The journal, as a Rust program reads it. C programs are in `tests/gallery`.

use crate::support::*;
use bnxt_re::{Access, QpState, QueuePair, Request, Status};

fn told(qp: &QueuePair) -> Vec<(String, u64)> {
    let explanations = qp.pd().device().explanations().unwrap();
    explanations.into_iter().map(|explanation| (explanation.sentence, explanation.count)).collect()
}

#[test]
fn a_failure_names_its_request_after_the_ring_has_wrapped() {
    each_profile(|net| {
        let (mut a, b) = join(net.near.qp().depth(4, 4), net.far.qp());
        let region = Memory::Ordinary.region(&net.far, 4096, Access::REMOTE_WRITE);
        for id in 0..101 {
            run(&mut a, Request::write(b"x", region.remote()).id(id));
        }
        assert_eq!((told(&a), told(&b)), (vec![], vec![]));
        fails(&mut a, Request::write(b"xy", region.remote().at(4095)), Status::RemoteAccess);
        let (start, key) = (region.remote().address, region.remote().key);
        let sentence = format!(
            "WRITE (wr_id 2989) on QP {} failed with REM_ACCESS_ERR: the 2-byte range at {:#x} \
             ends 1 byte past the 4096-byte region that process {} registered at {start:#x} \
             (rkey {key}), so QP {} refused it. Check the address and the length, or register more.",
            a.number(),
            start + 4095,
            std::process::id(),
            b.number()
        );
        assert_eq!(told(&a), [(sentence, 1)]);
    });
}

#[test]
fn a_large_flush_and_a_spin_each_take_one_entry() {
    each_profile(|net| {
        let (mut a, _b) = join(net.near.qp().depth(1, 4_000), net.far.qp());
        let accepted = (0..8_000).filter(|&id| a.post_recv(id, ()).is_ok()).count();
        assert_eq!(accepted, 4_000);
        move_to(&mut a, QpState::Error);
        (0..4_000).for_each(|id| _ = completes(a.recv_cq(), id, Status::Flushed));
        let [(full, refusals), (flush, flushes)] = told(&a).try_into().unwrap();
        says(full, format!("post_recv (wr_id 4000) on QP {} failed with ENOMEM", a.number()));
        says(flush, "WR_FLUSH_ERR, since the QP had stopped: the program moved it to the error");
        assert_eq!((refusals, flushes), (4_000, 4_000));
    });
}
