//! The resources that this process holds.
#![allow(unsafe_code)]

use crate::support::{PATIENCE, procfs};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, fs};

/// Counts heap bytes exactly, since resident memory would hide a leak of a few bytes a cycle.
struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: each call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

pub struct Usage {
    /// Descriptors, threads and mapped memfds, each by name.
    things: [Vec<String>; 3],
    pub heap_bytes: usize,
    pub resident_kib: usize,
    pub mapped_kib: usize,
}

impl Usage {
    pub fn now() -> Self {
        let heap_bytes = HEAP.0.load(Relaxed);
        let (descriptors, threads) = (procfs::descriptors("self"), procfs::threads("self"));
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let memfds = maps.lines().filter_map(|line| Some(line.split_once("/memfd:")?.1.into()));
        let [resident_kib, mapped_kib] =
            ["RssAnon", "VmSize"].map(|it| procfs::status("self", it) as usize);
        Self {
            things: [descriptors, threads, memfds.collect()],
            heap_bytes,
            resident_kib,
            mapped_kib,
        }
    }

    /// Waits until the process has no more descriptors, threads or memfds than in `self`. A peer's
    /// death takes a moment to notice, and a joined thread a moment to disappear.
    #[track_caller]
    pub fn await_release(&self) -> Self {
        let start = Instant::now();
        loop {
            let now = Self::now();
            if now.things.iter().zip(&self.things).all(|(now, before)| now.len() <= before.len()) {
                // Measure again: the heap was counted first, perhaps just before a peer's link was
                // freed.
                return Self::now();
            }
            assert!(start.elapsed() < PATIENCE / 2, "{:#?} became {:#?}", self.things, now.things);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [descriptors, threads, memfds] = self.things.each_ref().map(Vec::len);
        write!(f, "{descriptors} descriptors, {threads} threads, {memfds} mapped memfds, ")?;
        let Self { heap_bytes, resident_kib, mapped_kib, .. } = self;
        write!(f, "{heap_bytes} bytes of heap, {resident_kib} of {mapped_kib} KiB resident")
    }
}

/// The names in a fabric's directory.
pub fn files(fabric: &bnxt_re::Fabric) -> std::collections::BTreeSet<std::ffi::OsString> {
    fs::read_dir(fabric.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect()
}
