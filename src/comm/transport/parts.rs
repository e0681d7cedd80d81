//! Segmentation of messages that take a few eager fragments. The receiver copies one part while the
//! sender copies the next, and no round trip is needed first.

use super::{Channel, Context, Kind, WORD, WireRecord};
use crate::comm::{Body, Failure, Kinds, OpCounts, ranges};

/// A message that is being reassembled.
pub struct Assembly {
    context: Context,
    body: Body,
    filled: usize,
}

impl Assembly {
    /// The destination of the next `length` bytes, which then count as filled.
    pub fn room(&mut self, length: usize) -> Result<&mut [u8], Failure> {
        let range = self.filled..self.filled + length;
        self.filled = range.end;
        self.body.bytes_mut().get_mut(range).ok_or(Failure::Protocol("a part beyond its message"))
    }
}

impl Channel {
    /// Sends a whole message, in parts of about equal size.
    #[inline(never)]
    pub(super) fn send_in_parts(
        &mut self,
        context: Context,
        bytes: &[u8],
        mut counts: OpCounts,
    ) -> Result<(), Failure> {
        let count = bytes.len().div_ceil(self.limits.largest_eager_message() - WORD);
        let whole = (bytes.len() as u64).to_le_bytes();
        let sent = ranges(bytes.len(), bytes.len().div_ceil(count)).try_for_each(|part| {
            let is_last = part.end == bytes.len();
            let ends = if is_last { std::mem::take(&mut counts) } else { OpCounts::NONE };
            self.append_data(Kind::PART, context, [&whole, &bytes[part]], ends)?;
            self.close_fragment()
        });
        sent.inspect_err(|_| self.stream.outgoing.open_counts += counts)
    }

    /// Takes or starts the reassembly of a message of `length` bytes.
    pub(super) fn assembly(
        &mut self,
        context: Context,
        length: usize,
    ) -> Result<Assembly, Failure> {
        match self.stream.incoming.assembly.take() {
            Some(begun) if (begun.context, begun.body.length) == (context, length) => Ok(begun),
            None if length <= self.limits.rendezvous_threshold() => {
                self.admit(context, length)?;
                Ok(Assembly { context, body: Body::to_fill(length), filled: 0 })
            }
            _ => Err(Failure::Protocol("a part of no message")),
        }
    }

    /// Delivers a message that is complete, or stores it until its next part.
    pub(super) fn store_or_deliver(&mut self, assembly: Assembly) {
        if assembly.filled < assembly.body.length {
            return self.stream.incoming.assembly = Some(assembly);
        }
        self.counters.count(Kinds::RECEIVE, (assembly.context == Context::PROGRAM).into());
        self.inbox.push(assembly.context, assembly.body);
    }

    pub fn on_part(&mut self, record: WireRecord<'_>) -> Result<(), Failure> {
        let Some((whole, bytes)) = record.body().split_first_chunk() else {
            return Err(Failure::Protocol("a part with no length"));
        };
        let mut assembly = self.assembly(record.context, u64::from_le_bytes(*whole) as usize)?;
        assembly.room(bytes.len())?.copy_from_slice(bytes);
        self.store_or_deliver(assembly);
        Ok(())
    }
}
