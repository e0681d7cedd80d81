//! Adaptive backoff, for waits that may find nothing: the more of them fail, the more are skipped.

/// The most waits that are skipped after a failure.
const MAX_PENALTY: u32 = 256;

/// Each failure doubles the number of waits to skip, and each success halves it.
#[derive(Debug, Default)]
pub struct AdaptiveBackoff {
    /// The waits still to skip, and how many the next failure will make that.
    skips_left: u32,
    penalty: u32,
}

impl AdaptiveBackoff {
    pub fn is_backed_off(&self) -> bool {
        self.skips_left != 0
    }

    /// Whether to make this wait.
    #[inline]
    pub fn should_wait(&mut self) -> bool {
        let tries = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        tries
    }

    /// Lets the next wait be made, since conditions have changed.
    pub fn retry_now(&mut self) {
        self.skips_left = 0;
    }

    pub fn note(&mut self, has_paid: bool) {
        if has_paid {
            self.penalty /= 2;
        } else {
            self.skips_left = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(MAX_PENALTY);
        }
    }
}
