//! The ids of a fabric's processes, as Linux's resource tracking lists them for `rdma resource`.

use super::agent::{Agent, State};
use super::links::{Links, Parcel, Peer};
use super::message::PortSpace;
use crate::fabric::{Fabric, Surveyed, survey};
use bnxt_re_backend::{QpNum, Transport};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::time::Duration;

/// An id's state, as `enum rdma_cm_state` names and numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum ListedState {
    AddrResolved = 2,
    RouteResolved = 4,
    Connect = 5,
    Disconnect = 6,
    AddrBound = 7,
    Listen = 8,
}

/// An id that is attached to a device, or listens on them all.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct IdResource {
    /// Its number in its process.
    pub id: u32,
    /// Its state.
    pub state: ListedState,
    /// Its port space.
    pub space: PortSpace,
    /// False for a listener at a wildcard address.
    pub has_device: bool,
    /// The QP that it has offered the other end.
    pub qp: Option<(QpNum, Transport)>,
    /// Its own address.
    pub source: Option<SocketAddr>,
    /// The other end's.
    pub destination: Option<SocketAddr>,
}

impl Agent<Links> {
    pub(super) fn list_ids_to(&mut self, asker: Peer) {
        for (id, end) in &self.ends {
            let (has_device, source, destination) =
                (end.gid().is_some(), end.source, end.destination);
            let state = match end.state {
                State::Listening => ListedState::Listen,
                _ if !has_device => continue,
                State::Idle | State::Bound => ListedState::AddrBound,
                State::AddressResolved => ListedState::AddrResolved,
                State::RouteResolved => ListedState::RouteResolved,
                State::DreqReceived | State::Timewait => ListedState::Disconnect,
                _ => ListedState::Connect,
            };
            let (id, space, qp) = (id.0, end.space, end.own_qp.map(|qp| (qp, end.transport)));
            let listed = IdResource { id, state, space, has_device, qp, source, destination };
            self.network.reply(asker, &Parcel::Listed(Some(listed)));
        }
        self.network.reply(asker, &Parcel::Listed(None));
    }
}

/// Asks each process of a fabric for its ids, and waits up to `patience` for each.
pub fn list_ids(fabric: &Fabric, patience: Duration) -> std::io::Result<Vec<Surveyed<IdResource>>> {
    survey(fabric, &Parcel::ListIds.encode(), patience, |bytes| match postcard::from_bytes(bytes) {
        Ok(Parcel::Listed(listed)) => listed,
        _ => None,
    })
}
