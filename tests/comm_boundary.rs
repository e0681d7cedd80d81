//! `comm` stands on the public API alone.
//!
//! This file compiles `comm` as part of another crate, where `crate::` has only what `bnxt_re`
//! exports. Any use of a private item, or of a lower layer, is then a compile error.
#![allow(dead_code, unused_imports, unused_extern_crates)]

// These hide the lower layers, which a test could otherwise name.
extern crate core as bnxt_re_backend;
extern crate core as bnxt_re_diag;
extern crate core as bnxt_re_driver;
extern crate core as bnxt_re_emulator;

#[path = "../src/comm/mod.rs"]
mod comm;

use bnxt_re::*;

fn sources(folder: &std::path::Path) -> String {
    let read = |path: &std::path::Path| match path.is_dir() {
        true => sources(path),
        false => std::fs::read_to_string(path).unwrap(),
    };
    folder.read_dir().unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn comm_uses_nothing_that_is_meant_for_debugging() {
    let text = sources(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/comm"));
    assert!(text.contains("pub struct Job"));
    for name in ["incidents(", "explanations(", "findings(", "inspect::", "test_support::"] {
        assert!(!text.contains(name), "comm uses `{name}`");
    }
}
