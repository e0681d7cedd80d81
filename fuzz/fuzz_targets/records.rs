//! Arbitrary records of peers, and files of pairings.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::records::run(bytes));
