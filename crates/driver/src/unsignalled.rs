//! Detects a send queue that is full of unsignalled requests, and so will never have room again.

use bnxt_re_hw::{STATIC_SLOTS, SendGeometry, WqeControl, WqeFlags};
use bnxt_re_os::Words;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Caches the last scan, so that a program that spins on a full queue does not repeat it.
#[derive(Default)]
pub struct UnsignalledScan {
    /// Bit 0 is the result. The other bits identify the range by the sum of its ends, which only grow.
    known: AtomicU64,
}

impl UnsignalledScan {
    /// Whether no WQE in this range of the running count of slots is signalled.
    pub fn is_all_unsignalled(
        &self,
        ring: &Words,
        geometry: SendGeometry,
        slots: Range<u64>,
    ) -> bool {
        let (asked, known) = ((slots.start + slots.end) << 1, self.known.load(Relaxed));
        if known & !1 == asked {
            return known & 1 != 0;
        }
        let mut at = slots.start;
        while at < slots.end {
            let word = ring.all()[2 * (at % u64::from(geometry.slots)) as usize].load(Relaxed);
            let [control, _]: [WqeControl; 2] = zerocopy::transmute!(word);
            if control.flags.contains(WqeFlags::SIGNALLED) {
                break;
            }
            let slots = if geometry.variable { control.size.max(1).into() } else { STATIC_SLOTS };
            at += u64::from(slots);
        }
        self.known.store(asked | u64::from(at >= slots.end), Relaxed);
        at >= slots.end
    }
}
