//! Sealed memfds: shared memory that the sending process cannot shrink.

use crate::process::limits::{check_address_space, check_file_size};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io;

/// A memfd of `len` zeroed bytes whose size nobody can change.
pub fn sealed_file(name: &str, len: usize) -> io::Result<File> {
    check_file_size(len as u64)?;
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(len as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// Maps the whole of a memfd, unless its sender could shrink it and so make an access fault.
pub fn map_sealed(file: &File) -> io::Result<MmapRaw> {
    let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
    if !seals.contains(SealFlag::F_SEAL_SHRINK) {
        return Err(io::Error::other("the peer's memory is not sealed"));
    }
    let mapping = MmapOptions::new().map_raw(file)?;
    check_address_space(|| 0).map(|()| mapping)
}
