//! Asks the kernel whether it would pin a range of this process's pages, without pinning any.

use super::page_size;
use nix::errno::Errno;
use nix::libc;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Why `pin_user_pages` would fail with `EFAULT`. Each reads as a remark on a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unpinnable {
    /// There is a hole, or a page is protected.
    #[error("not all mapped with the rights asked for")]
    Rights,
    /// A mapping is longer than its file.
    #[error("which go past the end of the file that is mapped there")]
    PastEndOfFile,
    /// The kernel keeps no ordinary pages for it.
    #[error("which are a device's memory, or secret memory")]
    NotPages,
    /// A device's writes would bypass the file system's tracking of dirty pages.
    #[error(
        "a shared mapping of a file on disk, for writing (use a file in /dev/shm, a memfd, \
         MAP_PRIVATE or read-only rights)"
    )]
    WritableDiskFile,
}

/// `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size_and_offset: [u64; 2],
    inode: u64,
    device: [u32; 2],
    name_and_build_id: [u64; 3],
}

const PROCMAP_QUERY: u64 = 0xc068_6611;
const COVERING_OR_NEXT: u64 = 0x10;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const SHARED: u64 = 8;
static_assertions::const_assert_eq!(size_of::<Query>(), 0x68);

#[derive(Debug, PartialEq, Eq)]
struct Mapping {
    range: Range<u64>,
    flags: u64,
    /// The major and minor numbers of its file's file system, if it has a file.
    file_system: Option<[u32; 2]>,
}

/// The mappings that overlap `range`, in order.
fn mappings(range: &Range<u64>) -> io::Result<Vec<Mapping>> {
    let maps = File::open("/proc/thread-self/maps")?;
    let (mut found, mut address) = (Vec::new(), range.start);
    while address < range.end {
        let size = size_of::<Query>() as u64;
        let mut query = Query { size, query_flags: COVERING_OR_NEXT, address, ..Query::default() };
        // SAFETY: the kernel writes only within the structure, since it names no buffers.
        match Errno::result(unsafe {
            libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query)
        }) {
            Ok(_) if query.start < range.end => address = query.end,
            Ok(_) | Err(Errno::ENOENT) => break,
            // Before Linux 6.11 there is only the text, which takes far longer.
            Err(_) => return mappings_in_text(BufReader::new(maps), range),
        }
        found.push(Mapping {
            range: query.start..query.end,
            flags: query.flags & (READABLE | WRITABLE | SHARED),
            // A System V segment's inode number is its id, which may be 0.
            file_system: Some(query.device).filter(|&device| device != [0, 0]),
        });
    }
    Ok(found)
}

fn mappings_in_text(maps: impl BufRead, range: &Range<u64>) -> io::Result<Vec<Mapping>> {
    let pair = |text: &str, separator| {
        let (first, second) = text.split_once(separator)?;
        Some([u64::from_str_radix(first, 16).ok()?, u64::from_str_radix(second, 16).ok()?])
    };
    let parse = |line: &str| {
        let mut fields = line.split(' ');
        let ([start, end], rights) = (pair(fields.next()?, '-')?, fields.next()?);
        let device = pair(fields.nth(1)?, ':')?.map(|number| number as u32);
        let flag = |letter, flag| if rights.contains(letter) { flag } else { 0 };
        let flags = flag('r', READABLE) | flag('w', WRITABLE) | flag('s', SHARED);
        let file_system = Some(device).filter(|&device| device != [0, 0]);
        Some(Mapping { range: start..end, flags, file_system })
    };
    let mut found = Vec::new();
    for line in maps.split(b'\n') {
        match parse(&String::from_utf8_lossy(&line?)) {
            Some(mapping) if mapping.range.start >= range.end => break,
            mapping => found.extend(mapping.filter(|mapping| mapping.range.end > range.start)),
        }
    }
    Ok(found)
}

/// Has the kernel map the page at `address` for reading. Where a load would raise `SIGBUS`, this
/// gives an error.
fn fault_in(address: u64) -> Result<(), Errno> {
    let page = address - address % page_size() as u64;
    // SAFETY: this advice changes no byte and no mapping.
    let result =
        unsafe { libc::syscall(libc::SYS_madvise, page, 1_usize, libc::MADV_POPULATE_READ) };
    Errno::result(result).map(drop)
}

/// Checks a file's mapping by the last byte that is wanted of it.
fn check_last_byte(address: u64) -> Result<(), Unpinnable> {
    static ORDINARY: u8 = 0;
    match fault_in(address) {
        Err(Errno::EFAULT) => Err(Unpinnable::PastEndOfFile),
        // Before Linux 5.14 the advice itself is refused, and the first access finds out instead.
        Err(Errno::EINVAL) if fault_in(&raw const ORDINARY as u64).is_ok() => {
            Err(Unpinnable::NotPages)
        }
        _ => Ok(()),
    }
}

/// Whether a file system writes its files' pages back. The kernel's own mounts, which hold memfds
/// and shared anonymous memory, do not, and are not listed.
fn writes_back([major, minor]: [u32; 2]) -> bool {
    const IN_MEMORY: [&str; 5] = ["tmpfs", "hugetlbfs", "ramfs", "devtmpfs", "rootfs"];
    /// The minor number last found to be in memory, since the list of mounts is slow to read.
    static LAST_IN_MEMORY: AtomicU32 = AtomicU32::new(0);
    if major != 0 || minor == LAST_IN_MEMORY.load(Relaxed) {
        return major != 0;
    }
    let mounts = std::fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    let (mounts, device) = (String::from_utf8_lossy(&mounts), format!("0:{minor}"));
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device));
    let kind = mount.and_then(|line| line.split_once(" - ")?.1.split(' ').next());
    let is_in_memory = kind.is_none_or(|kind| IN_MEMORY.contains(&kind));
    if is_in_memory {
        LAST_IN_MEMORY.store(minor, Relaxed);
    }
    !is_in_memory
}

/// Checks that every page of `range` can be read or, if `writable`, written.
fn check_access(
    mappings: &[Mapping],
    range: &Range<u64>,
    writable: bool,
) -> Result<(), Unpinnable> {
    let (mut covered, wanted) = (range.start, if writable { WRITABLE } else { READABLE });
    for mapping in mappings {
        if mapping.range.start > covered || mapping.flags & wanted == 0 {
            return Err(Unpinnable::Rights);
        }
        covered = mapping.range.end.min(range.end);
        if mapping.file_system.is_some() && mapping.flags & READABLE != 0 {
            check_last_byte(covered - 1)?;
        }
    }
    if covered < range.end { Err(Unpinnable::Rights) } else { Ok(()) }
}

/// Checks `range` as a long-term pin would. Only the last page of each mapped file is touched.
/// Where `/proc` is hidden, all passes.
pub fn check_pinnable(range: Range<u64>, writable: bool) -> Result<(), Unpinnable> {
    let Ok(mappings) = mappings(&range) else { return Ok(()) };
    check_access(&mappings, &range, writable)?;
    let shared = mappings.iter().filter(|mapping| writable && mapping.flags & SHARED != 0);
    match shared.filter_map(|mapping| mapping.file_system).any(writes_back) {
        true => Err(Unpinnable::WritableDiskFile),
        false => Ok(()),
    }
}
