//! What a case consists of, and how one is drawn.

use crate::support::{FRAGMENT, Memory};
use bnxt_re::{Mtu, Profile};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

pub const REGION_BYTES: usize = 5 * FRAGMENT;
/// The most requests in a round.
pub const MOST_OPERATIONS: usize = 24;

/// Two connected QPs, each with a region of either kind, and what they do.
#[derive(Clone, Debug)]
pub struct Script {
    pub profile: Profile,
    /// The chip at the other end, if that is on another device.
    pub peer: Option<Profile>,
    pub mtu: Mtu,
    pub depth: u32,
    pub read_depth: u8,
    pub rounds: Vec<Round>,
}

/// Requests from one end, all of which finish before the next round.
#[derive(Clone, Debug)]
pub struct Round {
    pub from_far_end: bool,
    pub chained: bool,
    /// Whether each receive is posted only after the sender has had an RNR NAK.
    pub late_receives: bool,
    pub operations: Vec<Operation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send { immediate: bool },
    Write { immediate: bool },
    Read,
    CompareSwap { matches: bool },
    FetchAdd,
}

impl Kind {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap { .. } | Self::FetchAdd)
    }

    pub fn takes_receive(self) -> bool {
        matches!(self, Self::Send { .. } | Self::Write { immediate: true })
    }

    fn fetches(self) -> bool {
        self.is_atomic() || self == Self::Read
    }
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub kind: Kind,
    /// The source of its bytes, its immediate and its operand.
    pub seed: u64,
    pub len: usize,
    /// The lengths of its buffers. With none, it is inline.
    pub pieces: Vec<usize>,
    /// The lengths of its receive's buffers.
    pub receive_pieces: Vec<usize>,
    pub memory: Memory,
    pub offset: usize,
    pub signalled: bool,
    pub fenced: bool,
    pub bad_key: bool,
}

fn kinds() -> impl Strategy<Value = Kind> {
    prop_oneof![
        2 => any::<bool>().prop_map(|immediate| Kind::Send { immediate }),
        3 => prop::bool::weighted(0.3).prop_map(|immediate| Kind::Write { immediate }),
        2 => Just(Kind::Read),
        1 => any::<bool>().prop_map(|matches| Kind::CompareSwap { matches }),
        1 => Just(Kind::FetchAdd),
    ]
}

fn lengths() -> impl Strategy<Value = usize> {
    let edges = vec![256, 512, 1024, 2048, 4096, 8192, FRAGMENT, 2 * FRAGMENT, 4 * FRAGMENT];
    prop_oneof![
        4 => 0..=210_usize,
        3 => (select(edges), 0..=18_usize).prop_map(|(edge, by)| edge + by - 9),
        1 => 0..=REGION_BYTES,
    ]
}

fn cut(len: usize, places: &[Index]) -> Vec<usize> {
    let mut ends: Vec<usize> = places.iter().map(|at| at.index(len + 1)).chain([0, len]).collect();
    ends.sort_unstable();
    ends.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

/// Half are left in one piece, as the device's fast paths require.
fn cuts(chip: Profile) -> impl Strategy<Value = Vec<Index>> {
    prop_oneof![Just(Vec::new()), vec(any::<Index>(), 1..chip.max_sge() as usize)]
}

prop_compose! {
    fn operations(narrowest: Profile)(
        (kind, seed, len) in (kinds(), any::<u64>(), lengths()),
        cuts in cuts(narrowest),
        receive_cuts in cuts(narrowest),
        spare in 0..3_usize,
        memory in select(&Memory::ALL[..]),
        // Most go near the start, so that they overlap.
        offset in prop_oneof![0..64_usize, 0..64_usize, 0..=REGION_BYTES],
        (inline, signalled) in any::<(bool, bool)>(),
        fenced in prop::bool::weighted(0.1),
        bad_key in prop::bool::weighted(0.02),
    ) -> Operation {
        let len = if kind.is_atomic() { 8 } else { len };
        let offset = offset.min(REGION_BYTES - len) & if kind.is_atomic() { !7 } else { !0 };
        let inline = inline && !kind.fetches() && len <= narrowest.max_inline() as usize;
        let pieces = match (inline, kind.is_atomic()) {
            (true, _) => Vec::new(),
            (_, true) => vec![8],
            _ => cut(len, &cuts),
        };
        let receive_pieces = cut(len + spare, &receive_cuts);
        let bad_key = bad_key && len != 0 && !kind.takes_receive();
        Operation { kind, seed, len, pieces, receive_pieces, memory, offset, signalled, fenced, bad_key }
    }
}

prop_compose! {
    fn rounds(narrowest: Profile, depth: u32)(
        (from_far_end, chained) in any::<(bool, bool)>(),
        late_receives in prop::bool::weighted(0.25),
        mut operations in vec(operations(narrowest), 1..=MOST_OPERATIONS),
    ) -> Round {
        // Only a signalled request frees the queue, and ends the round.
        for run in operations.chunks_mut(depth as usize) {
            run.last_mut().expect("a chunk is not empty").signalled = true;
        }
        Round { from_far_end, chained, late_receives, operations }
    }
}

pub fn scripts(profile: Profile) -> impl Strategy<Value = Script> {
    let ends = (prop::option::of(select(&Profile::ALL[..])), select(vec![1, 2, 3, 5, 8, 32]));
    ends.prop_flat_map(move |(peer, depth)| {
        let narrowest = peer.filter(|peer| peer.max_sge() < profile.max_sge()).unwrap_or(profile);
        (select(&Mtu::ALL[..]), 1..5_u8, vec(rounds(narrowest, depth), 1..8)).prop_map(
            move |(mtu, read_depth, rounds)| Script {
                profile,
                peer,
                mtu,
                depth,
                read_depth,
                rounds,
            },
        )
    })
}
