//! Whether a wait that may come to nothing is worth making, by how the last ones went.

/// The most chances that are passed over after a failure.
const MAX_PENALTY: u32 = 256;

/// Each failure passes over about twice as many chances as the last, and each success halves that.
#[derive(Debug, Default)]
pub struct AdaptiveBackoff {
    /// Chances left to pass over, and how many there will be after the next failure.
    skips_left: u32,
    penalty: u32,
}

impl AdaptiveBackoff {
    pub fn is_backed_off(&self) -> bool {
        self.skips_left != 0
    }

    /// Whether to take this chance.
    #[inline(always)]
    pub fn tries(&mut self) -> bool {
        let tries = self.skips_left == 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        tries
    }

    /// Lets the next chance be taken, since things have changed.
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
