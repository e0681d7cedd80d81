//! Measures and limits this process. Use it only in a peer, since tests share their process.

use crate::peer::*;
use crate::support::procfs;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::fs::File;

/// Relays between two peers until they exit. Each must send one value and then receive one.
pub fn relay(mut ends: [Peer; 2]) {
    let hear = |end: &mut Peer| end.listen::<serde_json::Value>();
    while let [Some(first), Some(second)] = ends.each_mut().map(hear) {
        ends[0].tell(second);
        ends[1].tell(first);
    }
    ends.map(Peer::finish);
}

/// A size from `/proc/self/status`, in bytes.
pub fn bytes(field: &str) -> u64 {
    procfs::status("self", field) << 10
}

pub fn open_descriptors() -> usize {
    procfs::descriptors("self").len()
}

/// A lowered resource limit, until it is dropped.
pub struct Cap {
    resource: Resource,
    before: (u64, u64),
    _filling: Vec<File>,
}

impl Cap {
    pub fn at(resource: Resource, most: u64) -> Self {
        let before = getrlimit(resource).unwrap();
        setrlimit(resource, most, before.1).unwrap();
        Self { resource, before, _filling: Vec::new() }
    }

    /// Leaves this many descriptors free.
    pub fn descriptors(free: u64) -> Self {
        let mut cap = Self::at(Resource::RLIMIT_NOFILE, 256);
        cap._filling = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        cap._filling.truncate(cap._filling.len() - free as usize);
        cap
    }

    /// Leaves this many bytes of address space free.
    pub fn memory(free: u64) -> Self {
        Self::at(Resource::RLIMIT_AS, bytes("VmSize") + free)
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        setrlimit(self.resource, self.before.0, self.before.1).unwrap();
    }
}
