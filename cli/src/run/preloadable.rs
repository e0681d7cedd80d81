//! Detects a program into which the loader will not preload our library.

use elf::endian::AnyEndian;
use elf::{ElfStream, abi::PT_INTERP, file::Class};
use nix::libc::{S_ISGID, S_ISUID};
use nix::unistd::{AccessFlags, access, getgid, getuid};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The file that `execvp` would run.
fn locate(program: &Path) -> Option<PathBuf> {
    if program.as_os_str().as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}

/// Why a program will not see the device, if it will not.
pub fn obstacle(program: &Path) -> Option<&'static str> {
    let path = locate(program)?;
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    if file.mode() & S_ISUID != 0 && file.uid() != getuid().as_raw()
        || file.mode() & S_ISGID != 0 && file.gid() != getgid().as_raw()
    {
        return Some("it is setuid or setgid, so the loader ignores LD_PRELOAD");
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(&path).ok()?).ok()?;
    let has_loader = elf.segments().iter().any(|segment| segment.p_type == PT_INTERP);
    let is_loader = path.file_name()?.as_bytes().starts_with(b"ld-linux");
    if elf.ehdr.class == Class::ELF32 {
        Some("it is a 32-bit program, and the preloaded library is 64-bit")
    } else if !has_loader && !is_loader {
        Some("it is statically linked, so nothing reads LD_PRELOAD")
    } else {
        None
    }
}
