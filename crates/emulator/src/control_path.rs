//! An engine's work off the data path: control calls, and news from its lanes' sockets.

use crate::common::Home;
use crate::diagnostics::observer::Object;
use crate::direct::catch_up;
use crate::engine::Engine;
use crate::links::Sender;
use crate::polling_mode::Wake;
use crate::port::Destination;
use crate::qp::Qp;
use crate::source::Source;
use crate::transport::shm::{MappingOffer, Message, Received};
use bnxt_re_backend::{Key, QpAttributes, QpNum, QpSpec, ReceiveSource, Refusal, Result};
use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

/// The most messages, or batches of fragments, taken from one peer in one go.
const PER_TURN: usize = 1024;

impl Engine {
    pub fn add_qp(&mut self, number: QpNum, spec: QpSpec) -> Result<()> {
        self.listen_for(number)?;
        let slot = self.qps.vacant_key();
        let mut qp = Qp::new(number, slot as u32, spec.clone())?;
        qp.nth = self.cx.common.qps_made.fetch_add(1, Relaxed) + 1;
        if self.cx.is_watched {
            qp.watch();
        }
        qp.sq.sender = Sender::new().with_qp(qp.slot).with_attempt(self.cx.next_attempt());
        if let ReceiveSource::Own(receives) = &spec.receives {
            self.cx.common.hear(&receives.registers);
        }
        self.cx.common.observe(|observer| observer.qp_created(&qp, &spec));
        self.qps.insert(qp);
        self.cx.common.set_home(number, Some(Home { engine: self.index, slot }));
        Ok(())
    }

    /// From now on takes no short way, and lets no peer take one.
    pub fn watch(&mut self) {
        if !std::mem::replace(&mut self.cx.is_watched, true) {
            for slot in self.qps.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
                self.revoke_mappings_of(slot);
                self.qps[slot].watch();
            }
        }
    }

    pub fn remove_qp(&mut self, slot: usize) {
        self.revoke_mappings_of(slot);
        let mut qp = self.qps.remove(slot);
        qp.reset(&mut self.cx);
        self.cx.release_held();
        self.cx.common.observe(|observer| observer.destroyed(Object::Qp(qp.number)));
        self.cx.common.set_home(qp.number, None);
        self.settle();
    }

    pub fn modify_qp(
        &mut self,
        slot: usize,
        change: &QpAttributes,
        destination: Option<Destination>,
    ) -> Result<()> {
        // What has already arrived came before the change.
        _ = (0..PER_TURN).all(|_| self.run());
        // A grant vouches for the attributes as they were.
        self.revoke_mappings_of(slot);
        let qp = &mut self.qps[slot];
        qp.modify(change, destination, &mut self.cx)?;
        self.cx.release_held();
        self.cx.common.observe(|observer| observer.qp_changed(qp));
        qp.transmit(&mut self.links, &mut self.cx);
        self.settle();
        Ok(())
    }

    pub fn query_qp(&mut self, slot: usize) -> QpAttributes {
        self.run();
        for (_, link) in &mut self.links.inbound {
            catch_up(&mut link.issued, &link.issuer, &mut self.qps[slot]);
        }
        self.qps[slot].query()
    }

    pub fn revoke_mappings_of(&mut self, slot: usize) {
        for (_, link) in &mut self.links.inbound {
            catch_up(&mut link.issued, &link.issuer, &mut self.qps[slot]);
            link.revoke(|issued| issued.qp as usize == slot);
            link.count_cross_memory_writes(&mut self.cx);
        }
    }

    /// Stops using a region, and ends the grants and inlets on it.
    pub fn forget_region(&mut self, key: Key) {
        self.cx.keys.forget(key);
        for (_, link) in &mut self.links.inbound {
            let holders = link.issued.iter().filter(|issued| issued.ticket.key == key);
            for slot in holders.map(|issued| issued.qp as usize).collect::<Vec<_>>() {
                catch_up(&mut link.issued, &link.issuer, &mut self.qps[slot]);
            }
            link.revoke(|issued| issued.ticket.key == key);
        }
    }

    /// Reads the socket of a lane that carries this engine's requests.
    pub fn hear_responder(&mut self, index: u32) {
        for _ in 0..PER_TURN {
            let Some(link) = self.links.outbound.get_mut(index as usize) else { return };
            match link.channel.receive() {
                Received::Nothing => return,
                Received::Closed => return self.lose_responder(index),
                Received::Message(Message::DirectMapping(offer), mut descriptors) => {
                    if let Some(file) = descriptors.pop() {
                        self.take_mapping(index, offer, &file.into());
                    }
                }
                Received::Message(Message::CrossMemory(offer), _) => {
                    _ = self.take_cross_memory(index, offer)
                }
                Received::Message(Message::Revoked, _) => link.holders.retain(|&slot| {
                    let Some(Qp { sq, .. }) = self.qps.get_mut(slot) else { return false };
                    if sq.link == Some(index) {
                        sq.retain_mappings(|ticket| ticket.is_live(link.ring.memory()));
                    }
                    !(sq.direct_mappings.is_empty() && sq.cross_memory.is_empty())
                }),
                Received::Message(Message::Wake, _) => self.links.watch.wake(Wake::TAKE_OVER),
                Received::Message(Message::CannotReply(errno), _) => {
                    let refusal = Refusal::LinkDeclined { errno };
                    self.cx.common.link_failures.record(Some(link.place.member), refusal);
                }
                Received::Message(..) => {}
            }
        }
    }

    fn take_mapping(&mut self, index: u32, offer: MappingOffer, file: &File) {
        let home = self.cx.common.home(offer.requester.0).filter(|home| home.engine == self.index);
        if let Some(qp) =
            home.map(|home| &mut self.qps[home.slot]).filter(|qp| qp.sq.link == Some(index))
        {
            let link = &mut self.links.outbound[index as usize];
            link.holders.insert(qp.slot as usize);
            qp.accept_mapping(offer, file, link, self.cx.common.barrier);
        }
    }

    /// What the responder accepted before it went still succeeds. The rest goes unanswered.
    fn lose_responder(&mut self, index: u32) {
        if self.links.outbound[index as usize].ring.refresh() {
            self.collect(index as usize);
        }
        let link = self.links.remove_outbound(index, &self.cx.common);
        let declined = link.channel.declined();
        let refusal = declined.map_or(Refusal::PeerGone, |errno| Refusal::LinkDeclined { errno });
        self.cx.common.link_failures.record(Some(link.place.member), refusal);
        for (_, note) in link.ring.outstanding() {
            if let Some(qp) = note.sender.find(&mut self.qps) {
                qp.on_refusal(note.at, refusal, &mut self.cx);
            }
        }
        // All let go of the index before any can be given it again.
        let mut orphans = Vec::new();
        for (slot, qp) in self.qps.iter_mut().filter(|(_, qp)| qp.sq.link == Some(index)) {
            (qp.sq.link, qp.sq.waiting) = (None, false);
            qp.sq.retain_mappings(|_| false);
            orphans.push(slot);
        }
        for slot in orphans {
            let qp = &mut self.qps[slot];
            // One with no timeout has been waiting for ever since an earlier silence.
            if qp.sq.paused && qp.sq.silence.is_some() {
                qp.on_refusal(qp.sq.next, refusal, &mut self.cx);
            }
            qp.transmit(&mut self.links, &mut self.cx);
        }
        self.settle();
    }

    /// Reads the socket of a lane that brings requests.
    pub fn hear_requester(&mut self, index: u32) {
        let index = index as usize;
        let Some(link) = self.links.inbound.get_mut(index) else { return };
        match link.channel.receive() {
            Received::Closed => {}
            Received::Message(Message::Wake, _) => return self.links.watch.wake(Wake::TAKE_OVER),
            Received::Message(Message::WantCrossMemory(request), _) => {
                self.offer_cross_memory(index, request);
                return;
            }
            _ => return,
        }
        for _ in 0..PER_TURN {
            if self.links.inbound[index].ring.has_work() {
                self.serve(index);
            }
        }
        let mut link = self.links.inbound.remove(index);
        link.count_cross_memory_writes(&mut self.cx);
        Source::unregister(&link.channel, &self.cx.common);
    }
}
