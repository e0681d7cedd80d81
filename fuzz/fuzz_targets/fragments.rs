//! Arbitrary fragments from a rank, and the operations in them on a window.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::fragments::run(bytes));
