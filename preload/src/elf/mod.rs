//! The objects that the dynamic loader has mapped, and the functions that they define.
#![allow(unsafe_code)]

pub mod real_function;
#[cfg(target_arch = "x86_64")]
pub mod redirect;
pub mod segments;
pub mod symbols;
