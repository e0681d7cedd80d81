//! The commands that ask about the device and its port.

use super::abi::{QueryDeviceExtendedReply, QueryDeviceReply, QueryPortReply};
use super::command::{Command, Outcome};
use super::context::Context;
use super::doorbells::PAGE;
use crate::identity;
use bnxt_re::internals::control::Control;
use bnxt_re::{Limits, Mtu, Profile};
use nix::errno::Errno;

impl Context {
    fn attributes(&self) -> QueryDeviceReply {
        let profile = self.nic.profile();
        let (limits, guid) = (Limits::of(profile), identity::guid(self.device).to_be_bytes());
        QueryDeviceReply {
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !(PAGE - 1),
            vendor_id: Profile::VENDOR_ID.into(),
            vendor_part_id: profile.part_id().into(),
            max_qp: limits.max_qp,
            max_qp_wr: limits.max_qp_wr,
            device_cap_flags: identity::DEVICE_CAPS,
            max_sge: limits.max_sge,
            max_sge_rd: limits.max_sge,
            max_cq: limits.max_cq,
            max_cqe: limits.max_cqe,
            max_mr: limits.max_keys,
            max_pd: limits.max_pd,
            max_qp_rd_atom: limits.max_rd_atomic,
            max_res_rd_atom: limits.max_rd_atomic * limits.max_qp,
            max_qp_init_rd_atom: limits.max_rd_atomic,
            atomic_cap: identity::ATOMIC_GLOBAL,
            max_mw: limits.max_keys,
            max_ah: limits.max_ah,
            max_srq: limits.max_srq,
            max_srq_wr: limits.max_srq_wr,
            max_srq_sge: limits.max_srq_sge,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }

    pub fn query_device(&self, command: &mut Command<'_>) -> Outcome {
        command.reply(self.attributes(), ())
    }

    pub fn query_device_extended(&self, command: &mut Command<'_>) -> Outcome {
        let reply = QueryDeviceExtendedReply {
            base: self.attributes(),
            response_length: size_of::<QueryDeviceExtendedReply>().min(command.room()) as u32,
            device_cap_flags_ex: identity::DEVICE_CAPS.into(),
            ..Default::default()
        };
        command.reply(reply, ())
    }

    pub fn query_port(&self, command: &mut Command<'_>) -> Outcome {
        if command.take::<u8>()? != 1 {
            return Err(Errno::EINVAL.into());
        }
        let reply = QueryPortReply {
            port_cap_flags: identity::PORT_CAPS,
            max_msg_sz: Limits::of(self.nic.profile()).max_message,
            gid_tbl_len: identity::GID_SLOTS,
            pkey_tbl_len: 1,
            state: identity::PORT_ACTIVE,
            max_mtu: Mtu::B4096 as u8,
            active_mtu: Mtu::B4096 as u8,
            max_vl_num: 1,
            active_width: identity::WIDTH_4X,
            active_speed: identity::SPEED_EDR,
            phys_state: identity::PHYSICAL_LINK_UP,
            link_layer: identity::LINK_LAYER_ETHERNET,
            flags: identity::PORT_GRH_REQUIRED,
            ..Default::default()
        };
        command.reply(reply, ())
    }
}
