//! An engine's work off the data path: control calls, and its links' control messages.

use super::{Engine, requester};
use crate::common::{Destination, Location};
use crate::qp::{Qp, QpSnapshot};
use crate::transport::shm::{Channel, Connection, LinkId, Message};
use bnxt_re_backend::{Cause, Counters, QpAttributes, QpNum, QpSpec, Refusal, Result};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The most batches of fragments taken from one peer in one go.
const PER_TURN: usize = 1024;

impl Engine {
    pub fn add_qp(&mut self, number: QpNum, spec: QpSpec) -> Result<()> {
        self.listen()?.map_or(Ok(()), |port| port.adopt(number))?;
        let slot = self.qps.vacant_key();
        self.qps.insert(Qp::new(number, slot as u32, &spec, &mut self.cx)?);
        self.cx.common.set_location(number, Some(Location { engine: self.cx.engine, slot }));
        Ok(())
    }

    pub fn remove_qp(&mut self, slot: usize) {
        self.send_delayed_ack();
        self.revoke_qp(slot);
        let number = self.qps[slot].number();
        self.qps.remove(slot).destroy(&mut self.cx);
        self.cx.common.set_location(number, None);
        self.finish_deferred();
    }

    pub fn modify_qp(
        &mut self,
        slot: usize,
        change: &QpAttributes,
        destination: Option<Destination>,
    ) -> Result<()> {
        // Requests that have already arrived are served under the old attributes.
        _ = (0..PER_TURN).all(|_| self.run());
        self.send_delayed_ack();
        // Direct access was checked against the old attributes.
        self.revoke_qp(slot);
        self.qps[slot].modify(change, destination, &mut self.links, &mut self.cx)?;
        self.finish_deferred();
        Ok(())
    }

    pub fn query_qp(&mut self, slot: usize) -> QpAttributes {
        self.run();
        self.sync_psns(|issued| issued.qp as usize == slot);
        self.qps[slot].query()
    }

    /// The engine's counters, after collecting unsignalled responses and cross-memory writes.
    pub fn counters(&mut self) -> Counters {
        self.collect_all(true);
        self.count_cross_memory_writes();
        *self.cx.counters
    }

    pub fn snapshot_qps(&mut self) -> Vec<(QpNum, QpSnapshot)> {
        self.sync_psns(|_| true);
        let mut oldest = HashMap::new();
        for (_, sent) in self.links.outbound.iter().flat_map(|(_, link)| link.ring.outstanding()) {
            if requester(&mut self.qps, sent.id).is_some() {
                oldest.entry(sent.id.qp() as usize).or_insert(sent.at);
            }
        }
        let describe = |(slot, qp): (usize, &Qp)| {
            (qp.number(), qp.snapshot(oldest.get(&slot).copied(), &mut self.cx))
        };
        self.qps.iter().map(describe).collect()
    }

    /// From now on calls the hooks, and neither gives nor uses direct access.
    pub fn attach_hooks(&mut self) {
        if !std::mem::replace(&mut self.cx.is_hooked, true) {
            self.revoke(|_| true);
            self.qps.iter_mut().for_each(|(_, qp)| qp.attach_hooks());
        }
    }

    /// Ends its QPs' waits for a bandwidth cap or, with `any`, all their injected delays.
    pub fn cancel_delays(&mut self, any: bool) {
        self.qps.iter_mut().for_each(|(_, qp)| qp.cancel_delay(any, &mut self.links, &mut self.cx));
        if self.cx.common.fault(|hooks| hooks.link_delay()).is_none() {
            self.release_packets(u64::MAX);
        }
        self.finish_deferred();
    }

    pub fn stop_qps(&mut self, cause: &Arc<Cause>) {
        self.qps.iter_mut().for_each(|(_, qp)| qp.stop(cause.clone(), &mut self.cx));
        self.finish_deferred();
    }

    /// Takes a message about a link that carries this engine's requests.
    pub fn on_responder_message(
        &mut self,
        connection: &Arc<Connection>,
        id: LinkId,
        message: Message,
        file: Option<OwnedFd>,
    ) {
        let mut links = self.links.outbound.iter_mut();
        let Some((index, link)) = links.find(|(_, it)| it.channel.carries(connection, id)) else {
            return;
        };
        let (index, common) = (index as u32, &self.cx.common);
        match (message, file) {
            (Message::Welcome, waker) => link.channel.waker = common.peer_waker(link.place, waker),
            (Message::DirectMapping(it), Some(file)) => self.take_mapping(index, it, &file.into()),
            (Message::CrossMemory(offer), _) => self.take_cross_memory(index, offer),
            (Message::Revoked, _) => self.drop_revoked(index),
            (Message::Declined(errno), _) => {
                self.on_responder_gone(index, Refusal::LinkDeclined { errno });
            }
            (Message::CannotReply(errno), _) => {
                common
                    .link_failures
                    .record(Some(link.place.member), Refusal::LinkDeclined { errno });
            }
            _ => {}
        }
    }

    /// Takes a message about a link that brings requests.
    pub fn on_requester_message(
        &mut self,
        connection: &Arc<Connection>,
        id: LinkId,
        message: Message,
        file: Option<OwnedFd>,
    ) {
        let mut links = self.links.inbound.iter_mut();
        let Some((index, link)) = links.find(|(_, it)| it.channel.carries(connection, id)) else {
            return;
        };
        match message {
            Message::Welcome => link.channel.waker = self.cx.common.peer_waker(link.place, file),
            Message::WantCrossMemory(request) => _ = self.offer_cross_memory(index, request),
            _ => {}
        }
    }

    /// Ends the links of a connection that has closed.
    pub fn on_disconnect(&mut self, connection: &Arc<Connection>, refusal: Refusal) {
        let is_on = |channel: &Channel| Arc::ptr_eq(&channel.connection, connection);
        for index in 0..self.links.outbound_end {
            if self.links.outbound.get(index).is_some_and(|link| is_on(&link.channel)) {
                self.on_responder_gone(index as u32, refusal);
            }
        }
        for index in 0..self.links.inbound_end {
            if self.links.inbound.get(index).is_some_and(|link| is_on(&link.channel)) {
                self.on_requester_gone(index);
            }
        }
    }

    /// The responder has gone. What it accepted before that still succeeds, and the rest times out.
    fn on_responder_gone(&mut self, index: u32, refusal: Refusal) {
        if self.links.outbound[index as usize].ring.refresh() {
            self.collect(index as usize);
        }
        let link = self.links.remove_outbound(index);
        self.cx.common.link_failures.record(Some(link.place.member), refusal);
        for (_, note) in link.ring.outstanding() {
            if let Some(qp) = requester(&mut self.qps, note.id) {
                qp.on_nak(note.at, refusal, &mut self.cx);
            }
        }
        // Every QP forgets the link's index before a new link can be given it.
        let users = self.qps.iter_mut().filter(|(_, qp)| qp.link() == Some(index));
        let mut users: Vec<_> = users.map(|(_, qp)| qp).collect();
        users.iter_mut().for_each(|qp| qp.forget_link());
        users.iter_mut().for_each(|qp| qp.on_link_lost(refusal, &mut self.links, &mut self.cx));
        self.finish_deferred();
    }

    /// The requester has gone. What it sent before that is still served.
    fn on_requester_gone(&mut self, index: usize) {
        for _ in 0..PER_TURN {
            if self.links.inbound[index].ring.has_work() {
                self.serve(index);
            }
        }
        let mut link = self.links.inbound.remove(index);
        link.count_cross_memory_writes(&mut self.cx.counters.served);
    }
}
