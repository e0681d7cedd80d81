//! Makes a program find our exports even where the dynamic loader would bypass `LD_PRELOAD`.
#![allow(unsafe_code)]

mod deep_binding;
pub mod dlsym;
