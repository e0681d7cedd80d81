//! The replies about the objects of the fabric's processes, for `rdma resource`.

use super::abi::{Attribute as A, Command};
use super::attributes::{Attributes, PORT, Request, nested};
use crate::device::codes::qp_type;
use crate::device::failure::errno;
use crate::device::settings::fabric;
use crate::kernel::cm::Address;
use bnxt_re::{Fabric, QpNum, Transport};
use bnxt_re_cm::{IdResource, ProcessIds, list_ids};
use bnxt_re_diag::{AdminClient, AdminOutcome, AdminRequest, AdminResponse, Capability};
use bnxt_re_emulator::Resources;
use nix::errno::Errno;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;
use zerocopy::IntoBytes;

/// How long to wait for a process's reply. A stopped process is left out.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A table is cut into replies of about this size.
const TABLE_BYTES: usize = 2048;
/// The most runs of QP numbers that are listed for an SRQ, so that its entry fits a reply.
const MAX_RUNS: usize = 96;

/// A kind of object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Pd,
    Cq,
    Qp,
    CmId,
    Mr,
    Context,
    Srq,
}

impl Kind {
    /// In the order of Linux's summary.
    pub const ALL: [Self; 7] =
        [Self::Pd, Self::Cq, Self::Qp, Self::CmId, Self::Mr, Self::Context, Self::Srq];

    pub fn of_command(command: Command) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.info().command == command)
    }

    fn info(self) -> KindInfo {
        use Command as C;
        let (name, command, table, id) = match self {
            Self::Pd => ("pd", C::RES_PD_GET, [A::RES_PD, A::RES_PD_ENTRY], A::RES_PDN),
            Self::Cq => ("cq", C::RES_CQ_GET, [A::RES_CQ, A::RES_CQ_ENTRY], A::RES_CQN),
            Self::Qp => ("qp", C::RES_QP_GET, [A::RES_QP, A::RES_QP_ENTRY], A::RES_LQPN),
            Self::CmId => {
                ("cm_id", C::RES_CM_ID_GET, [A::RES_CM_ID, A::RES_CM_ID_ENTRY], A::RES_CM_IDN)
            }
            Self::Mr => ("mr", C::RES_MR_GET, [A::RES_MR, A::RES_MR_ENTRY], A::RES_MRN),
            Self::Context => ("ctx", C::RES_CTX_GET, [A::RES_CTX, A::RES_CTX_ENTRY], A::RES_CTXN),
            Self::Srq => ("srq", C::RES_SRQ_GET, [A::RES_SRQ, A::RES_SRQ_ENTRY], A::RES_SRQN),
        };
        KindInfo { name, command, table, id }
    }

    fn belongs_to_port(self) -> bool {
        matches!(self, Self::Qp | Self::CmId)
    }
}

struct KindInfo {
    name: &'static str,
    command: Command,
    /// The attributes of a table, and of each entry.
    table: [A; 2],
    /// The attribute of an object's id.
    id: A,
}

struct Resource {
    kind: Kind,
    id: u32,
    has_port: bool,
    details: Attributes,
}

/// Gives objects ids that are unique on their device, since each context numbers its own from 0.
///
/// An id is the context's own number plus a base derived from the owner, so every query computes
/// the same id.
#[derive(Default)]
struct Ids {
    given: HashMap<(Kind, u64, u32), u32>,
    taken: HashSet<(Kind, u32)>,
}

impl Ids {
    fn of(&mut self, kind: Kind, owner: u64, own_id: u32) -> u32 {
        // `BASES` is prime, and `BASES * SPAN` fits in a positive `int`.
        const BASES: u64 = 1999;
        const SPAN: u32 = 1_000_000;
        *self.given.entry((kind, owner, own_id)).or_insert_with(|| {
            let mut id = (owner % BASES) as u32 * SPAN + own_id % SPAN;
            while !self.taken.insert((kind, id)) {
                id += 1;
            }
            id
        })
    }
}

/// Runs of consecutive numbers.
fn runs(qps: &[QpNum]) -> impl Iterator<Item = Attributes> {
    qps.chunk_by(|a, b| a.0 + 1 == b.0).take(MAX_RUNS).map(|run| match run {
        [first, .., last] => {
            Attributes::default().put(A::MIN_RANGE, first.0).put(A::MAX_RANGE, last.0)
        }
        _ => Attributes::default().put(A::RES_LQPN, run[0].0),
    })
}

/// A `sockaddr_storage`.
fn socket_address(address: SocketAddr) -> [u8; 128] {
    let (mut storage, encoded) = ([0; _], Address::encode(Some(address)));
    storage[..size_of::<Address>()].copy_from_slice(encoded.as_bytes());
    storage
}

/// One device's objects.
pub struct Inventory {
    device: usize,
    entries: Vec<Resource>,
    ids: Ids,
}

impl Inventory {
    /// Queries the fabric's processes.
    pub fn take(device: usize, kinds: &[Kind], admin: &mut AdminClient) -> Result<Self, Errno> {
        let fabric = fabric().map_err(errno)?;
        let mut inventory = Self { device, entries: Vec::new(), ids: Ids::default() };
        if kinds != [Kind::CmId] {
            inventory.add_contexts(&fabric, admin)?;
        }
        if kinds.contains(&Kind::CmId) {
            inventory.add_cm_ids(&fabric)?;
        }
        inventory.entries.sort_by_key(|entry| entry.id);
        Ok(inventory)
    }

    fn add_cm_ids(&mut self, fabric: &Fabric) -> Result<(), Errno> {
        let lists = list_ids(fabric, TIMEOUT).map_err(|_| Errno::EIO)?;
        for ProcessIds { instance, process, ids } in lists {
            let is_here =
                |it: &IdResource| it.device.is_none_or(|it| usize::from(it) == self.device);
            for listed in ids.into_iter().filter(is_here) {
                let id = self.ids.of(Kind::CmId, instance.into(), listed.id);
                let details = Attributes::default()
                    .maybe(A::PORT_INDEX, listed.device.map(|_| PORT))
                    .maybe(A::RES_LQPN, listed.qp.map(|(qp, _)| qp.0))
                    .maybe(A::RES_TYPE, listed.qp.map(|(_, transport)| qp_type(transport) as u8))
                    .put(A::RES_PS, u32::from(listed.space.code()))
                    .put(A::RES_STATE, listed.state as u8)
                    .maybe(A::RES_SRC_ADDR, listed.source.map(socket_address))
                    .maybe(A::RES_DST_ADDR, listed.destination.map(socket_address))
                    .put(A::RES_CM_IDN, id)
                    .maybe(A::RES_PID, process);
                let (kind, has_port) = (Kind::CmId, listed.device.is_some());
                self.entries.push(Resource { kind, id, has_port, details });
            }
        }
        Ok(())
    }

    fn add_contexts(&mut self, fabric: &Fabric, admin: &mut AdminClient) -> Result<(), Errno> {
        let mut replies =
            admin.broadcast(fabric, &AdminRequest::Resources, TIMEOUT).map_err(errno)?;
        replies.sort_by_key(|reply| reply.member);
        for AdminOutcome { member, process, response, .. } in replies {
            if let Some((identity, AdminResponse::Resources(resources))) = response
                && usize::from(identity.device) == self.device
            {
                self.add_context(member, process, &resources);
            }
        }
        Ok(())
    }

    fn add_context(&mut self, owner: u64, process: Option<u32>, all: &Resources) {
        let mut id = |kind, own_id| self.ids.of(kind, owner, own_id);
        let mut add = |kind: Kind, id, has_port, details: Attributes| {
            let details = details.put(kind.info().id, id).maybe(A::RES_PID, process);
            self.entries.push(Resource { kind, id, has_port, details });
        };
        let none = Attributes::default;
        let context = id(Kind::Context, 0);
        add(Kind::Context, context, false, none());
        for &(pd, users) in &all.pds {
            let details = none().put(A::RES_USECNT, users).put(A::RES_CTXN, context);
            add(Kind::Pd, id(Kind::Pd, pd.0), false, details);
        }
        for (number, cq) in &all.cqs {
            let details = none().put(A::RES_CQE, cq.capacity).put(A::RES_USECNT, cq.users);
            let details = details.put(A::DEV_DIM, false).put(A::RES_CTXN, context);
            add(Kind::Cq, id(Kind::Cq, number.0), false, details);
        }
        // Linux shows keys only to a caller with `CAP_NET_ADMIN`.
        let shows_keys = Capability::NetAdmin.is_held();
        for region in &all.regions {
            let key = shows_keys.then_some(region.key.0);
            let details = none().maybe(A::RES_RKEY, key).maybe(A::RES_LKEY, key);
            let details =
                details.put(A::RES_MRLEN, region.length).put(A::RES_PDN, id(Kind::Pd, region.pd.0));
            add(Kind::Mr, id(Kind::Mr, region.index), false, details);
        }
        for &(srq, pd) in &all.srqs {
            const BASIC: u8 = 0;
            let users = all.qps.iter().filter(|(_, qp)| qp.srq == Some(srq));
            let users: Vec<_> = users.map(|(&number, _)| number).collect();
            let details = none().put(A::RES_TYPE, BASIC).put(A::RES_PDN, id(Kind::Pd, pd.0));
            let details = details.table(nested(Kind::Qp.info().table), runs(&users));
            add(Kind::Srq, id(Kind::Srq, srq.0), false, details);
        }
        for (number, qp) in &all.qps {
            const MIGRATED: u8 = 0;
            let is_connected = qp.transport == Transport::Rc;
            let details = none()
                .maybe(A::PORT_INDEX, qp.port.map(u32::from))
                .put(A::RES_PDN, id(Kind::Pd, qp.pd.0))
                .maybe(A::RES_RQPN, is_connected.then_some(qp.peer.map_or(0, |peer| peer.0)))
                .maybe(A::RES_RQ_PSN, is_connected.then_some(qp.rq_psn))
                .put(A::RES_SQ_PSN, qp.sq_psn)
                .maybe(A::RES_PATH_MIG_STATE, is_connected.then_some(MIGRATED))
                .put(A::RES_TYPE, qp_type(qp.transport) as u8)
                .put(A::RES_STATE, qp.state as u8);
            add(Kind::Qp, number.0, qp.port.is_some(), details);
        }
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Resource> {
        self.entries.iter().filter(move |entry| entry.kind == kind)
    }

    pub fn summary(&self) -> Attributes {
        let entries = Kind::ALL.map(|kind| {
            Attributes::default()
                .text(A::RES_SUMMARY_ENTRY_NAME, kind.info().name)
                .put(A::RES_SUMMARY_ENTRY_CURR, self.of_kind(kind).count() as u64)
        });
        Attributes::of_device(self.device).table([A::RES_SUMMARY, A::RES_SUMMARY_ENTRY], entries)
    }

    /// The object that a request names by its id.
    pub fn one(&self, kind: Kind, request: &Request<'_>) -> Result<Attributes, Errno> {
        let id = request.number(kind.info().id)?;
        if request.names_port()? != kind.belongs_to_port() {
            return Err(Errno::EINVAL);
        }
        let entry = self.of_kind(kind).find(|entry| entry.id == id).ok_or(Errno::ENOENT)?;
        if entry.has_port != kind.belongs_to_port() {
            return Err(Errno::EAGAIN);
        }
        Ok(Attributes::of_device(self.device).and(entry.details.clone()))
    }

    /// All the objects of a kind, or those on the port that a request names.
    pub fn all(&self, kind: Kind, request: &Request<'_>) -> Result<Vec<Attributes>, Errno> {
        let needs_port = request.names_port()? && kind.belongs_to_port();
        let (mut tables, mut room) = (Vec::<Vec<Attributes>>::new(), 0);
        for Resource { details, .. } in self.of_kind(kind).filter(|it| it.has_port || !needs_port) {
            match tables.last_mut().filter(|_| details.0.len() <= room) {
                Some(table) => table.push(details.clone()),
                None => {
                    tables.push(vec![details.clone()]);
                    room = TABLE_BYTES;
                }
            }
            room = room.saturating_sub(details.0.len());
        }
        let reply = |entries| Attributes::of_device(self.device).table(kind.info().table, entries);
        Ok(tables.into_iter().map(reply).collect())
    }
}
