//! An arbitrary peer at the other end of the device's links.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::peer::run(bytes));
