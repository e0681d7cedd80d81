//! The structs of `infiniband/verbs.h`, under its own field names. The preload implements the
//! same interface, and uses them too.
#![allow(missing_docs)] // The header and its manual pages describe them.

use std::ffi::c_void;

/// A slot for a function. Null means that the operation is not supported.
pub type Function = *const c_void;

/// A struct's layout, for the test that compares it with the headers.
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

        pub const LAYOUTS: &[$crate::abi::Layout] = &[$($crate::abi::Layout {
            c_type: $c_type,
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

pub mod attributes;
pub mod objects;
pub mod work;
