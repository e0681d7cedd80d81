//! The types and entry points of libpmix, as `pmix_common.h` and `pmix.h` declare them.

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null, null_mut};

pub const LIBRARY_VARIABLE: &str = "BNXT_RE_PMIX_LIBRARY";
pub const EVERY_RANK: u32 = u32::MAX - 1;
pub const GLOBAL_SCOPE: u8 = 3;

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Status(c_int);

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct DataType(u16);

impl DataType {
    pub const BOOL: Self = Self(1);
    pub const INT: Self = Self(6);
    pub const UINT32: Self = Self(14);
    pub const BYTE_OBJECT: Self = Self(27);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ByteObject {
    pub start: *mut u8,
    pub length: usize,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub int: c_int,
    pub uint32: u32,
    pub bytes: ByteObject,
    pub widest: [usize; 3],
}

#[repr(C)]
pub struct Value {
    pub kind: DataType,
    pub data: Data,
}

#[repr(C)]
pub struct Info {
    pub key: [u8; 512],
    pub flags: u32,
    pub value: Value,
}

impl Info {
    pub fn new(name: &CStr, kind: DataType, data: Data) -> Self {
        let mut key = [0; 512];
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        Self { key, flags: 0, value: Value { kind, data } }
    }
}

static_assertions::assert_eq_size!(Process, [u8; 260]);
static_assertions::assert_eq_size!(Value, [u8; 32]);
static_assertions::assert_eq_size!(Info, [u8; 552]);

pub type Key = *const c_char;

pub struct Calls {
    pub init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    pub finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    pub put: unsafe extern "C" fn(u8, Key, *mut Value) -> Status,
    pub commit: unsafe extern "C" fn() -> Status,
    pub fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> Status,
    pub get:
        unsafe extern "C" fn(*const Process, Key, *const Info, usize, *mut *mut Value) -> Status,
    pub error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    pub fn load() -> Result<Self, libloading::Error> {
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

    pub fn check(&self, status: Status, action: &str) -> Result<(), String> {
        if status == Status(0) {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(format!("PMIx cannot {action}: {} ({})", name.to_string_lossy(), status.0))
    }

    /// Gets a value: a number in this host's byte order, or a byte object.
    pub fn fetch(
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
