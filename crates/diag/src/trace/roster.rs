//! The devices and QPs that the records so far have introduced.

use crate::trace::record::{DeviceInfo, QpInfo, Record};
use bnxt_re_hw::Cqe;
use std::collections::HashMap;

#[derive(Default)]
pub struct Roster {
    devices: HashMap<u64, (DeviceInfo, u64)>,
    by_number: HashMap<(u64, u32), QpInfo>,
    by_handle: HashMap<(u64, u64), QpInfo>,
}

impl Roster {
    pub fn note(&mut self, writer: u64, record: Record<'_>) {
        match record {
            Record::Device { info, fabric, .. } => _ = self.devices.insert(writer, (info, fabric)),
            Record::Qp { info, handle } => {
                self.by_number.insert((writer, info.number()), info);
                self.by_handle.insert((writer, handle), info);
            }
            _ => {}
        }
    }

    pub fn device(&self, writer: u64) -> DeviceInfo {
        self.devices.get(&writer).map(|&(info, _)| info).unwrap_or_default()
    }

    pub fn fabric(&self, writer: u64) -> u64 {
        self.devices.get(&writer).map_or(0, |&(_, fabric)| fabric)
    }

    pub fn is_datagram(&self, writer: u64, qp: u32) -> bool {
        self.by_number.get(&(writer, qp)).is_some_and(QpInfo::is_datagram)
    }

    pub fn owner(&self, writer: u64, cqe: &Cqe) -> Option<QpInfo> {
        self.by_handle.get(&(writer, cqe.handle())).copied()
    }
}
