//! Calls that every rank makes.
//!
//! In round `k` a rank passes all that it has heard to the one `2^k` below it. Each so connects
//! to a logarithmic number of others. A failure is passed on in the same way, so that every rank
//! hears of it and none waits for ever.

use super::transport::Context;
use super::{Error, Job, Result};
use serde::{Deserialize, Serialize};

/// Which call a rank is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    Barrier,
    AllGather,
    OpenWindow,
    Fence,
    FreeWindow,
}

#[derive(Serialize, Deserialize)]
enum Round<'a> {
    /// The contributions of the sender and of the ranks that follow it.
    Heard(Call, #[serde(borrow)] Vec<Bytes<'a>>),
    Failed {
        rank: usize,
        reason: &'a str,
    },
}

#[derive(Deserialize)]
struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl Job {
    /// Waits until every rank has called it.
    ///
    /// Every rank must make the job's collective calls in the same order, from one thread at a
    /// time. If one rank has failed, they fail on all.
    pub fn barrier(&self) -> Result<()> {
        self.gather(Context::JOB, Call::Barrier, Ok(None)).map(drop)
    }

    /// Gives every rank each one's `bytes`, in the order of ranks. It is collective, as
    /// [`Self::barrier`] is.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather(Context::JOB, Call::AllGather, Ok(Some(bytes)))
    }

    /// Takes part with bytes, with nothing, or with a failure that every rank is to hear of.
    pub(super) fn gather(
        &self,
        context: Context,
        call: Call,
        own: Result<Option<&[u8]>>,
    ) -> Result<Vec<Vec<u8>>> {
        let (rank, size) = (self.rank(), self.size());
        let mut heard = own.map(|own| Vec::from_iter(own.map(<[u8]>::to_vec)));
        for distance in (0..).map(|round| 1 << round).take_while(|&distance| distance < size) {
            let reason;
            let round = match &heard {
                Ok(heard) => {
                    let needed = heard.iter().take(size - distance);
                    Round::Heard(call, needed.map(|bytes| Bytes(bytes)).collect())
                }
                Err(Error::Collective { rank, reason }) => Round::Failed { rank: *rank, reason },
                Err(error) => {
                    reason = error.to_string();
                    Round::Failed { rank, reason: &reason }
                }
            };
            let round = postcard::to_extend(&round, Vec::new()).expect("a vector has room");
            let sent = self.send_in(context, (rank + size - distance) % size, &round, None);
            let theirs = self.hear(context, call, (rank + distance) % size);
            heard = heard.and_then(|mut heard| {
                heard.extend(sent.and(theirs)?);
                Ok(heard)
            });
        }
        // The last round's message may be waiting for company.
        self.progress();
        let mut heard = heard?;
        if !heard.is_empty() && heard.len() != size {
            return Err(Error::Collective { rank, reason: "some ranks were not heard".into() });
        }
        let turn = if heard.is_empty() { 0 } else { rank };
        heard.rotate_right(turn);
        Ok(heard)
    }

    fn hear(&self, context: Context, call: Call, rank: usize) -> Result<Vec<Vec<u8>>> {
        let message = self.core().wait(|engine| {
            let received = engine.network.receive(rank, context);
            received.or_else(|| engine.windows.fault(context, rank).map(Err))
        })?;
        let (rank, reason) = match postcard::from_bytes(&message) {
            Ok(Round::Heard(theirs, heard)) if theirs == call => {
                return Ok(heard.into_iter().map(|bytes| bytes.0.to_vec()).collect());
            }
            Ok(Round::Heard(theirs, _)) => {
                (rank, format!("it is in {theirs:?}, and rank {} in {call:?}", self.rank()))
            }
            Ok(Round::Failed { rank, reason }) => (rank, reason.into()),
            Err(error) => (rank, format!("its message is malformed: {error}")),
        };
        Err(Error::Collective { rank, reason })
    }
}
