//! Catches each store to a doorbell page.
//!
//! The provider stores every doorbell to one word, so polling that word would lose some. Instead
//! the page lies past the end of its file: each store raises SIGBUS, and never reaches memory.
#![allow(unsafe_code)]

use crate::device::failure::Result;
use bnxt_re::hw::Doorbell;
use bnxt_re_emulator::Nic;
use nix::errno::Errno;
use nix::libc::{self, mcontext_t, siginfo_t};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal};
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, PoisonError, RwLock};

#[cfg(target_arch = "x86_64")]
use super::divert_store::{can_divert, divert};

#[cfg(not(target_arch = "x86_64"))]
fn can_divert() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
fn divert(_: &mut mcontext_t, _: fn(usize, u64), _: usize) -> bool {
    false
}

pub const PAGE: u64 = 4096;
/// The file holds only the shared page, which comes first.
pub const DOORBELL_OFFSET: u64 = 2 * PAGE;
/// A memfd's name is this prefix and its NIC's index in [`NICS`].
const NAME: &str = "bnxt-re-uverbs-";

/// Each slot has its own lock, so that a `fork` child can skip one that was held at the fork.
static NICS: [RwLock<Option<Arc<Nic>>>; 1024] = [const { RwLock::new(None) }; 1024];

/// Routes the doorbells of one memfd to one NIC, until dropped. Holds an index into [`NICS`].
pub struct DoorbellTrap(usize);

impl DoorbellTrap {
    /// Installs the trap, and returns the file for the provider to map.
    pub fn set(nic: &Arc<Nic>) -> Result<(Self, File)> {
        if !can_divert() || std::fs::metadata("/proc/self/map_files").is_err() {
            eprintln!("bnxt-re: the stock provider needs x86-64 and /proc/self/map_files");
            return Err(Errno::EOPNOTSUPP.into());
        }
        let take = |slot: &RwLock<Option<_>>| {
            slot.try_write()
                .is_ok_and(|mut slot| slot.is_none() && slot.replace(Arc::clone(nic)).is_none())
        };
        let trap = Self(NICS.iter().position(take).ok_or(Errno::EMFILE)?);
        let name = format!("{NAME}{}", trap.0);
        let file = File::from(memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC)?);
        file.set_len(PAGE)?;
        crate::runtime::signals::set_fault_filter(on_fault);
        // The program may have inherited a mask that blocks SIGBUS.
        SigSet::from(Signal::SIGBUS).thread_unblock()?;
        Ok((trap, file))
    }
}

impl Drop for DoorbellTrap {
    fn drop(&mut self) {
        let slot = &NICS[self.0];
        let is_ours = |nic: &Arc<Nic>| nic.check_owner().is_ok();
        if slot.read().is_ok_and(|nic| nic.as_ref().is_some_and(is_ours)) {
            *slot.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }
}

fn on_fault(info: &siginfo_t, registers: &mut mcontext_t) -> bool {
    // SAFETY: a fault always has an address.
    let address = unsafe { info.si_addr() }.addr() as u64;
    info.si_signo == libc::SIGBUS
        && address.is_multiple_of(PAGE)
        && owner_of_page(address).is_some_and(|slot| divert(registers, ring, slot))
}

/// Finds the page's NIC through `/proc`, since a program could bypass a hook on `mmap`. This runs
/// in a signal handler, so it neither allocates nor enters a hook.
fn owner_of_page(address: u64) -> Option<usize> {
    // `self` is the main thread, which has no mappings once it has called `pthread_exit`.
    read_map_files(&"self", address).or_else(|| read_map_files(&nix::unistd::gettid(), address))
}

fn read_map_files(thread: &dyn Display, address: u64) -> Option<usize> {
    let (mut path, mut target) = ([0_u8; 64], [0_u8; 64]);
    write!(&mut path[..], "/proc/{thread}/map_files/{address:x}-{:x}", address + PAGE).ok()?;
    // SAFETY: the path is shorter than its zeroed buffer, and the target has this length.
    let length = unsafe {
        let (path, into) = (path.as_ptr(), target.as_mut_ptr());
        libc::syscall(libc::SYS_readlinkat, libc::AT_FDCWD, path, into, target.len())
    };
    let target = str::from_utf8(target.get(..usize::try_from(length).ok()?)?).ok()?;
    target.strip_prefix("/memfd:")?.strip_prefix(NAME)?.split(' ').next()?.parse().ok()
}

fn ring(slot: usize, word: u64) {
    if let Some(Ok(nic)) = NICS.get(slot).map(RwLock::read)
        && let Some(nic) = &*nic
    {
        crate::runtime::system_call::as_system_call(|| nic.ring(Doorbell::from_bits(word)));
    }
}
