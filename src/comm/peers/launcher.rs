//! Detecting the launcher, and choosing the exchange that goes with it.

use super::exchange::DEFAULT_TIMEOUT;
use super::pmix::PmixExchange;
use super::{Exchange, ExchangeError, FabricExchange, variable};
use crate::Fabric;
use std::time::Duration;

const TIMEOUT_VARIABLE: &str = "BNXT_RE_JOIN_TIMEOUT";

/// The variables in which launchers without PMIx give the size of a job.
const FOREIGN_SIZES: [&str; 2] = ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"];

/// The exchange of the innermost launcher, or else that of a job with one rank. Without PMIx the
/// ranks meet on a fabric, even if their devices are real.
pub(crate) fn exchange_from_env(
    fabric: Option<&Fabric>,
) -> Result<Box<dyn Exchange>, ExchangeError> {
    let seconds = number(TIMEOUT_VARIABLE)?;
    let timeout = seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds as u64));
    // `bnxt-re run --ranks` removes this variable, so whatever set it was started later.
    if variable("PMIX_NAMESPACE").is_some() {
        return Ok(Box::new(PmixExchange::connect(timeout)?));
    }
    let fabric = &fabric.cloned().map_or_else(Fabric::from_env, Ok).map_err(ExchangeError::new)?;
    let job = variable(FabricExchange::JOB_VARIABLE);
    let rank = number(FabricExchange::RANK_VARIABLE)?;
    let exchange = match (job, rank, number(FabricExchange::SIZE_VARIABLE)?) {
        (Some(job), Some(rank), Some(size)) => {
            let shared = variable(FabricExchange::FABRIC_VARIABLE).map(Fabric::at).transpose();
            let shared = shared.map_err(ExchangeError::new)?;
            FabricExchange::new(
                shared.as_ref().unwrap_or(fabric),
                &job.to_string_lossy(),
                rank,
                size,
            )
        }
        (None, None, None) => {
            refuse_foreign_launcher()?;
            FabricExchange::new(fabric, "alone", 0, 1)
        }
        _ => {
            return Err(ExchangeError::new(format_args!(
                "{}, {} and {} must be set together, as `bnxt-re run --ranks` does",
                FabricExchange::JOB_VARIABLE,
                FabricExchange::RANK_VARIABLE,
                FabricExchange::SIZE_VARIABLE
            )));
        }
    };
    Ok(Box::new(exchange.timeout(timeout)))
}

/// Refuses a launcher without PMIx, under which each process would run as a job of one rank.
fn refuse_foreign_launcher() -> Result<(), ExchangeError> {
    match FOREIGN_SIZES.into_iter().find(|name| matches!(number(name), Ok(Some(2..)))) {
        None => Ok(()),
        Some(name) => Err(ExchangeError::new(format_args!(
            "{name} shows a launcher that offers no PMIx; use `srun --mpi=pmix`, Open MPI's \
             `mpirun` or `bnxt-re run --ranks`"
        ))),
    }
}

fn number(name: &str) -> Result<Option<usize>, ExchangeError> {
    let Some(value) = variable(name) else { return Ok(None) };
    value.to_string_lossy().trim().parse().map(Some).map_err(|_| {
        ExchangeError::new(format_args!("{name} is {value:?}, and must be a whole number"))
    })
}
