//! The receives that are outstanding, and their memory.

use crate::check::findings::{Mistake, Severity};
use crate::check::regions::Buffer;
use crate::check::sends::Inspector;
use crate::check::stack::Stack;
use bnxt_re_backend::Key;
use bnxt_re_emulator::hooks::Object;
use bnxt_re_hw::Sge;
use bnxt_re_os::pinning::FreeWatch;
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
    /// None if it has no memory, if that has been reported, or if nothing hooks `free`.
    watch: Option<FreeWatch>,
}

impl Piece {
    /// The device has done with the memory. Reports it if the program gave it up first.
    fn release(
        &mut self,
        owner: Object,
        is_filled: bool,
        claims: &mut Claims,
        inspector: &mut Inspector<'_>,
    ) {
        self.claim.take().and_then(|start| claims.0.remove(&start));
        let (Some(watch), sge) = (self.watch.take(), self.sge) else { return };
        let unmapped = inspector.regions.find(sge).and_then(|bytes| bytes.departure());
        let (mistake, departure) = match (&watch.departure(), &unmapped) {
            // No message was lost, and none could have reached memory that the program still has.
            (_, Some(_)) if !is_filled => return,
            (Some(freed), _) => (Mistake::Freed, *freed),
            (None, Some(unmapped)) => (Mistake::Unmapped, *unmapped),
            (None, None) => return,
        };
        let (severity, outcome) = match is_filled {
            true => (Severity::Error, "and then a message came"),
            false => (Severity::Warning, "which is safe only if no message can come"),
        };
        let (kind, region) = ((severity, mistake, owner), Key(sge.lkey.get()));
        inspector.report_departure(kind, region, Some(&departure), || {
            format!(
                "the {} of a receive on {owner} was {} before its completion, {outcome}; destroy \
                 the queue first",
                Buffer(sge),
                departure.release
            )
        });
    }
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
        inspector: &mut Inspector<'_>,
    ) {
        let (owner, empty) = (self.owner, [Sge::default()]);
        self.outstanding += 1;
        for (place, &sge) in if entries.is_empty() { &empty } else { entries }.iter().enumerate() {
            let mut bytes = inspector.regions.find(sge).filter(|_| sge.length != 0);
            if let Some(departure) = &bytes.and_then(|bytes| bytes.departure()) {
                let what = format_args!("the {} of a receive on {owner}", Buffer(sge));
                inspector.report_stale(Key(sge.lkey.get()), departure, what);
                bytes = None;
            }
            let mut claim = bytes.map(|bytes| bytes.address());
            let watch = claim.and_then(|at| FreeWatch::new(at..at + sge.length.get() as usize));
            if let Some(Err((rival, other))) = claim.map(|start| claims.claim(start, owner, sge)) {
                claim = None;
                inspector.findings.warning(Mistake::OverlappingReceives, owner, || {
                    format!(
                        "the {} of a receive on {owner} overlaps the {} of one that is \
                         outstanding on {rival}, so one message can overwrite another",
                        Buffer(sge),
                        Buffer(other)
                    )
                });
            }
            self.pieces.push_back(Piece { tag, is_first: place == 0, sge, claim, watch });
        }
    }

    /// Forgets a receive, and says whether there was one. An SRQ's may complete out of order.
    pub fn complete(
        &mut self,
        tag: u32,
        is_filled: bool,
        claims: &mut Claims,
        inspector: &mut Inspector<'_>,
    ) -> bool {
        let Some(at) = self.pieces.iter().position(|piece| piece.tag == tag) else { return false };
        while let Some(mut piece) = self.pieces.remove(at) {
            piece.release(self.owner, is_filled, claims, inspector);
            if self.pieces.get(at).is_none_or(|next| next.is_first) {
                break;
            }
        }
        self.outstanding -= 1;
        true
    }

    /// Forgets them all, and says how many there were.
    pub fn end(&mut self, claims: &mut Claims, inspector: &mut Inspector<'_>) -> u32 {
        for mut piece in self.pieces.drain(..) {
            piece.release(self.owner, false, claims, inspector);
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

    pub fn deregister(&mut self, key: Key, claims: &mut Claims, inspector: &mut Inspector<'_>) {
        let mut first = None;
        for piece in &mut self.pieces {
            if piece.sge.lkey == key.0 && piece.sge.length != 0 {
                first = first.or(Some(piece.sge));
                piece.release(self.owner, false, claims, inspector);
            }
        }
        let Some(sge) = first else { return };
        inspector.findings.add(Severity::Warning, Mistake::Deregistered, self.owner, || {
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
