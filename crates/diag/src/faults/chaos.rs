//! Chaos: timing that is as awkward as the specification allows.
//!
//! Requests wait before their buffers are read, which also reorders QPs. Completions are delayed
//! and come in batches. A READ may see what later, unfenced requests have stored.

use bnxt_re_backend::Identity;
use std::collections::BTreeMap;
use std::time::Duration;

/// The first occasions are the most often awkward, so that short programs meet chaos and long ones
/// still finish.
const EARLY: u64 = 64;
const LONGEST_WAIT_MICROS: u64 = 400;

/// A random generator that only these values decide, with a NIC's rank and name.
pub fn seeded_rng(of: Identity, values: impl IntoIterator<Item = u64>) -> fastrand::Rng {
    let values = [of.rank.map_or(u64::MAX, u64::from), of.device.into()].into_iter().chain(values);
    let mix = |seed, value| fastrand::Rng::with_seed(seed ^ value).u64(..);
    fastrand::Rng::with_seed(values.fold(0, mix))
}

/// A series of decisions, which does not depend on the timing of any other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Series {
    /// The requests of the QP that the NIC created in this place.
    Requests(u64),
    /// An engine's completions.
    Completions(usize),
    /// The READs that an engine serves.
    Reads(usize),
}

#[derive(Default)]
pub struct Chaos {
    pub seed: Option<u64>,
    /// How many decisions each series has made.
    pub decisions: BTreeMap<Series, u64>,
}

impl Chaos {
    /// How long to delay the next thing in a series, if at all.
    pub fn delay(&mut self, of: Identity, series: Series) -> Option<Duration> {
        let (seed, count) = (self.seed?, self.decisions.entry(series).or_default());
        *count += 1;
        let (kind, nth) = match series {
            Series::Requests(nth) => (0, nth),
            Series::Completions(_) => (1, 0),
            Series::Reads(_) => (2, 0),
        };
        let mut rng = seeded_rng(of, [seed, kind, nth, *count]);
        let odds = if *count <= EARLY { 2 } else { 32 };
        (rng.u8(..odds) == 0).then(|| Duration::from_micros(rng.u64(20..=LONGEST_WAIT_MICROS)))
    }
}
