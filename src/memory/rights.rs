//! Asks the kernel how this process's pages are protected, touching none of them.

use nix::libc;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

/// `struct procmap_query`, whose other fields are outputs that are not wanted.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    wanted: u64,
    address: u64,
    start: u64,
    end: u64,
    rest: [u64; 8],
}

const PROCMAP_QUERY: u64 = 0xc068_6611;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
static_assertions::const_assert_eq!(size_of::<Query>(), 0x68);

/// Whether every mapping in `range` can be read or, if `writable`, written.
pub fn allow(range: Range<u64>, writable: bool) -> io::Result<bool> {
    let maps = File::open("/proc/self/maps")?;
    let (mut address, wanted) = (range.start, if writable { WRITABLE } else { READABLE });
    while address < range.end {
        let mut query =
            Query { size: size_of::<Query>() as u64, wanted, address, ..Query::default() };
        // SAFETY: the kernel writes only within the structure, since it names no buffers.
        match nix::Error::result(unsafe {
            libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query)
        }) {
            Ok(_) => address = query.end,
            Err(nix::Error::ENOENT) => return Ok(false),
            // Before Linux 6.11 there is only the text, which takes far longer.
            Err(_) => return text_allows(BufReader::new(maps), range, writable),
        }
    }
    Ok(true)
}

fn text_allows(maps: impl BufRead, range: Range<u64>, writable: bool) -> io::Result<bool> {
    for line in maps.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16));
        let (Some(Ok(start)), Some(Ok(end))) = (fields.next(), fields.next()) else { continue };
        let rights = line.split(' ').nth(1).unwrap_or_default();
        if start >= range.end {
            break;
        }
        if end > range.start && !rights.contains(if writable { 'w' } else { 'r' }) {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernel_and_its_text_agree_on_rights() {
        static CONSTANT: [u8; 64] = [1; 64];
        let heap = vec![0_u8; 64];
        let range = |bytes: &[u8]| bytes.as_ptr() as u64..bytes.as_ptr() as u64 + 64;
        for (bytes, writable, right) in
            [(&CONSTANT[..], false, true), (&CONSTANT, true, false), (&heap, true, true)]
        {
            let text = std::fs::read("/proc/self/maps").unwrap();
            assert_eq!(super::allow(range(bytes), writable).unwrap(), right);
            assert_eq!(super::text_allows(&text[..], range(bytes), writable).unwrap(), right);
        }
    }
}
