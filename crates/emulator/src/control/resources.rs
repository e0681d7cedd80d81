//! Every object of a NIC, as Linux's resource tracking lists them for `rdma resource`.

use super::Nic;
use crate::engine::Engine;
use bnxt_re_backend::{CqId, Key, PdId, QpNum, QpState, Result, SrqId, Transport};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A NIC's objects at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    /// Each protection domain, with its number of users.
    pub pds: Vec<(PdId, u64)>,
    /// The CQs.
    pub cqs: BTreeMap<CqId, CqResource>,
    /// Each SRQ, and its protection domain.
    pub srqs: Vec<(SrqId, PdId)>,
    /// The QPs.
    pub qps: BTreeMap<QpNum, QpResource>,
    /// The memory regions.
    pub regions: Vec<RegionResource>,
}

/// A CQ in a list of [`Resources`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CqResource {
    /// The capacity of the ring, in CQEs.
    pub capacity: u32,
    /// The number of work queues that complete on the CQ.
    pub users: u64,
}

/// A QP in a list of [`Resources`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpResource {
    /// RC or UD.
    pub transport: Transport,
    /// The state.
    pub state: QpState,
    /// The protection domain.
    pub pd: PdId,
    /// The SRQ, if any.
    pub srq: Option<SrqId>,
    /// The port, once `modify_qp` has set it.
    pub port: Option<u8>,
    /// The destination QP.
    pub peer: Option<QpNum>,
    /// The next PSN to send.
    pub sq_psn: u32,
    /// The next PSN expected.
    pub rq_psn: u32,
}

/// A memory region in a list of [`Resources`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RegionResource {
    /// The lkey, which is also the rkey.
    pub key: Key,
    /// The key's index, which no other region has.
    pub index: u32,
    /// The protection domain.
    pub pd: PdId,
    /// The length in bytes.
    pub length: u64,
}

impl Nic {
    /// Lists the NIC's objects. A queue that the program destroys meanwhile is left out.
    pub fn resources(&self) -> Result<Resources> {
        let mut all = Resources::default();
        let objects = self.objects()?;
        all.pds.extend(objects.pds.users().map(|(id, users)| (PdId(id), users as u64)));
        all.srqs.extend(objects.srqs.iter().map(|(id, &(pd, _))| (SrqId(id), pd)));
        let cqs: Vec<_> = objects.cqs.iter().map(|(id, _)| CqId(id)).collect();
        let qps = objects.qps.clone();
        drop(objects);

        for id in cqs {
            if let Ok(capacity) = self.with_cq(id, |cq| cq.entries() - 1) {
                all.cqs.insert(id, CqResource { capacity, users: 0 });
            }
        }
        for (number, uses) in qps {
            let Ok(now) = self.with_qp(number, Engine::query_qp) else { continue };
            for cq in uses.cqs {
                all.cqs.entry(cq).and_modify(|cq| cq.users += 1);
            }
            let qp = QpResource {
                transport: uses.transport,
                state: now.state.unwrap_or_default(),
                pd: uses.pd,
                srq: uses.srq,
                port: now.port,
                peer: now.dest_qp,
                sq_psn: now.sq_psn.unwrap_or(0),
                rq_psn: now.rq_psn.unwrap_or(0),
            };
            all.qps.insert(number, qp);
        }
        let keys = self.common.keys();
        all.regions.extend(keys.region_owners().filter_map(|(key, pd)| {
            let length = keys.region(key).ok()?.memory.span().len() as u64;
            Some(RegionResource { key, index: key.index() as u32, pd, length })
        }));
        Ok(all)
    }
}
