//! The out-of-band exchange of addresses.

use std::fmt::Display;
use std::sync::OnceLock;
use std::time::Duration;

/// How long a rank waits for the others to publish.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// Carries each rank's records to the others, out of band.
pub trait Exchange: Send + Sync {
    /// This process's rank, below [`Self::size`].
    fn rank(&self) -> usize;

    /// How many ranks the job has.
    fn size(&self) -> usize;

    /// Publishes this rank's records. Every rank calls it once, and it returns when all have.
    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError>;

    /// What a rank published. Several threads may ask at once, the job's own among them, so it must
    /// not use the job. A panic counts as a failure.
    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError>;
}

/// Why records could not be published or fetched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the exchange of addresses failed: {0}")]
pub struct ExchangeError(String);

impl ExchangeError {
    /// An error with this cause.
    pub fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

/// Every rank's records, for an exchange that receives them all while it publishes.
#[derive(Debug, Default)]
pub(super) struct Gathered(OnceLock<Vec<Vec<u8>>>);

impl Gathered {
    pub fn fill(
        &self,
        gather: impl FnOnce() -> Result<Vec<Vec<u8>>, ExchangeError>,
    ) -> Result<(), ExchangeError> {
        if self.0.get().is_some() || self.0.set(gather()?).is_err() {
            return Err(ExchangeError::new("this rank has published already"));
        }
        Ok(())
    }

    pub fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        let all = self.0.get().ok_or_else(|| ExchangeError::new("this rank has not published"))?;
        all.get(rank).cloned().ok_or_else(|| {
            ExchangeError::new(format_args!("a job of {} has no rank {rank}", all.len()))
        })
    }
}
