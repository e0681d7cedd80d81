//! A client of the PMIx server in `mpirun` or `srun`, through the system's library.
//!
//! The layouts and numbers are those of `pmix_common.h`.

#![allow(unsafe_code)]

use bnxt_re_os::ForkGeneration;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

const LIBRARY_VARIABLE: &str = "BNXT_RE_PMIX_LIBRARY";
const EVERY_RANK: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Status(c_int);

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct DataType(u16);

impl DataType {
    const BOOL: Self = Self(1);
    const INT: Self = Self(6);
    const UINT32: Self = Self(14);
    const BYTE_OBJECT: Self = Self(27);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ByteObject {
    start: *mut u8,
    length: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    int: c_int,
    uint32: u32,
    bytes: ByteObject,
    widest: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: DataType,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn new(name: &CStr, kind: DataType, data: Data) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, flags: 0, value: Value { kind, data } }
    }
}

static_assertions::assert_eq_size!(Process, [u8; 260]);
static_assertions::assert_eq_size!(Value, [u8; 32]);
static_assertions::assert_eq_size!(Info, [u8; 552]);

type Key = *const c_char;

struct Calls {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, Key, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> Status,
    get: unsafe extern "C" fn(*const Process, Key, *const Info, usize, *mut *mut Value) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    fn load() -> Result<Self, libloading::Error> {
        let chosen = std::env::var_os(LIBRARY_VARIABLE).filter(|name| !name.is_empty());
        let name = chosen.unwrap_or_else(|| "libpmix.so.2".into());
        // SAFETY: the types are those of `pmix.h`, and the library is never unloaded.
        unsafe {
            // Its plugins look for its symbols in the global scope.
            let library = Box::leak(Box::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?));
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }

    fn check(&self, status: Status, action: &str) -> Result<(), String> {
        if status == Status(0) {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(format!("PMIx cannot {action}: {} ({})", name.to_string_lossy(), status.0))
    }

    /// A number, in this host's byte order, or a byte object.
    fn fetch(
        &self,
        from: Process,
        key: &CStr,
        kind: DataType,
        options: &[Info],
    ) -> Result<Vec<u8>, String> {
        let (mut value, action) = (null_mut(), format!("get {key:?} of rank {}", from.rank));
        let first = options.first().map_or(null(), |_| options.as_ptr());
        // SAFETY: the pointers outlive the call.
        let status = unsafe { (self.get)(&from, key.as_ptr(), first, options.len(), &mut value) };
        self.check(status, &action)?;
        // SAFETY: the value and its bytes come from `malloc` and are ours to free. Its type says
        // which member is set.
        unsafe {
            let bytes = match value.as_ref().filter(|value| value.kind == kind) {
                Some(Value { kind: DataType::UINT32, data }) => {
                    Some(data.uint32.to_ne_bytes().into())
                }
                Some(Value { kind: DataType::BYTE_OBJECT, data }) => {
                    let ByteObject { start, length } = data.bytes;
                    let bytes = std::ptr::slice_from_raw_parts(start, length).as_ref();
                    let copy = bytes.unwrap_or_default().to_vec();
                    libc::free(start.cast());
                    Some(copy)
                }
                _ => None,
            };
            libc::free(value.cast());
            bytes.ok_or_else(|| format!("PMIx cannot {action}: it has the wrong type"))
        }
    }
}

/// This process's connection. It lasts until exit, since PMIx may not start twice.
pub struct Client {
    calls: Calls,
    own: Process,
    size: u32,
    fork_generation: ForkGeneration,
    /// Each gathering has a key of its own, since PMIx caches values.
    gatherings: Mutex<u64>,
}

static CLIENT: OnceLock<Result<Client, String>> = OnceLock::new();

/// `mpirun` counts an exit without this as a failure.
extern "C" fn finalize() {
    if let Some(Ok(client)) = CLIENT.get()
        && !client.fork_generation.is_inherited()
        // Another thread may be waiting in a fence.
        && let Ok(_idle) = client.gatherings.try_lock()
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
        Ok(Self {
            calls,
            own,
            size,
            fork_generation: ForkGeneration::current(),
            gatherings: Mutex::new(0),
        })
    }

    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// Publishes `bytes`, waits until every rank has published, and returns what each did.
    pub fn gather(&self, bytes: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>, String> {
        let calls = &self.calls;
        let mut count = self.gatherings.lock().unwrap_or_else(PoisonError::into_inner);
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

    /// A fence that fails does not say whom it waited for, and each absence takes time to show.
    fn first_missing(&self, key: &CStr) -> Option<u32> {
        let briefly = [Info::new(c"pmix.timeout", DataType::INT, Data { int: 2 })];
        let mut others = (0..self.size).filter(|&rank| rank != self.own.rank);
        others.find(|&rank| self.published(rank, key, &briefly).is_err())
    }
}
