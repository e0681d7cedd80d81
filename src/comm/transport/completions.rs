//! Dispatching completions to the channel or the device that they belong to.

use super::handshake::CmMessage;
use super::{Channel, Network, RmaTransfer, SendPath, WrId};
use crate::{Buffer, Completion};

const MAX_SPARE: usize = 16;

/// What a completion means to the engine.
pub enum Event {
    /// There may be fragments to take from this rank, or room to send to it.
    Activity(usize),
    /// A READ or a WRITE on this rank's part of a window has finished.
    RmaDone(usize, RmaTransfer, Buffer),
}

impl Network {
    /// Handles a completion from the CQ of the device `index`.
    #[inline]
    pub fn on_completion(&mut self, index: usize, completion: Completion) -> Option<Event> {
        let (rank, path, is_receive) = match WrId::of(completion.id()) {
            WrId::Connection { rank, path, is_receive } => (rank, path, is_receive),
            WrId::Datagram { .. } => return self.on_datagram(index, completion),
        };
        let channel = self.existing(rank)?;
        // Ignore a completion of a destroyed QP, polled in the same batch that ended its stream.
        let qp = channel.stream.connections[path as usize].qp.as_ref();
        qp.filter(|qp| qp.number() == completion.qp())?;
        let outcome = match completion.error() {
            Some(error) => Err(error.into()),
            None if is_receive => channel.on_arrival(path, completion),
            None => match channel.on_sent(path, completion) {
                Some((rma, buffer)) => return Some(Event::RmaDone(rank, rma, buffer)),
                None => Ok(()),
            },
        };
        outcome.map_err(|cause| self.fail(rank, cause)).ok().map(|()| Event::Activity(rank))
    }

    #[cold]
    fn on_datagram(&mut self, index: usize, completion: Completion) -> Option<Event> {
        let datagram = self.devices[index].complete(completion);
        let datagram = datagram.map_err(|error| self.fail_all(error)).ok()??;
        let message: CmMessage = postcard::from_bytes(&datagram).ok()?;
        let has_left = self.has_left;
        // Ignore a datagram from an unreachable rank, since no reply could be sent.
        self.channel(message.from).ok()?;
        let handled =
            self.call(message.from, |to, local| to.on_cm_message(message, has_left, local));
        handled.ok().map(|()| Event::Activity(message.from))
    }
}

impl Channel {
    /// Handles a send completion. Returns the buffer of a READ or a WRITE on a window.
    pub(super) fn on_sent(
        &mut self,
        path: SendPath,
        mut completion: Completion,
    ) -> Option<(RmaTransfer, Buffer)> {
        let posted = self.stream.connections[path as usize].complete();
        self.counters.succeed(posted.counts);
        posted.borrowed.into_iter().for_each(|id| self.stream.outgoing.rendezvous.on_written(id));
        completion.take_unsignalled().for_each(|buffer| self.take_back(path, buffer));
        let buffer = completion.into_buffer()?;
        match posted.rma {
            Some(rma) => return Some((rma, buffer)),
            None => self.take_back(path, buffer),
        }
        None
    }

    fn take_back(&mut self, path: SendPath, mut buffer: Buffer) {
        let outgoing = &mut self.stream.outgoing;
        if path == SendPath::Eager && outgoing.ring.at.is_some() && outgoing.spare.len() < MAX_SPARE
        {
            buffer.set_len(self.limits.eager_bytes);
            return outgoing.spare.push(buffer);
        }
        self.pool.give(buffer);
    }
}
