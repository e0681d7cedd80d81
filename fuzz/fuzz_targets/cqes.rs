//! Arbitrary CQEs into the driver.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::cqes::run(bytes));
