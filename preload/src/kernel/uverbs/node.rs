//! An open `uverbsN`, and how a `fork` child gets a NIC of its own behind one that it inherits.
#![allow(unsafe_code)]

use super::command::Command;
use super::context::Context;
use super::doorbells::DoorbellTrap;
use super::events::AsyncEvents;
use crate::device::failure::{Result, errno};
use crate::kernel::nodes::{self, Node};
use crate::runtime::per_process::lock_takeover;
use crate::runtime::system_call::as_system_call;
use bnxt_re_emulator::RunningNic;
use bnxt_re_os::Mappings;
use nix::errno::Errno;
use nix::libc::{self, MAP_FIXED, MAP_SHARED, PROT_READ, PROT_WRITE};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

/// An open node. Closing it stops its NIC.
struct Uverbs {
    context: Arc<Context>,
    _trap: DoorbellTrap,
    _running: RunningNic,
}

impl Uverbs {
    fn start(device: usize, inherited: Option<&Context>) -> Result<Self> {
        let running = crate::device::settings::open_nic(device)
            .inspect_err(|error| eprintln!("bnxt-re: {error}"))?;
        let (trap, pages) = DoorbellTrap::set(&running)?;
        let context = Context::new(device, Arc::clone(&running), pages, inherited);
        Ok(Self { context: Arc::new(context), _trap: trap, _running: running })
    }
}

/// Opens the node of device number `device`.
pub fn open(device: usize) -> nix::Result<RawFd> {
    let start = || -> Result<RawFd> {
        let node = Uverbs::start(device, None)?;
        Ok(nodes::install(node.context.pages.try_clone()?.into(), Arc::new(node)))
    };
    as_system_call(start).map_err(errno)
}

impl Node for Uverbs {
    fn write(&self, descriptor: BorrowedFd<'_>, bytes: &[u8]) -> nix::Result<usize> {
        let serve = |node: &Self| node.context.serve(Command::parse(bytes)?);
        let outcome = as_system_call(|| match self.context.nic.check_owner() {
            Ok(()) => serve(self),
            Err(_) => serve(&*own_node(descriptor.as_raw_fd())?),
        });
        outcome.map(|()| bytes.len()).map_err(errno)
    }
}

/// In a `fork` child, replaces an inherited node with one on a new NIC. The provider's descriptors
/// and mappings keep their numbers and addresses, but no longer reach the parent's NIC.
fn own_node(descriptor: RawFd) -> Result<Arc<Uverbs>> {
    let _takeover = lock_takeover();
    let old = nodes::find_as::<Uverbs>(descriptor).ok_or(Errno::EBADF)?;
    if old.context.nic.check_owner().is_ok() {
        return Ok(old);
    }
    let new = Arc::new(Uverbs::start(old.context.device, Some(&old.context))?);
    let context = &new.context;
    remap(&old.context.pages, &context.pages)?;
    // A daemon may have closed `async_fd`, and reused its number.
    if let Some(&shown) = context.async_fd.get()
        && nodes::find_as::<AsyncEvents>(shown).is_some_and(|events| events.are_of(&old.context))
    {
        nodes::renew(shown, context.nic.events().as_fd(), Arc::new(AsyncEvents::of(context)))?;
    }
    nodes::renew(descriptor, context.pages.as_fd(), new.clone())?;
    Ok(new)
}

/// Maps `new` wherever `old` is mapped.
fn remap(old: &File, new: &File) -> Result {
    let old = old.metadata()?;
    let file = ([libc::major(old.dev()), libc::minor(old.dev())], old.ino());
    let mappings = Mappings::from(0)?.filter(|it| (it.device, it.inode) == file);
    for mapping in mappings.collect::<Vec<_>>() {
        let (range, offset) = (mapping.range, mapping.offset as libc::off_t);
        let right = |is_given, right| if is_given { right } else { 0 };
        let rights = right(mapping.is_readable, PROT_READ) | right(mapping.is_writable, PROT_WRITE);
        // SAFETY: only the provider uses these pages, and it keeps nothing in them.
        let mapped = unsafe {
            let flags = MAP_SHARED | MAP_FIXED;
            libc::mmap(range.start as _, range.len(), rights, flags, new.as_raw_fd(), offset)
        };
        Errno::result(mapped)?;
    }
    Ok(())
}
