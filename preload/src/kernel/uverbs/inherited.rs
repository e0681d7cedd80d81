//! Gives a `fork` child a NIC of its own behind a node that it has inherited.
//!
//! The provider keeps its descriptors and its mapped pages, which are the child's alone from then on.

#![allow(unsafe_code)]

use super::Uverbs;
use super::command::Outcome;
use super::events::AsyncEvents;
use crate::kernel::nodes::{self, Node};
use crate::runtime::per_process::taking_over;
use bnxt_re_os::Mappings;
use nix::errno::Errno;
use nix::libc::{self, MAP_FAILED, MAP_FIXED, MAP_SHARED, PROT_READ, PROT_WRITE};
use std::any::Any;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

fn find<T: Node>(descriptor: RawFd) -> Option<Arc<T>> {
    (nodes::find(descriptor)? as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// This process's own node behind the descriptor.
pub fn own_node(descriptor: RawFd) -> Outcome<Arc<Uverbs>> {
    let _alone = taking_over();
    let old = find::<Uverbs>(descriptor).ok_or(Errno::EBADF)?;
    if old.context.nic.check_owner().is_ok() {
        return Ok(old);
    }
    let new = Arc::new(Uverbs::start(old.context.device, Some(&old.context))?);
    let context = &new.context;
    remap(&old.context.pages, &context.pages)?;
    // A daemon may have closed that one, and reused its number.
    if let Some(&shown) = context.async_fd.get()
        && find::<AsyncEvents>(shown).is_some_and(|events| events.are_of(&old.context))
    {
        nodes::renew(shown, context.nic.events().as_fd(), Arc::new(AsyncEvents::of(context)))?;
    }
    nodes::renew(descriptor, context.pages.as_fd(), new.clone())?;
    Ok(new)
}

/// Maps `new` wherever `old` is mapped.
fn remap(old: &File, new: &File) -> Outcome {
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
        if mapped == MAP_FAILED {
            return Err(Errno::last().into());
        }
    }
    Ok(())
}
