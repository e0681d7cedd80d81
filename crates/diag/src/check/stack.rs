//! Symbolizes a backtrace, and keeps only the program's frames.

use bnxt_re_os::{CallStack, uncancelled};

pub const MAX_FRAMES: usize = 8;
/// The allocator and other libraries' hooks may lie between the program and an `munmap`.
pub const MAX_RELEASE_FRAMES: usize = 20;

/// Describes the program's innermost `count` frames. Slow, so it is done only for a new finding.
pub fn symbolize(stack: &CallStack, count: usize) -> Vec<String> {
    let mut frames = Vec::new();
    let mut describe = |symbol: &backtrace::Symbol| {
        let Some(name) = symbol.name() else { return };
        let column = symbol.colno().map(|column| format!(":{column}")).unwrap_or_default();
        frames.push(match symbol.filename().zip(symbol.lineno()) {
            Some((file, line)) => format!("{name:#} ({}:{line}{column})", file.display()),
            None => format!("{name:#}"),
        });
    };
    uncancelled(|| stack.addresses().for_each(|ip| backtrace::resolve(ip as _, &mut describe)));
    program_frames(frames).into_iter().take(count).collect()
}

/// Removes the frames of this project and of the Rust and C runtimes.
fn program_frames(frames: Vec<String>) -> Vec<String> {
    let starts_with = |frame: &str, prefixes: &[&str]| {
        prefixes.iter().any(|prefix| frame.trim_start_matches('<').starts_with(prefix))
    };
    // With only line tables, symbols have no module path, so frames are also matched by file.
    let our_folders = frames.iter().find_map(|frame| our_folders(frame)).unwrap_or_default();
    let is_runtime = |frame: &str| {
        starts_with(frame, &["std::", "core::", "alloc::"]) || frame.contains("(/rustc/")
    };
    let is_ours = |frame: &String| {
        starts_with(frame, &OUR_CRATES) || our_folders.iter().any(|it| frame.contains(it))
    };
    let is_start = |frame: &String| {
        frame.contains("__rust_begin_short_backtrace") || starts_with(frame, &["__libc_start"])
    };
    let outside = frames.iter().rposition(is_ours).map_or(0, |last| last + 1);
    // With the stock provider, libibverbs has internal frames below the verb that was called.
    let verb = frames.iter().rposition(|frame| frame.starts_with("ibv_")).unwrap_or(0);
    let frames = frames.into_iter().skip(outside.max(verb)).take_while(|frame| !is_start(frame));
    frames.filter(|frame| !is_runtime(frame)).collect()
}

const OUR_CRATES: [&str; 8] = [
    "bnxt_re::",
    "bnxt_re_backend::",
    "bnxt_re_cm::",
    "bnxt_re_diag::",
    "bnxt_re_driver::",
    "bnxt_re_emulator::",
    "bnxt_re_os::",
    "bnxt_re_preload::",
];

/// This project's source folders, if `frame` is the one that captured the backtrace. The sources
/// are either in the workspace's layout, or side by side in Cargo's registry.
fn our_folders(frame: &str) -> Option<Vec<String>> {
    let path = &frame[frame.rfind(" (").filter(|_| frame.contains("/call_stack.rs:"))?..];
    match path.rsplit_once("crates/os/src/") {
        Some((root, _)) => Some(vec![format!("{root}crates/"), format!("{root}src/")]),
        None => Some(vec![format!("{}bnxt-re-", path.rsplit_once("bnxt-re-os-")?.0)]),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_programs_frames_are_kept() {
        let frames = [
            "backtrace::backtrace::trace_unsynchronized",
            "bnxt_re_os::call_stack::CallStack::capture (./crates/os/src/call_stack.rs:13:14)",
            "core::ops::function::FnOnce::call_once",
            "<bnxt_re_preload::verbs::Context as core::ops::Drop>::drop",
            "ibv_reg_mr",
            "main (/home/ann/ping.c:31:9)",
            "__libc_start_call_main",
            "_start",
        ];
        let kept = super::program_frames(frames.map(String::from).into());
        assert_eq!(kept, ["ibv_reg_mr", "main (/home/ann/ping.c:31:9)"]);
    }
}
