//! The table of commands, and `GET_CONTEXT`, which comes before all the others.

use super::abi::{GetContextReply, ProviderContext};
use super::command::{Command, EXTENDED};
use super::context::Context;
use super::doorbells::PAGE;
use super::events::AsyncEvents;
use crate::device::failure::{Result, require};
use bnxt_re::hw::{Cqe, Depths};
use bnxt_re::{Call, Error, Limits};
use bnxt_re_backend::{Attempt, Backend, COMPLETION_VECTORS};
use bnxt_re_emulator::CallInProgress;
use nix::errno::Errno;
use std::sync::Arc;

/// The capabilities in the provider's request (`bnxt_re_uctx_req`).
const OFFERS_EXACT_DEPTHS: u64 = 1;
const OFFERS_VARIABLE_WQES: u64 = 2;
/// The capabilities in the reply (`bnxt_re_uctx_resp`).
const HAS_CHIP_AND_MODE: u64 = 3;
const HAS_EXACT_DEPTHS: u64 = 0x10;
const HAS_MSN_TABLE: u64 = 0x40;

impl Context {
    pub fn serve(self: &Arc<Self>, mut command: Command<'_>) -> Result {
        type Serve = fn(&Arc<Context>, &mut Command<'_>) -> Result;
        macro_rules! table {
            ($($number:expr => $serve:ident, $least_reply:literal $(, $call:ident)?;)*) => {
                [$(($number, stringify!($serve), (|context, command| {
                    $(context.admit(Call::$call, || context.$serve(command))?;)?
                    context.$serve(command)
                }) as Serve, $least_reply)),*]
            };
        }
        // Each command's number, its handler and the minimum size of its reply. The last column
        // names the call for the fault rules, where the emulator does not apply them itself.
        const COMMANDS: &[(u32, &str, Serve, usize)] = &table! {
            0 => get_context, 8;
            1 => query_device, 176, QueryDevice;
            2 => query_port, 40, QueryPort;
            3 => alloc_pd, 4;
            4 => dealloc_pd, 0, DeallocPd;
            5 => create_ah, 4;
            8 => destroy_ah, 0, DestroyAh;
            9 => reg_mr, 12;
            13 => dereg_mr, 0, DeregMr;
            14 => alloc_mw, 8;
            16 => dealloc_mw, 0, DeallocMw;
            17 => create_channel, 4, CreateCompChannel;
            18 => create_cq, 8;
            19 => resize_cq, 8;
            20 => destroy_cq, 8, DestroyCq;
            21 => finish_resize, 8;
            24 => create_qp, 32;
            25 => query_qp, 128, QueryQp;
            26 => modify_qp, 0;
            27 => destroy_qp, 4, DestroyQp;
            32 => create_srq, 16;
            33 => modify_srq, 0;
            34 => query_srq, 16, QuerySrq;
            35 => destroy_srq, 4, DestroySrq;
            EXTENDED | 1 => query_device_extended, 184, QueryDevice;
            EXTENDED | 26 => modify_qp, 0;
        };
        let found = COMMANDS.iter().find(|(number, ..)| *number == command.number);
        // libibverbs probes for commands, so a missing one is not recorded in the journal.
        let &(_, name, serve, least_reply) = found.ok_or(Errno::EOPNOTSUPP)?;
        let progress = CallInProgress::begin();
        let served = require(command.room() >= least_reply, Errno::ENOSPC.into())
            .and_then(|()| serve(self, &mut command));
        served.inspect_err(|failure| failure.explain(Attempt::of(name), progress, &self.nic))
    }

    /// Applies the fault rules to a command. One that destroys an object of a removed device fails,
    /// but is carried out, since libibverbs may free the object's memory all the same.
    fn admit(&self, call: Call, serve: impl FnOnce() -> Result) -> Result {
        let outcome = self.nic.admit(call);
        if call.is_teardown() && matches!(outcome, Err(Error::DeviceRemoved { .. })) {
            _ = serve();
        }
        Ok(outcome?)
    }

    fn get_context(self: &Arc<Self>, command: &mut Command<'_>) -> Result {
        let (offers, profile) = (command.provider_part::<u64>(), self.nic.profile());
        if profile.is_variable() && offers & OFFERS_VARIABLE_WQES == 0 {
            eprintln!("bnxt-re: this bnxt_re provider is too old to drive {profile}");
            return Err(Errno::EOPNOTSUPP.into());
        }
        let (depths, exact) = match offers & OFFERS_EXACT_DEPTHS {
            0 => (Depths::PowerOfTwo, 0),
            _ => (Depths::Exact, HAS_EXACT_DEPTHS),
        };
        self.depths.set(depths).map_err(|_| Errno::EINVAL)?;
        let (limits, async_fd) = (Limits::of(profile), AsyncEvents::open(self)?);
        let _ = self.async_fd.set(async_fd);
        let msn_table = if profile.is_variable() { HAS_MSN_TABLE } else { 0 };
        command.reply(
            GetContextReply { async_fd, num_comp_vectors: COMPLETION_VECTORS },
            ProviderContext {
                device: self.device as u32,
                max_qp: limits.max_qp,
                page_size: PAGE as u32,
                cqe_size: 8 * Cqe::WORDS as u32,
                max_cqe: limits.max_cqe,
                features: HAS_CHIP_AND_MODE | exact | msn_table,
                chip: profile.part_id().into(),
                variable_wqes: profile.is_variable().into(),
                ..Default::default()
            },
        )
    }
}
