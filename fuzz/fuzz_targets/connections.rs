//! Connection managers' datagrams, among their programs' calls.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| bnxt_re_fuzz::connections::run(bytes));
