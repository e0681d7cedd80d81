//! Opening, connecting and closing, over and over, in a process that runs no other test.

use crate::peer::Stage;
use crate::setting;
use crate::support::*;
use crate::usage::{Usage, files};
use bnxt_re::*;

/// Connects a new device to a lasting one, so that state leaked for each peer shows too.
fn cycle(lasting: &ProtectionDomain) {
    let pd = Device::open_on(lasting.device().fabric().unwrap()).unwrap().alloc_pd().unwrap();
    let (mut brief, mut other) = join(pd.qp(), lasting.qp());
    let regions = [lasting, &pd].map(|pd| Memory::Shared.region(pd, 8, Access::REMOTE));
    for (qp, region) in [&mut brief, &mut other].into_iter().zip(&regions) {
        qp.post_send(Request::write(b"cycle", region.remote())).unwrap();
        // The process may be paused, so this has no timeout. The test's own ends a hang.
        qp.send_cq().wait(std::time::Duration::MAX).unwrap().ok().unwrap();
    }
}

#[test]
fn cycles_of_open_connect_and_close_leave_nothing() {
    const BATCH: u64 = 250;
    let stage = Stage::with_peer(|line| {
        let closed = Usage::now();
        let lasting = crate::peer::open();
        let alone = Usage::now();
        while line.hear() {
            (0..BATCH).for_each(|_| cycle(&lasting));
            let now = alone.await_release();
            line.tell(([now.heap_bytes, now.resident_kib, now.mapped_kib], now.to_string()));
        }
        drop(lasting);
        closed.await_release();
    });
    let (files_before, mut peer) = (files(stage.pd.device().fabric().unwrap()), stage.start());
    let mut batch = || -> ([usize; 3], String) {
        peer.tell(true);
        peer.hear()
    };
    // Fixed-size tables fill up during the first batch.
    let (first, mut last) = (batch(), batch());
    let batches = setting("BNXT_RE_CYCLES", 1000).div_ceil(BATCH);
    (1..batches).for_each(|_| last = batch());
    println!("after {BATCH} cycles: {}\nafter {} more: {}", first.1, batches * BATCH, last.1);
    let [heap, resident, mapped] = [0, 1, 2].map(|at| last.0[at].saturating_sub(first.0[at]));
    assert!(heap < 4096, "the heap grew by {heap} bytes");
    // A sanitizer keeps what has been freed.
    let resident = if cfg!(sanitized) { 0 } else { resident };
    assert!(resident < 2048 && mapped < 2048, "{resident} KiB more resident, {mapped} mapped");
    peer.tell(false);
    peer.finish();
    assert_eq!(files(stage.pd.device().fabric().unwrap()), files_before);
}
