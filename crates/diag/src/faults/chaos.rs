//! Chaos mode: the most adverse timing that the specification allows.
//!
//! Requests wait before their buffers are read, which also reorders QPs. Completions are delayed
//! and come in batches. A READ may see what later, unfenced requests have stored.

use bnxt_re_backend::{Identity, QpNum};
use std::collections::BTreeMap;
use std::time::Duration;

/// A stream's first decisions delay more often, so that short programs are affected and long
/// programs still finish.
const EARLY_DECISIONS: u64 = 64;
const MAX_DELAY_MICROS: u64 = 400;

/// A generator seeded only by `values` and the NIC's rank and device number, so that runs repeat.
pub fn seeded_rng(nic: Identity, values: impl IntoIterator<Item = u64>) -> fastrand::Rng {
    let values =
        [nic.rank.map_or(u64::MAX, u64::from), nic.device.into()].into_iter().chain(values);
    let mix = |seed, value| fastrand::Rng::with_seed(seed ^ value).u64(..);
    fastrand::Rng::with_seed(values.fold(0, mix))
}

/// A sequence of random decisions that is independent of the timing of other streams.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    /// A QP's requests.
    Requests(QpNum),
    /// An engine's completions.
    Completions(usize),
    /// The READs that an engine serves.
    Reads(usize),
}

#[derive(Default)]
pub struct Chaos {
    pub seed: Option<u64>,
    /// The number of decisions made in each stream.
    pub decisions: BTreeMap<Stream, u64>,
}

impl Chaos {
    /// The delay, if any, for the next item of a stream. `nth_qp` is the QP's creation order, which
    /// unlike its number is the same on every run, or 0 for an engine's stream.
    pub fn delay(&mut self, nic: Identity, stream: Stream, nth_qp: u64) -> Option<Duration> {
        let (seed, count) = (self.seed?, self.decisions.entry(stream).or_default());
        *count += 1;
        let kind = match stream {
            Stream::Requests(_) => 0,
            Stream::Completions(_) => 1,
            Stream::Reads(_) => 2,
        };
        let mut rng = seeded_rng(nic, [seed, kind, nth_qp, *count]);
        let odds = if *count <= EARLY_DECISIONS { 2 } else { 32 };
        (rng.u8(..odds) == 0).then(|| Duration::from_micros(rng.u64(20..=MAX_DELAY_MICROS)))
    }
}
