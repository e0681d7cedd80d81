//! Why a call failed. The program gets only an `errno`; the reason goes to the device's journal.

use bnxt_re::Error;
use bnxt_re_backend::{Attempt, Backend, DriverDiagnostic};
use bnxt_re_emulator::{CallInProgress, Nic};
use nix::errno::Errno;

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub enum Failure {
    Error(Error),
    /// An error that only the C interface can have, such as a null pointer.
    Misuse(Errno, &'static str),
}

pub const fn invalid(reason: &'static str) -> Failure {
    Failure::Misuse(Errno::EINVAL, reason)
}

pub fn unsupported(what: &'static str) -> Failure {
    Error::Unsupported(what).into()
}

pub fn require(condition: bool, failure: Failure) -> Result<()> {
    if condition { Ok(()) } else { Err(failure) }
}

pub fn check_port(port: impl Into<u32>) -> Result<()> {
    require(port.into() == 1, invalid("the device has only port 1, and ports count from 1"))
}

/// The `errno` that a program gets for an error.
pub fn errno(error: impl Into<Failure>) -> Errno {
    error.into().errno()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Misuse(errno, errno.desc())
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        error.raw_os_error().map_or(Errno::EIO, Errno::from_raw).into()
    }
}

impl Failure {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Error(error) => Errno::from_raw(error.errno()),
            Self::Misuse(errno, _) => *errno,
        }
    }

    /// Records the failure in the device's journal, unless a lower layer already has.
    #[cold]
    pub fn explain(&self, call: Attempt, progress: CallInProgress, nic: &Nic) {
        match *self {
            _ if progress.is_explained() => {}
            // These are normal results: no event yet, a signal, or an empty GID slot.
            Self::Misuse(Errno::EAGAIN | Errno::EINTR | Errno::ENODATA, _) => {}
            Self::Misuse(errno, reason) => {
                nic.explain(DriverDiagnostic::Misused { call, errno: errno as i32, reason })
            }
            Self::Error(ref error) => nic.explain(DriverDiagnostic::Refused { call, error }),
        }
    }
}
