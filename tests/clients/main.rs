//! Other people's programs under `bnxt-re run`. Run these with `scripts/test-clients`.

#[allow(dead_code)]
mod harness;

mod conformance;
mod launcher;
mod pingpong;
mod sysfs;
mod ucx;
