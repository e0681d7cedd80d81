//! The commands that ask about the device and its port.

use super::abi::{QueryDeviceExtendedReply, QueryDeviceReply, QueryPortReply};
use super::command::{Command, Outcome};
use super::context::Context;
use crate::device::failure::invalid;
use crate::device::identity;
use bnxt_re::{Limits, Mtu};
use bnxt_re_backend::Backend;

impl Context {
    fn attributes(&self) -> QueryDeviceReply {
        let guid = identity::guid(self.device).to_be_bytes();
        identity::device_attributes!(
            QueryDeviceReply { node_guid: guid, sys_image_guid: guid },
            self.nic.profile()
        )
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
            return Err(invalid("the device has only port 1, and ports count from 1"));
        }
        let (state, phys_state) = identity::port_states(self.nic.is_port_up());
        let reply = QueryPortReply {
            port_cap_flags: identity::PORT_CAPS,
            max_msg_sz: Limits::of(self.nic.profile()).max_message,
            gid_tbl_len: identity::GID_SLOTS,
            pkey_tbl_len: 1,
            state,
            max_mtu: Mtu::B4096 as u8,
            active_mtu: self.nic.mtu() as u8,
            max_vl_num: identity::EIGHT_VIRTUAL_LANES,
            active_width: identity::WIDTH_4X,
            active_speed: identity::SPEED_EDR,
            phys_state,
            link_layer: identity::LINK_LAYER_ETHERNET,
            ..Default::default()
        };
        command.reply(reply, ())
    }
}
