//! The QPs that the records read so far have declared.

use super::record::QpInfo;
use bnxt_re_hw::Cqe;
use std::collections::HashMap;

/// Each key begins with the id of the writer, that is, of the device.
#[derive(Default)]
pub struct QpTable {
    by_number: HashMap<(u64, u32), QpInfo>,
    by_handle: HashMap<(u64, u64), QpInfo>,
}

impl QpTable {
    pub fn add(&mut self, writer: u64, info: QpInfo, handle: u64) {
        self.by_number.insert((writer, info.number()), info);
        self.by_handle.insert((writer, handle), info);
    }

    pub fn is_datagram(&self, writer: u64, qp: u32) -> bool {
        self.by_number.get(&(writer, qp)).is_some_and(QpInfo::is_datagram)
    }

    pub fn owner(&self, writer: u64, cqe: &Cqe) -> Option<QpInfo> {
        self.by_handle.get(&(writer, cqe.handle())).copied()
    }
}
