//! A value in a mapping of its own. It can be kept in a file, so that it outlives a process that is killed.

use memmap2::{MmapOptions, MmapRaw};
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use zerocopy::{FromBytes, IntoBytes};

/// Like a `Box<T>`, until it is moved to a file that others only read.
pub struct Mirrored<T: FromBytes> {
    value: NonNull<T>,
    mapping: MmapRaw,
}

// SAFETY: it owns its value, as a box does.
unsafe impl<T: FromBytes + Send> Send for Mirrored<T> {}
// SAFETY: as above.
unsafe impl<T: FromBytes + Sync> Sync for Mirrored<T> {}

impl<T: FromBytes> Mirrored<T> {
    /// A zeroed value in private memory, whose pages are committed when touched.
    pub fn zeroed() -> io::Result<Self> {
        Ok(Self::over(MmapOptions::new().len(size_of::<T>()).map_anon()?.into()))
    }

    fn over(mapping: MmapRaw) -> Self {
        const { assert!(align_of::<T>() <= 4096) };
        Self {
            value: NonNull::new(mapping.as_mut_ptr()).expect("a mapping is not null").cast(),
            mapping,
        }
    }

    /// The value at place `index` of a file that holds it already, and that is ours alone.
    pub fn in_file(file: &File, index: usize) -> io::Result<Self> {
        let offset = index * size_of::<T>();
        if file.metadata()?.len() < (offset + size_of::<T>()) as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self::over(MmapOptions::new().offset(offset as u64).len(size_of::<T>()).map_raw(file)?))
    }

    /// Moves the value to such a place.
    pub fn move_to(&mut self, file: &File, index: usize) -> io::Result<()>
    where
        T: IntoBytes + Copy,
    {
        let mut moved = Self::in_file(file, index)?;
        *moved = **self;
        std::mem::swap(&mut self.mapping, &mut moved.mapping);
        self.value = moved.value;
        Ok(())
    }
}

impl<T: FromBytes> Deref for Mirrored<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping holds a `T` at a multiple of its size from a page's start, any
        // bytes are a valid one, and only this handle writes them.
        unsafe { self.value.as_ref() }
    }
}

impl<T: FromBytes> DerefMut for Mirrored<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.value.as_mut() }
    }
}
