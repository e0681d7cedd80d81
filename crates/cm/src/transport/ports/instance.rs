//! An instance's locks on the file `ports`. The kernel releases them when the process dies, and no
//! lock is ever waited for.

use bnxt_re_emulator::fabric::{RangeLock, conflicting_lock, try_lock_range};
use bnxt_re_os::CloseOnFork;
use nix::errno::Errno;
use std::fs::File;
use std::io;
use std::ops::Range;

/// The version of the file `ports` and of the frames between instances.
pub const FORMAT: u32 = 5;
pub const INSTANCE_BITS: u32 = 15;

/// A byte for each instance number, locked while the instance has records in the table.
const RECORDS_AT: u64 = 0;
/// A shared lock whose length gives the format. Formats below 4 lock one byte of this range
/// exclusively, so they and the later formats exclude each other too.
const FORMAT_AT: u64 = 1 << 62;
/// A byte for each instance number, locked while the number is taken.
const NUMBERS_AT: u64 = FORMAT_AT + (1 << 32);

fn byte(base: u64, number: u16) -> Range<u64> {
    let at = base + u64::from(number);
    at..at + 1
}

fn format_range(format: u32) -> Range<u64> {
    FORMAT_AT..FORMAT_AT + (1 << INSTANCE_BITS) + u64::from(format)
}

#[derive(Debug)]
pub struct Instance {
    file: CloseOnFork<File>,
    pub number: u16,
}

impl Instance {
    /// Takes the lowest free number. Fails if a live instance has another format.
    pub fn open(file: CloseOnFork<File>, format: u32) -> io::Result<Self> {
        let ours = format_range(format);
        if !try_lock_range(&file, RangeLock::Shared, ours.clone())?
            || conflicting_lock(&file, ours.clone())?.is_some_and(|theirs| theirs != ours)
        {
            return Err(io::Error::other(
                "a process there has another rdma_cm format; use one version of bnxt-re, or \
                 separate fabrics",
            ));
        }
        for number in 1..1 << INSTANCE_BITS {
            if try_lock_range(&file, RangeLock::Exclusive, byte(NUMBERS_AT, number))? {
                return Ok(Self { file, number });
            }
        }
        Err(Errno::EUSERS.into())
    }

    /// Tells other instances whether the records with this number are valid.
    pub fn set_has_records(&self, has_records: bool) -> nix::Result<()> {
        let kind = if has_records { RangeLock::Shared } else { RangeLock::Unlocked };
        let is_set = try_lock_range(&self.file, kind, byte(RECORDS_AT, self.number))?;
        is_set.then_some(()).ok_or(Errno::ENOLCK)
    }

    /// Whether another instance's records are valid. Those of a dead process are not.
    pub fn has_records(&self, other: u16) -> nix::Result<bool> {
        Ok(conflicting_lock(&self.file, byte(RECORDS_AT, other))?.is_some())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use bnxt_re_emulator::fabric::Fabric;

    #[test]
    fn formats_refuse_each_other() {
        let fabric = Fabric::private().unwrap();
        let file = || CloseOnFork::open(|| fabric.open_file("ports")).unwrap();
        for (first, second) in [(FORMAT, FORMAT + 1), (FORMAT + 1, FORMAT)] {
            let _live = [first; 2].map(|format| Instance::open(file(), format).unwrap());
            let error = Instance::open(file(), second).unwrap_err();
            assert!(error.to_string().contains("another rdma_cm format"), "{error}");
        }

        let format_3 = file();
        let take = |number| {
            try_lock_range(&format_3, RangeLock::Exclusive, byte(1 << 62, number)).unwrap()
        };
        let live = Instance::open(file(), FORMAT).unwrap();
        assert!(!(1..1 << 15).any(take));
        drop(live);
        assert!(take(1));
        assert!(Instance::open(file(), FORMAT).is_err());
    }
}
