//! One command: its header, its request, and the place for its reply.
#![allow(unsafe_code)]

use super::abi::{ExtendedHeader, Header};
use crate::device::failure::{Result, require};
use bnxt_re_backend::RawRange;
use bnxt_re_os::{Registered, Span, Words};
use nix::errno::Errno;
use std::ptr::NonNull;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `IB_USER_VERBS_CMD_FLAG_EXTENDED`: the command has an [`ExtendedHeader`].
pub const EXTENDED: u32 = 1 << 31;

pub struct Command<'a> {
    pub number: u32,
    /// The part of the request that has not been parsed yet.
    rest: &'a [u8],
    /// Empty if the command takes no reply.
    reply: Registered,
}

impl<'a> Command<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut command = Self { number: 0, rest: bytes, reply: memory(0, 0)? };
        let header: Header = command.take()?;
        let (sent, room) = (u64::from(header.in_words), u64::from(header.out_words));
        let (length, address, room) = if header.command & EXTENDED != 0 {
            let extended: ExtendedHeader = command.take()?;
            let sent = sent + u64::from(extended.provider_in_words);
            let room = room + u64::from(extended.provider_out_words);
            (size_of::<(Header, ExtendedHeader)>() as u64 + 8 * sent, extended.response, 8 * room)
        } else {
            (4 * sent, if room == 0 { 0 } else { command.take()? }, 4 * room)
        };
        require(length == bytes.len() as u64, Errno::EINVAL.into())?;
        let reply = memory(address, room)?;
        // Probes the reply buffer, so that EFAULT comes before the command has any effect.
        let mut present = vec![0; room as usize];
        let present = Span::from(&mut present[..]);
        copy(present, reply.span()).and_then(|()| copy(reply.span(), present))?;
        Ok(Self { number: header.command, reply, ..command })
    }

    /// The next part of the request.
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let value;
        (value, self.rest) = T::read_from_prefix(self.rest).map_err(|_| Errno::ENOSPC)?;
        Ok(value)
    }

    /// The provider's part of the request. Fields that an older one does not send are zero.
    pub fn provider_part<T: FromBytes + IntoBytes>(&self) -> T {
        let mut value = T::new_zeroed();
        let length = self.rest.len().min(size_of::<T>());
        value.as_mut_bytes()[..length].copy_from_slice(&self.rest[..length]);
        value
    }

    /// The size of the reply buffer.
    pub fn room(&self) -> usize {
        self.reply.span().len()
    }

    /// Writes the generic reply and then the driver-specific one, truncated or padded to the
    /// buffer.
    pub fn reply(
        &self,
        generic: impl IntoBytes + Immutable,
        provider: impl IntoBytes + Immutable,
    ) -> Result {
        let mut bytes = [generic.as_bytes(), provider.as_bytes()].concat();
        bytes.resize(self.room(), 0);
        copy(self.reply.span(), Span::from(&mut bytes[..]))
    }
}

fn copy(to: Span<'_>, from: Span<'_>) -> Result {
    Ok(to.try_copy_from(from).map_err(|_| Errno::EFAULT)?)
}

/// The range at an address that a command gives.
pub fn range(address: u64, length: u64) -> RawRange {
    // SAFETY: the program lends the range to the device, as it would to a kernel, and no Rust
    // reference covers it.
    unsafe { RawRange::new(address, length) }
}

/// The memory at an address that a command gives.
pub fn memory(address: u64, length: u64) -> std::io::Result<Registered> {
    range(address, length).into_registered()
}

/// The ring that the provider has allocated at an address.
pub fn ring(address: u64, words: usize) -> Result<Words> {
    memory(address, 8 * words as u64)?.check_rights(true)?;
    let base = NonNull::new(address as *mut u64).filter(|base| base.is_aligned());
    // SAFETY: the ring is writable, and the provider frees it only after destroying or resizing its
    // queue.
    Ok(unsafe { Words::foreign(base.ok_or(Errno::EINVAL)?, words) })
}
