//! `ibv_start_poll` and its family.
//!
//! A CQE has no timestamp field, so a completion's timestamp is taken when it is polled.

use super::abi::attributes::CqInit;
use super::abi::objects as raw;
use super::abi::work::Wc;
use super::data_path::{CqObject, completion};
use super::reply::{Result, invalid, require, unsupported};
use super::split_lock::SplitLock;
use nix::libc::{EINVAL, ENOENT};
use nix::time::ClockId;
use std::ffi::c_int;
use std::time::Duration;

const WITH_STANDARD_FIELDS: u64 = 0x7f;
const WITH_TIMESTAMP: u64 = 1 << 7;
const WITH_WALLCLOCK: u64 = 1 << 11;

/// The device's clock, which counts nanoseconds.
pub const CLOCK: ClockId = ClockId::CLOCK_MONOTONIC;
pub const CLOCK_KHZ: u64 = 1_000_000;

/// The prefix of every CQ, with the fields that these calls use.
#[repr(C)]
pub struct ExtendedCq {
    pub object: CqObject,
    pub current: SplitLock<CurrentCompletion>,
}

/// The completion that the `ibv_wc_read_*` calls describe.
#[derive(Default)]
pub struct CurrentCompletion {
    wanted: u64,
    wc: Wc,
    timestamp: u64,
    wallclock: u64,
}

impl CurrentCompletion {
    pub fn new(init: &CqInit) -> Result<Self> {
        const HAS_FLAGS: u32 = 1;
        const HAS_PARENT_DOMAIN: u32 = 2;
        const SINGLE_THREADED: u32 = 1;
        let unknown = init.comp_mask & !(HAS_FLAGS | HAS_PARENT_DOMAIN);
        require(unknown == 0, invalid("comp_mask has unknown bits"))?;
        require(init.comp_mask & HAS_PARENT_DOMAIN == 0, unsupported("parent domains"))?;
        require(
            init.comp_mask == 0 || init.flags & !SINGLE_THREADED == 0,
            unsupported("CQ flags other than SINGLE_THREADED"),
        )?;
        let offered = WITH_STANDARD_FIELDS | WITH_TIMESTAMP | WITH_WALLCLOCK;
        require(init.wc_flags & !offered == 0, unsupported("some of these wc_flags"))?;
        Ok(Self { wanted: init.wc_flags, ..Self::default() })
    }

    fn now(&self, flag: u64, clock: ClockId) -> u64 {
        let time = (self.wanted & flag != 0).then(|| clock.now().ok()).flatten();
        time.map_or(0, |time| Duration::from(time).as_nanos() as u64)
    }
}

pub unsafe extern "C" fn start_poll(cq: &ExtendedCq, comp_mask: Option<&u32>) -> c_int {
    if comp_mask.is_some_and(|&mask| mask != 0) {
        return EINVAL;
    }
    if let Err(error) = cq.object.queues() {
        return error.errno();
    }
    // SAFETY: a CQ never moves. The program ends the poll only if it has started.
    unsafe {
        cq.current.enter();
        let outcome = next_poll(cq);
        if outcome != 0 {
            cq.current.leave();
        }
        outcome
    }
}

pub unsafe extern "C" fn next_poll(cq: &ExtendedCq) -> c_int {
    let wc = match cq.object.queues().and_then(|queue| queue.poll_one_into(completion)) {
        Ok(Some(wc)) => wc,
        Ok(None) => return ENOENT,
        Err(error) => return error.errno(),
    };
    // SAFETY: this thread has started a poll, whose lock guards `current` and these two fields.
    unsafe {
        ((*cq.object.raw.get()).wr_id, (*cq.object.raw.get()).status) = (wc.wr_id, wc.status);
        cq.current.with(|current| {
            current.wc = wc;
            current.timestamp = current.now(WITH_TIMESTAMP, CLOCK);
            current.wallclock = current.now(WITH_WALLCLOCK, ClockId::CLOCK_REALTIME);
        });
    }
    0
}

pub unsafe extern "C" fn end_poll(cq: &ExtendedCq) {
    // SAFETY: this thread has started a poll.
    unsafe { cq.current.leave() };
}

/// Defines a function that reads one field of the current completion.
macro_rules! reader {
    ($($field:ident).+: $type:ty) => {{
        unsafe extern "C" fn read(cq: &ExtendedCq) -> $type {
            let field = |current: &mut CurrentCompletion| current.$($field).+.into();
            // Some programs read the last completion after they have ended the poll.
            // SAFETY: no other thread polls meanwhile.
            unsafe { cq.current.with(field) }.unwrap_or_else(|| cq.current.with_lock(field))
        }
        read as _
    }};
}

/// Fills in the table of `ibv_cq_ex`. Every CQ has one, however it was created.
pub fn extend(base: raw::Cq) -> raw::ExtendedCq {
    raw::ExtendedCq {
        base,
        start_poll: start_poll as _,
        next_poll: next_poll as _,
        end_poll: end_poll as _,
        read_opcode: reader!(wc.opcode: u32),
        read_vendor_err: reader!(wc.vendor_err: u32),
        read_byte_len: reader!(wc.byte_len: u32),
        read_imm_data: reader!(wc.imm_data: u32),
        read_qp_num: reader!(wc.qp_num: u32),
        read_src_qp: reader!(wc.src_qp: u32),
        read_wc_flags: reader!(wc.wc_flags: u32),
        read_slid: reader!(wc.slid: u32),
        read_sl: reader!(wc.sl: u8),
        read_dlid_path_bits: reader!(wc.dlid_path_bits: u8),
        read_completion_ts: reader!(timestamp: u64),
        read_completion_wallclock_ns: reader!(wallclock: u64),
        ..Default::default()
    }
}
