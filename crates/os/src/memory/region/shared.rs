//! Region memory that peers on this host can map.

use super::Registered;
use crate::memory::sealed::{map_sealed, sealed_file};
use crate::memory::{guarded::Atomic, span::Span};
use crate::{process::raw_syscall::raw_syscall, sync};
use memmap2::MmapRaw;
use nix::libc;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// A memfd and its mapping. A peer that maps it accesses the region without the owner's help.
#[derive(Debug)]
pub struct SharedMemory {
    /// `None` once the mapping has been made private.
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

    /// The address of this process's mapping.
    pub fn address(&self) -> usize {
        self.mapping.as_ptr().addr()
    }

    /// Remaps the memory privately for good, and copies the pages of `parts`, so that a peer that
    /// is still accessing those keeps only the old pages. The kernel does the copy-on-write, so no
    /// other thread's store is lost. Does nothing if `parts` is empty.
    ///
    /// # Panics
    /// If a part lies outside this memory.
    pub fn make_private(&self, parts: &[Span<'_>]) -> io::Result<()> {
        const SMALLEST_PAGE: usize = 4096;
        let mut shared = sync::lock(&self.file);
        let Some(file) = shared.as_ref().filter(|_| !parts.is_empty()) else { return Ok(()) };
        let (start, len) = (self.address(), self.mapping.len());
        let rights = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let flags = (libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE) as usize;
        // Bypass the pinning hooks: other regions on this memory must follow the new pages.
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
                // A private page tracks its file until the first store. Without `black_box`, the
                // compiler could turn adding zero into a load.
                let _ = word.apply(Atomic::Add(std::hint::black_box(0)));
            }
        }
        Ok(())
    }
}
