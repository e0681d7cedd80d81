//! Arbitrary WQEs and doorbells into the device.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::wqes(bytes));
