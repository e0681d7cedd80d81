//! Which release of rdma-core the program has loaded.

use std::sync::Once;

/// The first release whose provider puts FETCH_AND_ADD's addend where the device reads it.
const ADDEND_MOVED: u32 = 47;

/// The library's file is named `libibverbs.so.1.ABI.RELEASE.PATCH`.
fn loaded_release() -> Option<u32> {
    let mappings = std::fs::read_to_string("/proc/self/maps").ok()?;
    mappings.split_once("/libibverbs.so.1.")?.1.split('.').nth(1)?.parse().ok()
}

/// Warns once if the provider's additions will go wrong, as they would without an error.
pub fn warn_of_misplaced_addend() {
    static CHECKED: Once = Once::new();
    CHECKED.call_once(|| {
        if let Some(release) = loaded_release().filter(|&release| release < ADDEND_MOVED) {
            eprintln!(
                "bnxt-re: the provider of rdma-core {release} puts the addend of FETCH_AND_ADD in \
                 the wrong field, so the sums will be wrong; release {ADDEND_MOVED} corrects that"
            );
        }
    });
}
