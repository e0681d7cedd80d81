//! Regions and windows for requests to name, and canaries that detect a stray write.

use crate::input::Input;
use bnxt_re::{Access, Key, PdId, Sge, WindowType};
use bnxt_re_backend::{Backend, RegionMemory};
use bnxt_re_emulator::Nic;
use bnxt_re_os::{Registered, SharedMemory, Span};

const LARGE: usize = 72 << 10;
const SMALL: usize = 4352;
const MARGIN: usize = 256;
static CANARY: [u8; LARGE] = [0xc5; LARGE];

/// Region indices, repeated in proportion to how often each is chosen.
const FAVOURED: [usize; 16] = [0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 4, 5, 6, 7];

struct Region {
    key: Key,
    start: u64,
    access: Access,
    whole: Registered,
    /// Canary bytes on each side.
    margin: usize,
    registered: bool,
    /// Whether the device may have had a right to write to it.
    writable: bool,
}

impl Region {
    fn inside(&self) -> Span<'_> {
        let rest = self.whole.span().split(self.margin).1;
        rest.split(rest.len() - self.margin).0
    }

    fn check(&self) {
        let (front, rest) = self.whole.span().split(self.margin);
        let (inside, back) = rest.split(self.inside().len());
        for span in [front, back].into_iter().chain((!self.writable).then_some(inside)) {
            let mut bytes = vec![0; span.len()];
            Span::from(&mut bytes[..]).copy_from(span);
            assert!(bytes == CANARY[..span.len()], "a stray write near {:#x}", self.start);
        }
    }
}

fn paint(span: Span<'_>) {
    span.copy_from_slice(&CANARY[..span.len()]);
}

/// A window, and where its last bind meant to put it.
pub struct Window {
    pub key: Key,
    pub kind: WindowType,
    pub start: u64,
    pub length: u64,
}

pub struct Memory {
    regions: Vec<Region>,
    pub windows: [Window; 2],
}

impl Memory {
    pub fn new(nic: &Nic, pd: PdId, other_pd: PdId) -> Self {
        let heap = |len| Registered::from_vec(vec![0; len]);
        let shared = |len| SharedMemory::allocate(len).unwrap();
        let (all, read_only) = (Access::all(), Access::REMOTE_READ | Access::WINDOW_BIND);
        let plans = [
            (heap(LARGE), MARGIN, pd, all),
            (shared(LARGE), MARGIN, pd, all),
            // With no margin, the sanitizer sees stray reads too.
            (heap(SMALL), 0, pd, all),
            (heap(SMALL), MARGIN, pd, read_only),
            (shared(SMALL), MARGIN, pd, read_only),
            (heap(SMALL), MARGIN, other_pd, all),
            (shared(SMALL), MARGIN, other_pd, all),
            (heap(SMALL), MARGIN, pd, Access::LOCAL_WRITE | Access::REMOTE_READ),
        ];
        let regions = (1..).zip(plans).map(|(number, (whole, margin, owner, access))| {
            let (start, len) = (number << 32, whole.span().len() - 2 * margin);
            let memory = RegionMemory::Owned(whole.part(margin, len).unwrap());
            let key = nic.reg_mr(owner, memory, start, access.into()).unwrap();
            let writable = owner == pd && access == all;
            paint(whole.span().split(margin).0);
            paint(whole.span().split(if writable { margin + len } else { margin }).1);
            Region { key, start, access, whole, margin, registered: true, writable }
        });
        let window =
            |kind| Window { key: nic.alloc_mw(pd, kind).unwrap(), kind, start: 0, length: 0 };
        Self { regions: regions.collect(), windows: [WindowType::One, WindowType::Two].map(window) }
    }

    /// A key and an address for a peer's request of `length` bytes.
    pub fn remote(&self, length: u32, input: &mut Input) -> (Key, u64) {
        let (key, start, size) = match input.below(20) {
            choice @ ..16 => {
                let region = &self.regions[FAVOURED[choice]];
                (region.key, region.start, region.inside().len() as u64)
            }
            choice => {
                let window = &self.windows[choice % 2];
                (window.key, window.start, window.length)
            }
        };
        let last = size.saturating_sub(length.into());
        let offset = match input.below(16) {
            0..6 => 0,
            6..9 => last,
            9..12 => u64::from(input.any::<u16>()).min(last) & !7,
            12..14 => u64::from(input.any::<u16>()).min(last),
            14 => last + 1 + input.below(16) as u64,
            _ => !(input.below(16) as u64),
        };
        (Key(input.mostly(key.0)), input.mostly(start.wrapping_add(offset)))
    }

    /// A scatter entry for one of the program's own requests.
    pub fn local(&mut self, length: u32, input: &mut Input) -> Sge {
        let (key, address) = self.remote(length, input);
        self.expose(Some(key));
        Sge::new(address, key.0, length)
    }

    /// Notes that a WQE may name this key as a local one, or any key.
    pub fn expose(&mut self, key: Option<Key>) {
        for region in &mut self.regions {
            let closed_to_peers = region.access == Access::LOCAL_WRITE | Access::REMOTE_READ;
            region.writable |=
                closed_to_peers && region.registered && key.is_none_or(|key| key == region.key);
        }
    }

    /// Deregisters a region, and fills it with canaries.
    pub fn deregister(&mut self, nic: &Nic, input: &mut Input) {
        let region = &mut self.regions[input.pick(&FAVOURED)];
        if region.registered && nic.dereg_mr(region.key).is_ok() {
            region.check();
            paint(region.inside());
            (region.registered, region.writable) = (false, false);
        }
    }

    /// Frees everything, and checks the canaries.
    pub fn finish(self, nic: &Nic) {
        self.windows.iter().for_each(|window| nic.dealloc_mw(window.key).unwrap());
        for region in &self.regions {
            if region.registered {
                nic.dereg_mr(region.key).unwrap();
            }
            region.check();
        }
    }
}
