//! Collective calls, built on Bruck's all-gather.
//!
//! In round `k`, a rank sends all that it has gathered to the rank `2^k` below it, so each connects
//! to a logarithmic number of others. A usage error travels the same way, so every rank refuses the
//! call and they stay in step.
//!
//! The loss of a rank or of a connection may fail a call on some ranks while it succeeds on others.
//! So a rank that sees such a loss joins no further call, and sends an abort to the destination of
//! each of its rounds. The abort follows its earlier messages, and fails the next call that needs a
//! message from this rank.

use super::send::Envelope;
use crate::comm::transport::{Context, Network};
use crate::comm::{Error, Job, Result, WindowFault};
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// A round that is waiting checks the other rounds' senders once in this many polls.
const TRIES_PER_CHECK: u32 = 64;

/// This rank's contribution: bytes, nothing, or an error for every rank to report.
type Contribution<'a> = Result<Option<&'a [u8]>>;

/// The ranks' contributions, or why they all refuse the call.
type Outcome = Result<Vec<Vec<u8>>>;

/// Which call a rank is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CollectiveKind {
    Barrier,
    AllGather,
    OpenWindow,
    Fence,
    FreeWindow,
}

/// Identifies one call. It is the same on every rank.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallId {
    context: Context,
    number: u32,
}

/// Counts the calls on a job or on a window, which one thread at a time makes.
#[derive(Default)]
pub struct CallCount(AtomicU32);

impl CallCount {
    pub fn next(&self, context: Context) -> CallId {
        CallId { context, number: self.0.fetch_add(1, Relaxed) }
    }
}

/// The state that all of a rank's collective calls share.
#[derive(Default)]
pub struct Collectives {
    on_job: CallCount,
    failure: OnceLock<Error>,
}

#[derive(Serialize, Deserialize)]
enum Round<'a> {
    /// The contributions of the sender and of the ranks that follow it.
    Data(CollectiveKind, #[serde(borrow)] Vec<Bytes<'a>>),
    /// This call fails on every rank.
    Refused { rank: usize, reason: &'a str },
    /// This call has failed at the sender, which takes part in no more.
    Aborted { rank: usize, reason: &'a str },
}

impl<'a> Round<'a> {
    fn encode(&self, id: CallId) -> Vec<u8> {
        postcard::to_extend(&(id, self), Vec::new()).expect("a vector has room")
    }

    fn decode(bytes: &'a [u8]) -> postcard::Result<(CallId, Self)> {
        postcard::from_bytes(bytes)
    }
}

#[derive(Deserialize)]
struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// How far apart a round's sender and receiver are, for each round.
fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..).map(|round| 1 << round).take_while(move |&distance| distance < size)
}

fn failed_at(rank: usize, reason: impl Into<String>) -> Error {
    Error::Collective { rank, reason: reason.into() }
}

/// Separates a fatal error from a result that all ranks can agree on: a success, a window that
/// could not be made, or a dropped window.
fn unless_fatal<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Ok(_)
        | Err(Error::Invalid(_) | Error::Device(_))
        | Err(Error::Window { fault: WindowFault::Dropped, .. }) => Ok(result),
        Err(fatal) => Err(fatal),
    }
}

impl Job {
    /// Waits until every rank has called it.
    ///
    /// Every rank must make the job's collective calls in the same order, from one thread at a
    /// time. Once one has failed on any rank because a rank or a connection was lost, every later
    /// one fails on every rank, those of windows too.
    pub fn barrier(&self) -> Result<()> {
        self.gather(CollectiveKind::Barrier, Ok(None)).map(drop)
    }

    /// Gives every rank each one's `bytes`, in the order of ranks. It is collective, as
    /// [`Self::barrier`] is.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather(CollectiveKind::AllGather, Ok(Some(bytes)))
    }

    /// Fails if a failure has aborted all collective calls.
    pub(crate) fn check_collectives(&self) -> Result<()> {
        self.0.collectives.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Runs a collective call on the job.
    pub(crate) fn gather(&self, call: CollectiveKind, own: Contribution) -> Outcome {
        self.gather_as(self.0.collectives.on_job.next(Context::JOB), call, own)
    }

    /// As [`Self::gather`], for a call on the job or on a window.
    pub(crate) fn gather_as(&self, id: CallId, call: CollectiveKind, own: Contribution) -> Outcome {
        self.run_rounds(id, call, own).unwrap_or_else(|failure| Err(self.abort(id, failure)))
    }

    fn above(&self, distance: usize) -> usize {
        (self.rank() + distance) % self.size()
    }

    fn below(&self, distance: usize) -> usize {
        self.above(self.size() - distance)
    }

    /// Returns the outcome that all ranks share, or fails if this rank cannot stay in step.
    fn run_rounds(&self, id: CallId, call: CollectiveKind, own: Contribution) -> Result<Outcome> {
        let (rank, size) = (self.rank(), self.size());
        self.check_collectives()?;
        let mut gathered = unless_fatal(own)?.map(|own| Vec::from_iter(own.map(<[u8]>::to_vec)));
        for distance in distances(size) {
            let origin;
            let round = match &gathered {
                Ok(gathered) => {
                    let needed = gathered.iter().take(size - distance);
                    Round::Data(call, needed.map(|bytes| Bytes(bytes)).collect())
                }
                Err(error) => {
                    origin = self.origin_of(error);
                    Round::Refused { rank: origin.0, reason: &origin.1 }
                }
            };
            let to = Envelope { context: id.context, rank: self.below(distance), timeout: None };
            self.send_to(to, &round.encode(id))?;
            let theirs = self.receive_round(id, call, distance)?;
            gathered = gathered.and_then(|mut gathered| {
                gathered.extend(theirs?);
                Ok(gathered)
            });
        }
        // The last round's message may still be in the open fragment.
        self.progress();
        let Ok(mut gathered) = gathered else { return Ok(gathered) };
        if !gathered.is_empty() && gathered.len() != size {
            return Err(failed_at(rank, "some ranks were not heard"));
        }
        let shift = if gathered.is_empty() { 0 } else { rank };
        gathered.rotate_right(shift);
        Ok(Ok(gathered))
    }

    fn receive_round(&self, id: CallId, call: CollectiveKind, distance: usize) -> Result<Outcome> {
        let (from, mut tries) = (self.above(distance), 0_u32);
        let message = self.shared().wait(|engine| {
            let received = engine.network.receive(from, id.context);
            received.or_else(|| engine.windows.fault(id.context, from).map(Err)).or_else(|| {
                tries = tries.wrapping_add(1);
                let is_due = tries.is_multiple_of(TRIES_PER_CHECK);
                is_due.then(|| self.why_call_must_fail(id, distance, &mut engine.network))?.map(Err)
            })
        });
        let message = match unless_fatal(message)? {
            Ok(message) => message,
            Err(dropped) => return Ok(Err(dropped)),
        };
        match Round::decode(&message) {
            Ok((_, Round::Aborted { rank, reason })) => Err(failed_at(rank, reason)),
            // A release can clear the failure that lost the expected message.
            Ok((theirs, _)) if theirs != id => Err(failed_at(from, "a message of its was lost")),
            Ok((_, Round::Data(theirs, gathered))) if theirs == call => {
                Ok(Ok(gathered.into_iter().map(|bytes| bytes.0.to_vec()).collect()))
            }
            Ok((_, Round::Data(theirs, _))) => {
                let reason = format!("it is in {theirs:?}, and rank {} in {call:?}", self.rank());
                Ok(Err(failed_at(from, reason)))
            }
            Ok((_, Round::Refused { rank, reason })) => Ok(Err(failed_at(rank, reason))),
            Err(error) => Err(failed_at(from, format!("its message is malformed: {error}"))),
        }
    }

    /// Why a call must fail, whatever the round at distance `current` receives. That round's sender
    /// may never make the call, if it is itself waiting for a rank that was lost.
    #[cold]
    fn why_call_must_fail(
        &self,
        id: CallId,
        current: usize,
        network: &mut Network,
    ) -> Option<Error> {
        let of_round = |distance| {
            let from = self.above(distance);
            let inbox = network.existing(from).map(|channel| &channel.inbox);
            let is_needed =
                distance > current && !inbox.is_some_and(|inbox| inbox.has_collective(id.context));
            match inbox.and_then(|inbox| inbox.abort()).map(Round::decode) {
                Some(Ok((of, Round::Aborted { rank, reason }))) if is_needed || of == id => {
                    Some(failed_at(rank, reason))
                }
                _ => is_needed.then(|| network.why_none_from(from))?,
            }
        };
        self.check_collectives().err().or_else(|| distances(self.size()).find_map(of_round))
    }

    /// The rank at which an error arose, and what it was.
    fn origin_of(&self, error: &Error) -> (usize, String) {
        match error {
            Error::Collective { rank, reason } => (*rank, reason.clone()),
            _ => (self.rank(), error.to_string()),
        }
    }

    /// Aborts all collective calls, and tells the ranks that could wait for this one. Returns the
    /// first failure.
    #[cold]
    fn abort(&self, id: CallId, failure: Error) -> Error {
        let (shared, failure) = (self.shared(), self.0.collectives.failure.get_or_init(|| failure));
        shared.waiters.fence_and_notify();
        let (rank, reason) = self.origin_of(failure);
        // Keep it below the rendezvous threshold, or it would wait for its receiver.
        let room = self.limits().rendezvous_threshold() / 2;
        let reason = &reason[..reason.floor_char_boundary(room)];
        let abort = Round::Aborted { rank, reason }.encode(id);
        for to in distances(self.size()).map(|distance| self.below(distance)) {
            // A rank that cannot be told sees its endpoint to this one fail instead.
            _ = shared
                .wait(|engine| engine.network.with(to, |to| to.send_abort(&abort)).transpose());
        }
        failure.clone()
    }
}
