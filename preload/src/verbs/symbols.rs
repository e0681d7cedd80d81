//! Finds a function in a loaded object's own symbol table.
//!
//! We export both `dlsym` and `dlvsym`, so neither can be asked for the real other.

use nix::libc::Elf64_Sym;
use std::ffi::{CStr, c_char, c_int, c_void};

const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

/// The public start of the loader's `link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    path: *const c_char,
    dynamic: *const [u64; 2],
    next: Option<&'static Object>,
}

#[repr(C)]
struct Loaded {
    version: c_int,
    first: Option<&'static Object>,
}

unsafe extern "C" {
    static _r_debug: Loaded;
    static _DYNAMIC: [u64; 2];
}

/// Stop early: those that were loaded at the start come first, and only they never go away.
fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader has filled this in before any code of ours runs.
    std::iter::successors(unsafe { _r_debug.first }, |object| object.next)
}

/// One of our own exports.
pub fn ours(name: &CStr) -> Option<*mut c_void> {
    objects().find(|object| object.dynamic == &raw const _DYNAMIC)?.find(name)
}

/// One of glibc's functions. Before 2.34, the loader's were in a library of their own.
pub fn glibcs(name: &CStr) -> Option<*mut c_void> {
    objects().find_map(|object| {
        // SAFETY: each object has a path, if only an empty one.
        let path = unsafe { CStr::from_ptr(object.path) }.to_bytes();
        (path.ends_with(b"/libc.so.6") || path.ends_with(b"/libdl.so.2"))
            .then(|| object.find(name))?
    })
}

impl Object {
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        // SAFETY: the dynamic section goes on until an entry whose tag is zero.
        let entries = (0..).map(|at| unsafe { *self.dynamic.add(at) });
        let [_, value] = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The loader turns these offsets into addresses, unless the section is read-only.
        let value = value as usize;
        Some((if value < self.base { self.base + value } else { value }) as *const T)
    }

    fn find(&self, name: &CStr) -> Option<*mut c_void> {
        let (strings, symbols) =
            (self.table::<c_char>(DT_STRTAB)?, self.table::<Elf64_Sym>(DT_SYMTAB)?);
        let table = self.table::<u32>(DT_GNU_HASH)?;
        let step = |hash: u32, &byte| hash.wrapping_mul(33).wrapping_add(u32::from(byte));
        let hash = name.to_bytes().iter().fold(5381, step) as usize;
        // SAFETY: the loader searches these same tables. A header of four words is followed by
        // a filter, the buckets, and a word for each symbol, which is odd at the end of a bucket.
        unsafe {
            let word = |at: usize| *table.add(at) as usize;
            let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
            let mut index = word(buckets + hash % bucket_count);
            while index != 0 {
                let symbol = &*symbols.add(index);
                if symbol.st_shndx != 0
                    && CStr::from_ptr(strings.add(symbol.st_name as usize)) == name
                {
                    return Some((self.base + symbol.st_value as usize) as *mut c_void);
                }
                let is_last = word(buckets + bucket_count + index - first_symbol) % 2 == 1;
                index = if is_last { 0 } else { index + 1 };
            }
        }
        None
    }
}
