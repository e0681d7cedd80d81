//! Memory that another process can map: sealed memfds.

use super::{Atomic, Registered, Span, check_file_size, check_room, raw_syscall, sync};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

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
    check_room(|| 0).map(|()| mapping)
}

/// Memory that the device allocated, which peers on this host reach without its owner's help.
#[derive(Debug)]
pub struct SharedMemory {
    /// None once the mapping has been made private.
    file: sync::Mutex<Option<Arc<File>>>,
    mapping: MmapRaw,
}

impl SharedMemory {
    const NAME: &str = "bnxt-re-region";

    /// Allocates `len` zeroed bytes.
    pub fn allocate(len: usize) -> io::Result<Registered> {
        let file = sealed_file(Self::NAME, len.max(1))?;
        let mapping = map_sealed(&file)?;
        let base = mapping.as_mut_ptr();
        let memory = Self { file: sync::Mutex::new(Some(Arc::new(file))), mapping };
        // SAFETY: the mapping is at least that long, and its file cannot shrink.
        Ok(unsafe { Registered::owned(base, len, Arc::new(memory)) })
    }

    /// Maps a peer's memory.
    pub fn attach(file: &File) -> io::Result<Registered> {
        let mapping = map_sealed(file)?;
        // SAFETY: the mapping is that long, and its file cannot shrink.
        Ok(unsafe { Registered::owned(mapping.as_mut_ptr(), mapping.len(), Arc::new(mapping)) })
    }

    /// The file for a peer to map, unless the memory has been made private.
    pub fn file(&self) -> Option<Arc<File>> {
        sync::lock(&self.file).clone()
    }

    /// Where the file is mapped here.
    pub fn address(&self) -> usize {
        self.mapping.as_ptr().addr()
    }

    /// Makes the memory private for good, and leaves the old pages of `parts` to the peers that
    /// are still in them. The kernel copies each page, so no other thread's store is lost.
    pub fn make_private(&self, parts: &[Span<'_>]) -> io::Result<()> {
        const SMALLEST_PAGE: usize = 4096;
        let mut shared = sync::lock(&self.file);
        let Some(file) = shared.as_ref().filter(|_| !parts.is_empty()) else { return Ok(()) };
        let (start, len) = (self.address(), self.mapping.len());
        let rights = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE) as usize;
        // It passes every hook by, since other regions on this memory must move with it.
        // SAFETY: this replaces exactly our own mapping, in one step, with one of the same bytes.
        unsafe {
            raw_syscall(libc::SYS_mmap, [start, len, rights, flags, file.as_raw_fd() as usize])
        }?;
        *shared = None;
        for part in parts {
            let first = part.address() / SMALLEST_PAGE * SMALLEST_PAGE;
            for page in (first..part.address() + part.len()).step_by(SMALLEST_PAGE) {
                assert!((start..start + len).contains(&page));
                let word = self.mapping.as_mut_ptr().with_addr(page);
                // SAFETY: the mapping has the whole of each page that it has any of.
                let word = unsafe { Span::from_raw(word, 8) };
                // A private page follows its file until the first store to it. A compiler that saw
                // the zero could make this a load.
                let _ = word.apply(Atomic::Add(std::hint::black_box(0)));
            }
        }
        Ok(())
    }
}
