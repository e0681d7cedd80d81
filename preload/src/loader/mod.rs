//! Makes a program find this library's exports even where the loader would bypass `LD_PRELOAD`.
#![allow(unsafe_code)]

mod deep_binding;
pub mod dlsym;
