//! Lists this process's mappings, without touching them and without allocating.

use crate::process::raw_syscall::{RawFile, raw_syscall};
use nix::errno::Errno;
use nix::libc;
use std::ops::Range;

/// `struct procmap_query`. The trailing fields, which ask for names, stay zero.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: usize,
    query_flags: u64,
    address: usize,
    start: usize,
    end: usize,
    flags: u64,
    page_size: usize,
    offset: usize,
    inode: u64,
    device: [u32; 2],
    rest: [u64; 3],
}

const PROCMAP_QUERY: usize = 0xc068_6611;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const SHARED: u64 = 8;
const COVERING_OR_NEXT: u64 = 0x10;
static_assertions::const_assert_eq!(size_of::<Query>(), 0x68);

/// One virtual memory area (VMA).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    /// Its addresses.
    pub range: Range<usize>,
    /// Whether it has `PROT_READ`.
    pub is_readable: bool,
    /// Whether it has `PROT_WRITE`.
    pub is_writable: bool,
    /// Whether it is `MAP_SHARED`.
    pub is_shared: bool,
    /// Its offset in the mapped file.
    pub offset: usize,
    /// The file's inode number, or zero.
    pub inode: u64,
    /// The major and minor number of the file's device, or zeros for anonymous memory.
    pub device: [u32; 2],
}

/// The mappings that end above an address, in ascending order.
pub struct Mappings {
    file: RawFile,
    address: usize,
    /// Before Linux 6.11 there is no `PROCMAP_QUERY`, so the much slower text is parsed.
    reads_text: bool,
    text: [u8; 1024],
    unread: Range<usize>,
}

impl Mappings {
    /// Starts at the first mapping that ends above `address`.
    pub fn from(address: usize) -> Result<Self, Errno> {
        // `/proc/self` shows no memory once the main thread has ended.
        let file = RawFile::open(c"/proc/thread-self/maps", libc::O_RDONLY)?;
        Ok(Self { file, address, reads_text: false, text: [0; _], unread: 0..0 })
    }

    fn query(&self) -> Result<Mapping, Errno> {
        let (size, address) = (size_of::<Query>(), self.address);
        let mut query = Query { size, query_flags: COVERING_OR_NEXT, address, ..Query::default() };
        let arguments = [self.file.descriptor(), PROCMAP_QUERY, &raw mut query as usize];
        // SAFETY: the kernel writes only within the structure, since it names no buffers.
        unsafe { raw_syscall(libc::SYS_ioctl, arguments) }?;
        Ok(Mapping {
            range: query.start..query.end,
            is_readable: query.flags & READABLE != 0,
            is_writable: query.flags & WRITABLE != 0,
            is_shared: query.flags & SHARED != 0,
            offset: query.offset,
            inode: query.inode,
            device: query.device,
        })
    }

    fn next_line(&mut self) -> Option<Mapping> {
        // Long enough for every field but the path.
        let (mut line, mut len) = ([0; 96], 0);
        loop {
            if self.unread.is_empty() {
                self.unread = 0..self.file.read(&mut self.text).ok()?;
            }
            match self.text[self.unread.next()?] {
                b'\n' => return parse(&line[..len]),
                byte if len < line.len() => (line[len], len) = (byte, len + 1),
                _ => {}
            }
        }
    }
}

/// Reads `start-end rights offset device inode`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.utf8_chunks().next()?.valid().split(' ');
    let hex = |field| usize::from_str_radix(field, 16).ok();
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    let (offset, (major, minor)) = (hex(fields.next()?)?, fields.next()?.split_once(':')?);
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        is_readable: rights.contains('r'),
        is_writable: rights.contains('w'),
        is_shared: rights.contains('s'),
        offset,
        inode: fields.next()?.parse().ok()?,
        device: [hex(major)? as u32, hex(minor)? as u32],
    })
}

impl Iterator for Mappings {
    type Item = Mapping;

    fn next(&mut self) -> Option<Mapping> {
        loop {
            let mapping = match (!self.reads_text).then(|| self.query()) {
                None => self.next_line()?,
                Some(Ok(mapping)) => mapping,
                Some(Err(Errno::ENOENT)) => return None,
                Some(Err(_)) => {
                    self.reads_text = true;
                    continue;
                }
            };
            if mapping.range.end > self.address {
                self.address = mapping.range.end;
                return Some(mapping);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Mappings;
    use crate::SharedMemory;

    #[test]
    fn the_kernel_and_its_text_agree() {
        static CONSTANT: [u8; 64] = [1; 64];
        let (stack, shared) = ([0_u8; 64], SharedMemory::allocate(64).unwrap());
        for (address, is_writable, is_shared) in [
            (CONSTANT.as_ptr().addr(), false, false),
            (stack.as_ptr().addr(), true, false),
            (shared.span().address(), true, true),
        ] {
            let [queried, read] = [false, true].map(|reads_text| {
                Mappings { reads_text, ..Mappings::from(address).unwrap() }.next().unwrap()
            });
            for mapping in [&queried, &read] {
                assert!(mapping.range.contains(&address) && mapping.is_readable);
                assert_eq!((mapping.is_writable, mapping.is_shared), (is_writable, is_shared));
            }
            assert_eq!((queried.inode, queried.offset), (read.inode, read.offset));
            assert_eq!(queried.device, read.device);
        }
    }
}
