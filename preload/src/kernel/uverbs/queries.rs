//! The commands that ask about the device and its port.

use super::abi::{QueryDeviceExtendedReply, QueryDeviceReply, QueryPortReply};
use super::command::Command;
use super::context::Context;
use crate::device::failure::{Result, check_port};
use crate::device::identity;
use bnxt_re_backend::Backend;

impl Context {
    fn attributes(&self) -> QueryDeviceReply {
        let guid = identity::guid(self.device).to_be_bytes();
        identity::device_attributes!(
            QueryDeviceReply { node_guid: guid, sys_image_guid: guid },
            self.nic.profile()
        )
    }

    pub fn query_device(&self, command: &mut Command<'_>) -> Result {
        command.reply(self.attributes(), ())
    }

    pub fn query_device_extended(&self, command: &mut Command<'_>) -> Result {
        let reply = QueryDeviceExtendedReply {
            base: self.attributes(),
            response_length: size_of::<QueryDeviceExtendedReply>().min(command.room()) as u32,
            device_cap_flags_ex: identity::DEVICE_CAPS.into(),
            ..Default::default()
        };
        command.reply(reply, ())
    }

    pub fn query_port(&self, command: &mut Command<'_>) -> Result {
        check_port(command.take::<u8>()?)?;
        command.reply(identity::port_attributes!(QueryPortReply {}, self.nic), ())
    }
}
