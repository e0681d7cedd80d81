//! Lists the users of a busy object, for the EBUSY error message.

use super::Nic;
use super::objects::Objects;
use crate::common::Common;
use crate::hooks::Object;
use bnxt_re_backend::Error;

/// The most users of one kind that are named.
const NAMED: usize = 4;

/// "QP 0x12", or "9 QPs (0x12, 0x13, 0x14, 0x15, ...)".
fn list(singular: &str, plural: &str, numbers: impl Iterator<Item = u32>) -> Option<String> {
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    let named: Vec<_> = numbers.iter().take(NAMED).map(|number| format!("{number:#x}")).collect();
    let (named, more) = (named.join(", "), if numbers.len() > NAMED { ", ..." } else { "" });
    match numbers.len() {
        0 => None,
        1 => Some(format!("{singular} {named}")),
        count => Some(format!("{count} {plural} ({named}{more})")),
    }
}

impl Nic {
    /// The error that names an object's users.
    pub fn in_use(&self, used: Object) -> Error {
        self.objects().map_or_else(|error| error, |objects| objects.in_use(used, &self.common))
    }
}

impl Objects {
    fn in_use(&self, used: Object, common: &Common) -> Error {
        let is_pd = |pd| matches!(used, Object::Pd(id) if id == pd);
        let qps = self.qps.iter().filter(|(_, uses)| match used {
            Object::Cq(cq) => uses.cqs.contains(&cq),
            Object::Srq(srq) => uses.srq == Some(srq),
            _ => is_pd(uses.pd),
        });
        let srqs = self.srqs.iter().filter(|(_, (pd, _))| is_pd(*pd));
        let handles: Vec<_> = (common.address_handles.lock().iter())
            .filter_map(|(id, handle)| is_pd(handle.pd).then_some(id as u32))
            .collect();
        let keys = common.keys();
        let regions = keys.region_owners().filter(|&(_, pd)| is_pd(pd));
        let windows = keys.window_owners().filter(|&(_, pd, parent)| match used {
            Object::Region(key) => parent == Some(key),
            _ => is_pd(pd),
        });
        let users = [
            list("QP", "QPs", qps.map(|(qp, _)| qp.0)),
            list("SRQ", "SRQs", srqs.map(|(id, _)| id)),
            list("the region with key", "regions", regions.map(|(key, _)| key.0)),
            list("the window with key", "windows", windows.map(|(key, ..)| key.0)),
            list("address handle", "address handles", handles.into_iter()),
        ];
        let what = match used {
            Object::Pd(pd) => format!("protection domain {pd}"),
            Object::Cq(cq) => format!("CQ {cq}"),
            Object::Srq(srq) => format!("SRQ {srq}"),
            Object::Region(key) => format!("the region with key {key}"),
            _ => "the object".into(),
        };
        Error::InUse { what, users: users.into_iter().flatten().collect::<Vec<_>>().join(" and ") }
    }

    /// Replaces an error that only counts the users with one that names them.
    pub fn name_users(&self, error: Error, used: Object, common: &Common) -> Error {
        if matches!(error, Error::Busy { .. }) { self.in_use(used, common) } else { error }
    }
}
