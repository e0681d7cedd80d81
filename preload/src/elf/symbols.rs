//! Reads the symbols that a loaded object defines and uses, from its own tables.
//!
//! This library interposes on both `dlsym` and `dlvsym`, so it cannot use either to find the other.

use nix::libc::{Elf64_Rela, Elf64_Sym};
use std::ffi::{CStr, c_char, c_int, c_void};

const DT_PLTRELSZ: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_STRSZ: u64 = 10;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_VERSYM: u64 = 0x6fff_fff0;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
/// Marks a symbol version that is not the default, and exists only for old binaries.
const VERSYM_HIDDEN: u16 = 0x8000;
const STT_FUNC: u8 = 2;
#[cfg(target_arch = "x86_64")]
const STT_GNU_IFUNC: u8 = 10;

/// The relocation types that store a symbol's address: absolute, `GLOB_DAT` and `JUMP_SLOT`.
const ADDRESS_KINDS: [u32; 3] =
    if cfg!(target_arch = "aarch64") { [257, 1025, 1026] } else { [1, 6, 7] };
const CALL_KIND: u32 = ADDRESS_KINDS[2];

/// A relocation that stores the address of a symbol, usually in the GOT.
pub struct Reference {
    pub name: &'static CStr,
    pub slot: usize,
    /// Whether it is a PLT slot, which the loader may bind lazily.
    pub is_call: bool,
    /// Whether the object defines the symbol itself.
    pub is_own: bool,
}

/// The public prefix of the loader's `link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    path: *const c_char,
    dynamic: *const [u64; 2],
    next: Option<&'static Object>,
}

#[repr(C)]
struct RDebug {
    version: c_int,
    first: Option<&'static Object>,
}

unsafe extern "C" {
    static _r_debug: RDebug;
    static _DYNAMIC: [u64; 2];
}

/// The loaded objects. Callers should stop early: only those loaded at start-up, which come first,
/// are never unloaded.
fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader fills in `_r_debug` before any of this library's code runs.
    std::iter::successors(unsafe { _r_debug.first }, |object| object.next)
}

/// Finds one of this library's exports.
pub fn ours(name: &CStr) -> Option<*mut c_void> {
    objects().find(|object| object.is_ours())?.find(name)
}

/// Finds one of glibc's functions.
pub fn in_glibc(name: &CStr) -> Option<*mut c_void> {
    objects().find_map(|object| object.is_libc().then(|| object.find(name))?)
}

/// As `dlsym(RTLD_NEXT)`, but allocates nothing. It also finds the functions of
/// `libc_malloc_debug.so`, which have no default version.
#[cfg(target_arch = "x86_64")]
pub fn next(name: &CStr) -> Option<*mut c_void> {
    type Resolver = extern "C" fn() -> *mut c_void;
    let mut later = objects().skip_while(|object| !object.is_ours()).skip(1);
    let (object, symbol) = later.find_map(|object| Some((object, object.definition(name)?)))?;
    let address = object.address(symbol);
    Some(match symbol.st_info & 0xf {
        // SAFETY: an IFUNC symbol is a resolver, which returns the implementation.
        STT_GNU_IFUNC => unsafe { std::mem::transmute::<*mut c_void, Resolver>(address)() },
        _ => address,
    })
}

/// The objects that define a name. The caller must hold the loader's lock.
pub fn definers(name: &CStr) -> impl Iterator<Item = &'static Object> {
    objects().filter(|object| object.definition(name).is_some())
}

impl Object {
    /// The object whose dynamic section is at this address. It must stay loaded.
    pub fn with_dynamic_section(address: usize) -> Option<&'static Self> {
        objects().find(|object| object.dynamic.addr() == address)
    }

    /// The object that contains this address. It must stay loaded.
    pub fn holding(address: *const c_void) -> Option<&'static Self> {
        const RTLD_DL_LINKMAP: c_int = 2;
        let (mut info, mut object) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: the call does not follow the address, and gives a `link_map` if it finds one.
        unsafe {
            nix::libc::dladdr1(address, info.as_mut_ptr(), &mut object, RTLD_DL_LINKMAP);
            object.cast::<Self>().as_ref()
        }
    }

    /// Whether the object's string table has this symbol or version name.
    pub fn mentions(&self, name: &CStr) -> bool {
        self.table::<u8>(DT_STRTAB).zip(self.value(DT_STRSZ)).is_some_and(|(strings, size)| {
            // SAFETY: the loader reads this same table.
            let strings = unsafe { std::slice::from_raw_parts(strings, size) };
            strings.split(|&byte| byte == 0).any(|string| string == name.to_bytes())
        })
    }

    fn file_name(&self) -> &[u8] {
        // SAFETY: each object has a path, if only an empty one.
        let path = unsafe { CStr::from_ptr(self.path) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
    }

    pub fn is_ours(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    /// Before glibc 2.34, some of its functions were in libraries of their own.
    pub fn is_libc(&self) -> bool {
        matches!(self.file_name(), b"libc.so.6" | b"libdl.so.2" | b"libpthread.so.0")
    }

    pub fn is_libibverbs(&self) -> bool {
        self.file_name().starts_with(b"libibverbs")
    }

    fn value(&self, tag: u64) -> Option<usize> {
        // SAFETY: the dynamic section goes on until an entry whose tag is zero.
        let entries = (0..).map(|at| unsafe { *self.dynamic.add(at) });
        let [_, value] = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        Some(value as usize)
    }

    fn table<T>(&self, tag: u64) -> Option<*const T> {
        // The loader turns these offsets into addresses, unless the section is read-only.
        let value = self.value(tag)?;
        Some((if value < self.base { self.base + value } else { value }) as *const T)
    }

    fn relocations(&self, table: u64, size: u64) -> &'static [Elf64_Rela] {
        let Some((first, bytes)) = self.table(table).zip(self.value(size)) else { return &[] };
        // SAFETY: the loader has read this same table.
        unsafe { std::slice::from_raw_parts(first, bytes / size_of::<Elf64_Rela>()) }
    }

    /// The object's references to symbols, which the loader binds.
    pub fn references(&self) -> impl Iterator<Item = Reference> {
        let tables = self.table::<c_char>(DT_STRTAB).zip(self.table::<Elf64_Sym>(DT_SYMTAB));
        // Most relocations are relative and name no symbol. Those come first.
        let nameless = self.value(DT_RELACOUNT).unwrap_or(0);
        let data = self.relocations(DT_RELA, DT_RELASZ).iter().skip(nameless);
        data.chain(self.relocations(DT_JMPREL, DT_PLTRELSZ)).filter_map(move |relocation| {
            let (strings, symbols) = tables?;
            let (index, kind) = (relocation.r_info >> 32, relocation.r_info as u32);
            (ADDRESS_KINDS.contains(&kind) && relocation.r_addend == 0).then_some(())?;
            // SAFETY: the loader follows these same indices.
            let symbol = unsafe { &*symbols.add(index as usize) };
            // SAFETY: as above.
            let name = unsafe { CStr::from_ptr(strings.add(symbol.st_name as usize)) };
            let slot = self.base + relocation.r_offset as usize;
            Some(Reference { name, slot, is_call: kind == CALL_KIND, is_own: symbol.st_shndx != 0 })
        })
    }

    fn address(&self, symbol: &Elf64_Sym) -> *mut c_void {
        (self.base + symbol.st_value as usize) as *mut c_void
    }

    /// The object's definition of this name, of any version.
    fn definition(&self, name: &CStr) -> Option<&'static Elf64_Sym> {
        // Old linkers emit only the SysV hash table, whose second word counts the symbols.
        let in_old_table = || {
            let (strings, symbols) = (self.table::<c_char>(DT_STRTAB)?, self.table(DT_SYMTAB)?);
            // SAFETY: the loader searches these same tables.
            unsafe {
                let count = *self.table::<u32>(DT_HASH)?.add(1) as usize;
                std::slice::from_raw_parts::<Elf64_Sym>(symbols, count).iter().find(|symbol| {
                    symbol.st_shndx != 0
                        && CStr::from_ptr(strings.add(symbol.st_name as usize)) == name
                })
            }
        };
        match self.value(DT_GNU_HASH) {
            Some(_) => self.search(name, |_, _| true),
            None => in_old_table(),
        }
    }

    /// The default version of a function. IFUNCs are not found.
    fn find(&self, name: &CStr) -> Option<*mut c_void> {
        let is_wanted = |symbol: &Elf64_Sym, version| {
            symbol.st_info & 0xf == STT_FUNC && version & VERSYM_HIDDEN == 0
        };
        self.search(name, is_wanted).map(|symbol| self.address(symbol))
    }

    /// Searches the GNU hash table for a definition that `is_wanted` accepts, given its version.
    fn search(
        &self,
        name: &CStr,
        is_wanted: impl Fn(&Elf64_Sym, u16) -> bool,
    ) -> Option<&'static Elf64_Sym> {
        let (strings, symbols) =
            (self.table::<c_char>(DT_STRTAB)?, self.table::<Elf64_Sym>(DT_SYMTAB)?);
        let (table, versions) = (self.table::<u32>(DT_GNU_HASH)?, self.table::<u16>(DT_VERSYM));
        let step = |hash: u32, &byte| hash.wrapping_mul(33).wrapping_add(u32::from(byte));
        let hash = name.to_bytes().iter().fold(5381, step) as usize;
        // SAFETY: the loader searches these same tables. A header of four words is followed by a
        // Bloom filter, the buckets, and a hash for each symbol, whose low bit ends a chain.
        unsafe {
            let word = |at: usize| *table.add(at) as usize;
            let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
            let mut index = word(buckets + hash % bucket_count);
            while index != 0 {
                let symbol = &*symbols.add(index);
                if symbol.st_shndx != 0
                    && is_wanted(symbol, versions.map_or(0, |versions| *versions.add(index)))
                    && CStr::from_ptr(strings.add(symbol.st_name as usize)) == name
                {
                    return Some(symbol);
                }
                let is_last = word(buckets + bucket_count + index - first_symbol) % 2 == 1;
                index = if is_last { 0 } else { index + 1 };
            }
        }
        None
    }
}
