//! Adaptive backoff, for waits that may find nothing: the more of them fail, the more are skipped.

use bnxt_re_os::sync::tuning::PROBE_PERIOD;

/// Each failure doubles the number of waits to skip, and each success halves it.
#[derive(Debug, Default)]
pub struct AdaptiveBackoff {
    /// The waits still to skip, and how many the next failure will make that.
    skips_left: u32,
    penalty: u32,
}

impl AdaptiveBackoff {
    /// Whether to make this wait.
    #[inline]
    pub fn should_wait(&mut self) -> bool {
        let tries = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        tries
    }

    pub fn note(&mut self, has_paid: bool) {
        if has_paid {
            self.penalty /= 2;
        } else {
            self.skips_left = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(PROBE_PERIOD.into());
        }
    }
}
