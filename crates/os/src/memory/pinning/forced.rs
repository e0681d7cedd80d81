//! Access to pages that the program has protected. A real NIC's DMA ignores `mprotect`.

use super::PAGE;
use super::pages::{unmap, unprotect};
use crate::memory::guarded::{Atomic, Fault};
use crate::memory::span::Span;
use crate::memory::transfer::{Transfer, Transferred};
use crate::process::raw_syscall::{RawFile, raw_syscall};
use nix::libc;

/// # Safety
/// The bytes must be registered, and the table locked: no other thread can then write to private
/// pages that are protected, so an atomic on them may take two steps.
pub unsafe fn transfer(address: usize, transfer: Transfer<'_>) -> Transferred {
    // SAFETY: the caller's promise.
    unsafe { through_proc(address, transfer).or_else(|_| through_alias(address, transfer)) }
}

/// Uses `/proc/thread-self/mem`, which can read any page and write to a private one.
///
/// # Safety
/// As for [`transfer`], unless it only reads.
pub unsafe fn through_proc(address: usize, transfer: Transfer<'_>) -> Transferred {
    let memory = RawFile::open(c"/proc/thread-self/mem", libc::O_RDWR).map_err(|_| Fault)?;
    let copy = |call, mut span: Span<'_>, mut address| {
        while !span.is_empty() {
            // SAFETY: the caller's promise, and a span's bytes may change at any time.
            match unsafe {
                raw_syscall(call, [memory.descriptor(), span.address(), span.len(), address])
            } {
                Ok(count @ 1..) => (span, address) = (span.split(count).1, address + count),
                _ => return Err(Fault),
            }
        }
        Ok(Some(0))
    };
    match transfer {
        Transfer::Read(into) => copy(libc::SYS_pread64, into, address),
        Transfer::Write(from) => copy(libc::SYS_pwrite64, from, address),
        Transfer::OrderedWrite(from) => {
            // SAFETY: only its length is used.
            let body = unsafe { Span::from_raw(address as *mut u8, from.len()) }.split_tail().0;
            let (body, tail) = from.split(body.len());
            copy(libc::SYS_pwrite64, body, address)?;
            copy(libc::SYS_pwrite64, tail, address + body.len())
        }
        Transfer::Atomic(operation) => {
            let mut word = [0; 8];
            copy(libc::SYS_pread64, Span::from(&mut word[..]), address)?;
            let before = u64::from_ne_bytes(word);
            let after = match operation {
                Atomic::Add(addend) => before.wrapping_add(addend),
                Atomic::Swap { expected, new } if before == expected => new,
                Atomic::Swap { .. } => before,
            };
            copy(libc::SYS_pwrite64, Span::from(&mut after.to_ne_bytes()[..]), address)?;
            Ok(Some(before))
        }
    }
}

/// Maps each shared page a second time, with all the rights that its file allows.
///
/// # Safety
/// The bytes must be registered.
unsafe fn through_alias(address: usize, transfer: Transfer<'_>) -> Transferred {
    let (mut address, mut rest, mut result) = (address, Some(transfer), None);
    // The next page may belong to another mapping.
    while let Some(transfer) = rest {
        let (lead, flags) = (address % PAGE, libc::MREMAP_MAYMOVE as usize);
        let part;
        (part, rest) = transfer.split(PAGE - lead);
        // SAFETY: the caller's promise, and the new mapping is ours alone.
        unsafe {
            let alias = raw_syscall(libc::SYS_mremap, [address - lead, 0, PAGE, flags]);
            let alias = alias.map_err(|_| Fault)?;
            unprotect(alias, PAGE);
            let done = part.on(Span::from_raw((alias + lead) as *mut u8, part.len()));
            unmap(alias, PAGE);
            result = done?;
        }
        address += part.len();
    }
    Ok(result)
}
