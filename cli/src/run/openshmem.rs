//! Defaults that keep `shmem_fence` right in Open MPI's OpenSHMEM, on a device that is not mlx5.
//!
//! UCX's strong fence READs with an rkey that only its mlx5 code creates, so the READ is refused and
//! the QP's later puts are lost. Its weak fence lets a put overtake an atomic that goes as a message.
//! So OpenSHMEM is told to flush its endpoints at each fence, after which the weak one is enough.
//! Other users of UCX make no such flush, and keep their fence.

use std::ffi::OsString;

/// UCX reads a variable with this prefix only for the context that OpenSHMEM creates.
const FENCE_MODE: &str = "OSHMEM_UCX_FENCE_MODE";
const STRONG_SYNC: &str = "OMPI_MCA_spml_ucx_strong_sync";
const FLUSH: &str = "3";

/// The variables to set. None overrides a choice of the user's.
pub fn defaults() -> impl Iterator<Item = (&'static str, OsString)> {
    let is_unset = |name: &str| std::env::var_os(name).is_none();
    let flush = is_unset(STRONG_SYNC).then_some((STRONG_SYNC, FLUSH));
    let weak = [STRONG_SYNC, FENCE_MODE, "UCX_FENCE_MODE"].into_iter().all(is_unset);
    let all = flush.into_iter().chain(weak.then_some((FENCE_MODE, "weak")));
    all.map(|(name, value)| (name, value.into()))
}
