//! Memory that another process can map: sealed memfds.

use super::{Registered, sync};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// A memfd of `len` zeroed bytes whose size nobody can change.
pub fn sealed_file(name: &str, len: usize) -> io::Result<File> {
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
    MmapOptions::new().map_raw(file)
}

/// Memory that the device allocated, which peers on this host reach without its owner's help.
#[derive(Debug)]
pub struct SharedMemory {
    file: sync::Mutex<Arc<File>>,
    mapping: MmapRaw,
}

impl SharedMemory {
    const NAME: &str = "bnxt-re-region";

    /// Allocates `len` zeroed bytes.
    pub fn allocate(len: usize) -> io::Result<Registered> {
        let file = sealed_file(Self::NAME, len.max(1))?;
        let mapping = map_sealed(&file)?;
        let base = mapping.as_mut_ptr();
        let memory = Self { file: sync::Mutex::new(Arc::new(file)), mapping };
        // SAFETY: the mapping is at least that long, and its file cannot shrink.
        Ok(unsafe { Registered::owned(base, len, Arc::new(memory)) })
    }

    /// Maps a peer's memory.
    pub(crate) fn attach(file: &File) -> io::Result<Registered> {
        let mapping = map_sealed(file)?;
        // SAFETY: the mapping is that long, and its file cannot shrink.
        Ok(unsafe { Registered::owned(mapping.as_mut_ptr(), mapping.len(), Arc::new(mapping)) })
    }

    /// The file for a peer to map.
    pub(crate) fn file(&self) -> Arc<File> {
        sync::lock(&self.file).clone()
    }

    /// Where the file is mapped here.
    pub(crate) fn address(&self) -> usize {
        self.mapping.as_ptr().addr()
    }

    /// Moves to a copy at the same address, and leaves the old pages to whoever has them mapped.
    pub(crate) fn leave_behind(&self) -> io::Result<()> {
        let mut file = sync::lock(&self.file);
        let len = NonZeroUsize::new(self.mapping.len()).expect("the mapping is not empty");
        let fresh = sealed_file(Self::NAME, len.get())?;
        let mut chunk = vec![0; 64 << 10];
        for at in (0..len.get()).step_by(chunk.len()) {
            let count = chunk.len().min(len.get() - at);
            file.read_exact_at(&mut chunk[..count], at as u64)?;
            // Pages that nobody has touched stay uncommitted.
            if chunk[..count].iter().any(|&byte| byte != 0) {
                fresh.write_all_at(&chunk[..count], at as u64)?;
            }
        }
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: this replaces exactly our own mapping, in one step, with one as valid.
        unsafe { mmap(NonZeroUsize::new(self.address()), len, rights, flags, &fresh, 0) }?;
        *file = Arc::new(fresh);
        Ok(())
    }
}
