//! Runs the production code's races under loom. `scripts/loom` builds and runs this.
#![cfg(loom)]

mod biased_lock;
mod completions;
mod counter;
mod cq_device;
mod direct_mapping;
mod directory;
#[path = "../mock_device/mod.rs"]
mod mock_device;
mod need_wakeup;
mod shm_ring;
mod staging;

use bnxt_re_os::MODEL_HAS_HEAVY_FENCE;

/// Checks every interleaving that has up to `preemptions` preemptions.
fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        MODEL_HAS_HEAVY_FENCE.set(true);
        model();
    });
}
