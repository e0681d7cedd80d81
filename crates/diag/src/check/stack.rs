//! The program's part of a call stack.

use bnxt_re_os::pinning::PageRelease;
use bnxt_re_os::{CallStack, uncancelled};
use std::fmt::Write;

const MAX_FRAMES: usize = 8;
/// The allocator and other libraries' hooks may lie between the program and an unmapping.
const MAX_RELEASE_FRAMES: usize = 20;

/// Cheap to take. Its names are looked up only if it is shown.
pub struct Stack(CallStack);

impl Stack {
    pub fn capture() -> Self {
        Self(CallStack::capture())
    }

    pub fn frames(&self) -> Vec<String> {
        self.innermost(MAX_FRAMES)
    }

    pub fn release_frames(departure: &PageRelease) -> Vec<String> {
        Self(departure.stack).innermost(MAX_RELEASE_FRAMES)
    }

    fn innermost(&self, count: usize) -> Vec<String> {
        let mut frames = Vec::new();
        let mut describe = |symbol: &backtrace::Symbol| {
            let Some(name) = symbol.name() else { return };
            let mut frame = format!("{name:#}");
            if let (Some(file), Some(line)) = (symbol.filename(), symbol.lineno()) {
                let column = symbol.colno().map_or_else(String::new, |column| format!(":{column}"));
                let _ = write!(frame, " ({}:{line}{column})", file.display());
            }
            frames.push(frame);
        };
        uncancelled(|| {
            self.0.addresses().for_each(|address| backtrace::resolve(address as _, &mut describe));
        });
        programs_frames(frames).into_iter().take(count).collect()
    }
}

/// Leaves out our own frames and the runtime's.
fn programs_frames(frames: Vec<String>) -> Vec<String> {
    let starts_with = |frame: &str, prefixes: &[&str]| {
        prefixes.iter().any(|prefix| frame.trim_start_matches('<').starts_with(prefix))
    };
    // With only line tables, names have no paths, and it takes their files to tell them apart.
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
    // Under the stock provider, several frames of libibverbs lie inside the call that was made.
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

/// The folders of our sources, if this is the frame that captured the stack. They are in the
/// workspace's layout, or side by side as Cargo unpacks packages.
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
        let kept = super::programs_frames(frames.map(String::from).into());
        assert_eq!(kept, ["ibv_reg_mr", "main (/home/ann/ping.c:31:9)"]);
    }
}
