//! The NIC's doorbell page.

use super::Nic;
use crate::hooks::Receiver;
use bnxt_re_backend::{CqId, DoorbellPage, QpNum, SrqId};
use bnxt_re_hw::{Doorbell, DoorbellType};
use bnxt_re_os::DoorbellRegister;

impl DoorbellPage for Nic {
    fn doorbell(&self, register: &DoorbellRegister) {
        self.ring(register.read());
    }
}

impl Nic {
    /// Acts on a doorbell word. As on a card, a doorbell that names no queue is ignored.
    pub fn ring(&self, doorbell: Doorbell) {
        if self.fork_generation.is_inherited() {
            return;
        }
        let (cq, srq, common) = (CqId(doorbell.id()), SrqId(doorbell.id()), &*self.common);
        if doorbell.kind() == DoorbellType::SQ {
            let Some(location) = common.location(doorbell.id()) else { return };
            return self.engines.cells[location.engine].ring_send(location.slot, doorbell);
        }
        common.observe(|hooks| hooks.doorbell(doorbell));
        let _ = match doorbell.kind() {
            DoorbellType::RQ => self.with_qp(QpNum(doorbell.id()), |engine, slot| {
                engine.qps[slot].ring_receive(doorbell, &mut engine.cx)
            }),
            DoorbellType::SRQ => {
                self.with_srq(srq, |reader| reader.ring(doorbell, Receiver::Srq(srq), common))
            }
            // A limit whose event has been raised stays disarmed.
            DoorbellType::SRQ_ARM => self.with_srq(srq, |reader| {
                if reader.limit != 0 {
                    reader.limit = doorbell.index();
                }
            }),
            DoorbellType::CQ | DoorbellType::CQ_CUT_OFF_ACK => {
                self.with_cq(cq, |writer| writer.doorbell(doorbell))
            }
            DoorbellType::CQ_ARM_ANY | DoorbellType::CQ_ARM_SOLICITED => {
                self.engines.before_arming(cq);
                self.with_cq(cq, |writer| writer.doorbell(doorbell))
            }
            _ => Ok(()),
        };
    }
}
