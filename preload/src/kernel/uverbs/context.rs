//! What the kernel keeps for an open device, and the table of its commands.

use super::abi::{GetContextReply, ProviderContext, QpSizes};
use super::command::{Command, EXTENDED, Outcome};
use super::doorbells::PAGE;
use super::events::{AsyncEvents, EventsRead};
use super::handles::{Handles, Kind};
use bnxt_re::hw::{Cqe, Depths};
use bnxt_re::{Call, CqId, Limits, PdId, QpNum, SrqId};
use bnxt_re_backend::{Attempt, Backend, COMPLETION_VECTORS};
use bnxt_re_emulator::{CallInProgress, Nic};
use bnxt_re_os::lock;
use nix::errno::Errno;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

/// What the provider offers to do.
const OFFERS_EXACT_DEPTHS: u64 = 1;
const OFFERS_VARIABLE_WQES: u64 = 2;
/// What it is told that the device has.
const HAS_CHIP_AND_MODE: u64 = 3;
const HAS_EXACT_DEPTHS: u64 = 0x10;
const HAS_MSN_TABLE: u64 = 0x40;

/// A queue, as the program knows it.
pub struct Known<T> {
    /// The value by which its events name it.
    pub user_handle: u64,
    /// libibverbs waits for this many acknowledgements before it frees the queue.
    pub async_events_read: EventsRead,
    pub details: T,
}

impl<T> Known<T> {
    pub fn new(user_handle: u64, details: T) -> Self {
        Self { user_handle, async_events_read: EventsRead::default(), details }
    }
}

pub struct CqDetails {
    pub completion_events_read: EventsRead,
}

pub struct SrqDetails {
    pub max_wr: u32,
    pub max_sge: u32,
}

pub struct QpDetails {
    pub sizes: QpSizes,
    pub signals_all: u8,
    pub transport: bnxt_re::Transport,
}

/// Its lock is held to make or destroy a queue and to read an event, so the counts are exact.
#[derive(Default)]
pub struct Queues {
    pub cqs: HashMap<CqId, Known<CqDetails>>,
    pub srqs: HashMap<SrqId, Known<SrqDetails>>,
    pub qps: HashMap<QpNum, Known<QpDetails>>,
}

/// One process's open device.
pub struct Context {
    pub device: usize,
    pub nic: Arc<Nic>,
    /// The file that the provider maps.
    pub pages: File,
    pub handles: Handles,
    /// The descriptor that the program was given for asynchronous events.
    pub async_fd: OnceLock<RawFd>,
    depths: OnceLock<Depths>,
    queues: Mutex<Queues>,
}

impl Context {
    /// It goes on from where an `inherited` one's `GET_CONTEXT` left off.
    pub fn new(device: usize, nic: Arc<Nic>, pages: File, inherited: Option<&Self>) -> Self {
        let (handles, async_fd, depths) = inherited
            .map(|old| (Handles::after_fork(), old.async_fd.clone(), old.depths.clone()))
            .unwrap_or_default();
        Self { device, nic, pages, handles, async_fd, depths, queues: Mutex::default() }
    }

    /// An inherited domain becomes one of this process's when it is first used.
    pub fn pd(&self, handle: u32) -> Outcome<PdId> {
        self.handles.number_or_make(Kind::Pd, handle, || Ok(self.nic.alloc_pd()?.0)).map(PdId)
    }

    pub fn cq(&self, handle: u32) -> Outcome<CqId> {
        self.handles.number(Kind::Cq, handle).map(CqId)
    }

    pub fn srq(&self, handle: u32) -> Outcome<SrqId> {
        self.handles.number(Kind::Srq, handle).map(SrqId)
    }

    pub fn qp(&self, handle: u32) -> Outcome<QpNum> {
        self.handles.number(Kind::Qp, handle).map(QpNum)
    }

    pub fn queues(&self) -> Outcome<MutexGuard<'_, Queues>> {
        self.nic.check_owner()?;
        Ok(lock(&self.queues))
    }

    /// How the provider sizes its rings, which `GET_CONTEXT` settles.
    pub fn depths(&self) -> Outcome<Depths> {
        Ok(*self.depths.get().ok_or(Errno::EINVAL)?)
    }

    pub fn serve(self: &Arc<Self>, mut command: Command<'_>) -> Outcome {
        type Serve = fn(&Arc<Context>, &mut Command<'_>) -> Outcome;
        macro_rules! table {
            ($($number:expr => $serve:ident, $least_reply:literal $(, $call:ident)?;)*) => {
                [$(($number, stringify!($serve), (|context, command| {
                    $(context.nic.admit(Call::$call)?;)?
                    context.$serve(command)
                }) as Serve, $least_reply)),*]
            };
        }
        // Each command's number, the bytes that it needs for its reply, and the call that the
        // fault rules are to see, where the device does not show them one itself.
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
        // libibverbs tries commands to learn which exist, so a missing one needs no explanation.
        let &(_, name, serve, least_reply) = found.ok_or(Errno::EOPNOTSUPP)?;
        let progress = CallInProgress::begin();
        let mut checked = || {
            if command.room() < least_reply {
                return Err(Errno::ENOSPC.into());
            }
            serve(self, &mut command)
        };
        checked().inspect_err(|failure| failure.explain(Attempt::of(name), progress, &self.nic))
    }

    fn get_context(self: &Arc<Self>, command: &mut Command<'_>) -> Outcome {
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
        command.reply(
            GetContextReply { async_fd, num_comp_vectors: COMPLETION_VECTORS },
            ProviderContext {
                device: self.device as u32,
                max_qp: limits.max_qp,
                page_size: PAGE as u32,
                cqe_size: 8 * Cqe::WORDS as u32,
                max_cqe: limits.max_cqe,
                features: HAS_CHIP_AND_MODE
                    | exact
                    | if profile.is_variable() { HAS_MSN_TABLE } else { 0 },
                chip: profile.part_id().into(),
                variable_wqes: profile.is_variable().into(),
                ..Default::default()
            },
        )
    }
}
