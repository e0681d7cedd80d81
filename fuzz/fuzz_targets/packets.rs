//! Sequences of RoCE packets, made up and damaged, for QPs that have requests of their own.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::packets::run(bytes));
