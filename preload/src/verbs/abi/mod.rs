//! The structs of `infiniband/verbs.h`, under its own field names.
#![allow(dead_code)] // The program reads fields that this library only writes.

use std::ffi::c_void;

/// A slot for a function. Null means that the operation is not supported.
pub type Function = *const c_void;

/// A struct's layout, for the test that compares it with the headers.
#[cfg(test)]
pub struct Layout {
    pub c_type: &'static str,
    pub size: usize,
    /// Each field's name, offset and size. A name that starts with `_` covers unused fields.
    pub fields: &'static [(&'static str, usize, usize)],
}

macro_rules! c_structs {
    ($($(#[$doc:meta])* $name:ident = $c_type:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is made of integers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[super::Layout] = &[$(super::Layout {
            c_type: $c_type,
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

pub mod attributes;
pub mod objects;
pub mod work;
