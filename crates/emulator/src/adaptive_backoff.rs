//! Whether a wait that may come to nothing is worth making, by how the last ones went.

/// The most chances that are passed over after a failure.
const MAX_PENALTY: u32 = 256;

/// Each failure passes over about twice as many chances as the last, and each success halves that.
#[derive(Debug, Default)]
pub struct AdaptiveBackoff {
    /// Chances left to pass over, and how many there will be after the next failure.
    barred: u32,
    penalty: u32,
}

impl AdaptiveBackoff {
    pub fn is_barred(&self) -> bool {
        self.barred != 0
    }

    /// Whether to take this chance.
    #[inline(always)]
    pub fn tries(&mut self) -> bool {
        let tries = self.barred == 0;
        self.barred = self.barred.saturating_sub(1);
        tries
    }

    /// Lets the next chance be taken, since things have changed.
    pub fn unbar(&mut self) {
        self.barred = 0;
    }

    pub fn note(&mut self, has_paid: bool) {
        if has_paid {
            self.penalty /= 2;
        } else {
            self.barred = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(MAX_PENALTY);
        }
    }
}
