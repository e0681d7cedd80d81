//! A value in its own mapping, optionally backed by a file so that it survives a killed process.

use crate::process::secret::secret;
use memmap2::{MmapOptions, MmapRaw};
use std::fs::{self, File};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use zerocopy::FromBytes;

/// Like a `Box<T>`, in anonymous memory or in a file that other processes only read.
pub struct MappedBox<T: FromBytes>(MmapRaw, PhantomData<T>);

impl<T: FromBytes> MappedBox<T> {
    /// A zeroed value in private memory, whose pages are committed when touched.
    pub fn zeroed() -> io::Result<Self> {
        Ok(Self::over(MmapOptions::new().len(size_of::<T>()).map_anon()?.into()))
    }

    /// Creates a file in `folder` with `count` zeroed values, and returns them and its path. The
    /// file is new and has a random name, so nothing else maps it for writing.
    pub fn in_new_file(folder: &Path, count: usize) -> io::Result<(Vec<Self>, PathBuf)> {
        fs::create_dir_all(folder)?;
        let (path, size) = (folder.join(format!("{:016x}", secret())), size_of::<T>());
        let mut file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        let map = |index| {
            // Allocate real blocks: a store to a hole raises SIGBUS when the disk is full.
            file.write_all(&vec![0; size])?;
            Ok(Self::over(
                MmapOptions::new().offset((index * size) as u64).len(size).map_raw(&file)?,
            ))
        };
        let values: io::Result<_> = (0..count).map(map).collect();
        Ok((values.inspect_err(|_| _ = fs::remove_file(&path))?, path))
    }

    fn over(mapping: MmapRaw) -> Self {
        const { assert!(align_of::<T>() <= 4096) };
        Self(mapping, PhantomData)
    }
}

impl<T: FromBytes> Deref for MappedBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping holds a `T` at a multiple of its size from a page boundary, any
        // bytes are a valid `T`, and only this handle writes them.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl<T: FromBytes> DerefMut for MappedBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.as_mut_ptr().cast() }
    }
}
