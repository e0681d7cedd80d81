//! The receives that are outstanding, and their memory.

use super::findings::{Findings, Mistake, Severity};
use super::regions::{Buffer, Regions};
use super::sends::Inspector;
use super::stack::Stack;
use crate::control::Key;
use crate::device::aids::observer::Object;
use bnxt_re_hw::Sge;
use std::collections::{BTreeMap, VecDeque};

/// The memory that all of a NIC's receives have claimed, by its real address. No two overlap.
#[derive(Default)]
pub struct Claims(BTreeMap<usize, (Object, Sge)>);

impl Claims {
    /// Claims an entry's memory, or gives the claim that is in the way.
    fn claim(&mut self, start: usize, owner: Object, sge: Sge) -> Result<(), (Object, Sge)> {
        let end = |start: usize, sge: Sge| start + sge.length.get() as usize;
        match self.0.range(..end(start, sge)).next_back() {
            Some((&before, &other)) if end(before, other.1) > start => Err(other),
            _ => {
                self.0.insert(start, (owner, sge));
                Ok(())
            }
        }
    }
}

/// A scatter entry of a receive. A receive with none has an empty one.
struct Piece {
    tag: u32,
    is_first: bool,
    sge: Sge,
    claim: Option<usize>,
}

/// What one RQ or SRQ holds.
pub struct Receives {
    owner: Object,
    pieces: VecDeque<Piece>,
    outstanding: u32,
}

impl Receives {
    pub fn new(owner: Object) -> Self {
        Self { owner, pieces: VecDeque::new(), outstanding: 0 }
    }

    pub fn outstanding(&self) -> u32 {
        self.outstanding
    }

    pub fn post(
        &mut self,
        tag: u32,
        entries: &[Sge],
        claims: &mut Claims,
        regions: &Regions,
        findings: &mut Findings,
    ) {
        let (owner, empty) = (self.owner, [Sge::default()]);
        self.outstanding += 1;
        for (place, &sge) in if entries.is_empty() { &empty } else { entries }.iter().enumerate() {
            let memory = regions.find(sge).filter(|memory| !memory.is_empty());
            let mut claim = memory.map(|memory| memory.address());
            if let Some(Err((rival, other))) = claim.map(|start| claims.claim(start, owner, sge)) {
                claim = None;
                findings.warning(Mistake::OverlappingReceives, owner, || {
                    format!(
                        "the {} of a receive on {owner} overlaps the {} of one that is \
                         outstanding on {rival}, so one message can overwrite another",
                        Buffer(sge),
                        Buffer(other)
                    )
                });
            }
            self.pieces.push_back(Piece { tag, is_first: place == 0, sge, claim });
        }
    }

    /// Forgets a receive, and says whether there was one. An SRQ's may complete out of order.
    pub fn complete(&mut self, tag: u32, claims: &mut Claims) -> bool {
        let Some(at) = self.pieces.iter().position(|piece| piece.tag == tag) else { return false };
        while let Some(piece) = self.pieces.remove(at) {
            piece.claim.and_then(|start| claims.0.remove(&start));
            if self.pieces.get(at).is_none_or(|next| next.is_first) {
                break;
            }
        }
        self.outstanding -= 1;
        true
    }

    /// Forgets them all, and says how many there were.
    pub fn end(&mut self, claims: &mut Claims) -> u32 {
        for start in self.pieces.drain(..).filter_map(|piece| piece.claim) {
            claims.0.remove(&start);
        }
        std::mem::take(&mut self.outstanding)
    }

    /// A receive has failed for its memory. Says so if that is because the memory has gone.
    pub fn blame(&self, tag: u32, Inspector { regions, ledger, findings }: &mut Inspector<'_>) {
        let mut pieces = self.pieces.iter().filter(|piece| piece.tag == tag);
        if let Some(&Piece { sge, .. }) = pieces.find(|piece| regions.is_unmapped(piece.sge)) {
            findings.add(Severity::Error, Mistake::Unmapped, self.owner, || {
                let message = format!(
                    "the {} of a receive on {} was unmapped before its completion; a card would \
                     have put the message in the old pages",
                    Buffer(sge),
                    self.owner
                );
                ledger.with_origin(message, Object::Region(Key(sge.lkey.get())))
            });
        }
    }

    pub fn deregister(&mut self, key: Key, claims: &mut Claims, findings: &mut Findings) {
        let mut first = None;
        for piece in &mut self.pieces {
            if piece.sge.lkey == key.0 && piece.sge.length != 0 {
                first = first.or(Some(piece.sge));
                piece.claim.take().and_then(|start| claims.0.remove(&start));
            }
        }
        let Some(sge) = first else { return };
        findings.add(Severity::Warning, Mistake::Deregistered, self.owner, || {
            let message = format!(
                "region {key} was deregistered while it held the {} of a receive on {}, which \
                 fails if a message comes; destroy the queue first",
                Buffer(sge),
                self.owner
            );
            (message, Stack::capture().frames())
        });
    }
}
