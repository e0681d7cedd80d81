//! A client of the PMIx server in `mpirun` or `srun`, through the system's library.

#![allow(unsafe_code)]

mod ffi;

use bnxt_re_os::ForkGeneration;
use ffi::*;
use nix::libc;
use std::ffi::{CStr, CString, c_int};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

/// This process's connection. It lasts until exit, since PMIx may not start twice.
pub struct Client {
    calls: Calls,
    pub own: Process,
    pub size: u32,
    fork_generation: ForkGeneration,
    /// Each gather uses a new key, since PMIx caches values.
    gather_count: Mutex<u64>,
}

static CLIENT: OnceLock<Result<Client, String>> = OnceLock::new();

/// Calls `PMIx_Finalize`, without which `mpirun` counts the exit as a failure.
extern "C" fn finalize() {
    if let Some(Ok(client)) = CLIENT.get()
        && !client.fork_generation.is_inherited()
        // Another thread may be waiting in a fence.
        && let Ok(_idle) = client.gather_count.try_lock()
    {
        // SAFETY: it matches the one `PMIx_Init`.
        unsafe { (client.calls.finalize)(null(), 0) };
    }
}

impl Client {
    /// The connection, which is made on first use.
    pub fn get() -> Result<&'static Self, String> {
        match CLIENT.get_or_init(Self::connect) {
            Ok(client) if client.fork_generation.is_inherited() => {
                Err("the connection to PMIx belongs to the process that forked this one".into())
            }
            connected => connected.as_ref().map_err(String::clone),
        }
    }

    fn connect() -> Result<Self, String> {
        let calls = Calls::load().map_err(|error| {
            format!(
                "the launcher speaks PMIx, whose library does not load ({error}); install it, \
                 or set {LIBRARY_VARIABLE} to its path"
            )
        })?;
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `own` outlives the call.
        calls.check(unsafe { (calls.init)(&mut own, null_mut(), 0) }, "reach the launcher")?;
        // SAFETY: the handler does not unwind.
        unsafe { libc::atexit(finalize) };
        let job = Process { rank: EVERY_RANK, ..own };
        let size = calls.fetch(job, c"pmix.job.size", DataType::UINT32, &[])?;
        let size = u32::from_ne_bytes(size.try_into().expect("a UINT32 has four bytes"));
        let fork_generation = ForkGeneration::current();
        Ok(Self { calls, own, size, fork_generation, gather_count: Mutex::new(0) })
    }

    /// Publishes `bytes`, waits until every rank has published, and returns what each did.
    pub fn gather(&self, bytes: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>, String> {
        let calls = &self.calls;
        let mut count = self.gather_count.lock().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        let key = CString::new(format!("bnxt-re.records.{count}")).expect("it has no NUL");
        let bytes = ByteObject { start: bytes.as_ptr().cast_mut(), length: bytes.len() };
        let mut value = Value { kind: DataType::BYTE_OBJECT, data: Data { bytes } };
        // PMIx reads zero as no limit.
        let int = c_int::try_from(timeout.as_secs()).unwrap_or(c_int::MAX).max(1);
        let options = [
            Info::new(c"pmix.collect", DataType::BOOL, Data { flag: true }),
            Info::new(c"pmix.timeout", DataType::INT, Data { int }),
        ];
        let everyone = Process { rank: EVERY_RANK, ..self.own };
        // SAFETY: the pointers outlive the calls, and `PMIx_Put` only copies the bytes.
        let status = unsafe {
            calls.check((calls.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value), "take the records")?;
            calls.check((calls.commit)(), "publish the records")?;
            (calls.fence)(&everyone, 1, options.as_ptr(), options.len())
        };
        calls.check(status, "gather all ranks").map_err(|error| {
            match self.first_missing(&key) {
                Some(rank) => format!("{error}; rank {rank} has exited, or has not joined in time"),
                None => format!("{error}; one may have exited, or joined too late"),
            }
        })?;
        (0..self.size).map(|rank| self.published(rank, &key, &[])).collect()
    }

    fn published(&self, rank: u32, key: &CStr, options: &[Info]) -> Result<Vec<u8>, String> {
        self.calls.fetch(Process { rank, ..self.own }, key, DataType::BYTE_OBJECT, options)
    }

    /// The first rank that has not published. A failed fence does not name it, and each missing
    /// rank costs a timeout to detect.
    fn first_missing(&self, key: &CStr) -> Option<u32> {
        let briefly = [Info::new(c"pmix.timeout", DataType::INT, Data { int: 2 })];
        let mut others = (0..self.size).filter(|&rank| rank != self.own.rank);
        others.find(|&rank| self.published(rank, key, &briefly).is_err())
    }
}
