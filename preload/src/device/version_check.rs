//! Warnings about the rdma-core that this process has loaded.

use std::fs;
use std::io::Write;
use std::sync::Once;

/// This library exports libibverbs' symbols up to the version node `IBVERBS_1.18`.
const NEWEST_NODE: u32 = 18;
/// The first release whose provider puts a fetch-and-add's addend in the right WQE field.
const ADDEND_FIXED: u32 = 47;

fn loaded_library() -> Option<String> {
    let maps = fs::read("/proc/thread-self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let path = &line[line.find('/')?..];
        path.rsplit('/').next()?.starts_with("libibverbs").then(|| path.to_owned())
    })
}

fn old_provider(library: &str) -> Option<String> {
    // The file is libibverbs.so.1.NODE.RELEASE.PATCH.
    let release: u32 = library.rsplit_once(".so.1.")?.1.split('.').nth(1)?.parse().ok()?;
    (release < ADDEND_FIXED).then(|| {
        format!(
            "the provider of rdma-core {release} puts the addend of a fetch-and-add in the wrong \
             field, so those give wrong sums; use rdma-core {ADDEND_FIXED} or later, or leave out \
             --driver stock"
        )
    })
}

fn unknown_functions(library: &str) -> Option<String> {
    let bytes = fs::read(library).ok()?;
    let nodes = bytes.split(|&byte| byte == 0).filter_map(|name| name.strip_prefix(b"IBVERBS_1."));
    let newest: u32 = nodes.filter_map(|node| str::from_utf8(node).ok()?.parse().ok()).max()?;
    (newest > NEWEST_NODE).then(|| {
        format!(
            "{library} has IBVERBS_1.{newest}, and this build knows up to IBVERBS_1.{NEWEST_NODE}; \
             a call to a newer function may crash, and --driver stock avoids that"
        )
    })
}

/// Warns, once, of any known problem with this rdma-core and the chosen driver.
pub fn warn_once(is_stock: bool) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let check = if is_stock { old_provider } else { unknown_functions };
        if let Some(warning) = loaded_library().and_then(|library| check(&library)) {
            let _ = std::io::stderr().write_all(format!("bnxt-re: {warning}\n").as_bytes());
        }
    });
}
