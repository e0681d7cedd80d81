//! The program's part of a call stack.

use crate::memory::uncancelled;
use std::backtrace::Backtrace;

const MAX_FRAMES: usize = 8;

/// Cheap to take. Its names are looked up only if it is shown.
pub struct Stack(Backtrace);

impl Stack {
    pub fn capture() -> Self {
        Self(Backtrace::force_capture())
    }

    pub fn frames(&self) -> Vec<String> {
        programs_frames(&uncancelled(|| self.0.to_string()))
    }
}

/// Picks from a backtrace as the standard library prints it, which is the only way to read one.
fn programs_frames(printed: &str) -> Vec<String> {
    let mut frames: Vec<String> = Vec::new();
    for line in printed.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => *frame += &format!(" ({place})"),
            _ => frames.push(line.split_once(": ").map_or(line, |(_, name)| name).into()),
        }
    }
    let starts_with = |frame: &str, prefixes: &[&str]| {
        prefixes.iter().any(|prefix| frame.trim_start_matches('<').starts_with(prefix))
    };
    // With only line tables, names have no paths, and it takes their files to tell them apart.
    let our_files = frames.iter().find_map(|frame| {
        let before = frame.split_once("device/aids/check/stack.rs")?.0;
        Some(before[before.rfind(" (")?..].to_owned())
    });
    let is_runtime = |frame: &str| {
        starts_with(frame, &["std::", "core::", "alloc::", "unknown>"])
            || frame.contains("(/rustc/")
    };
    let is_ours = |frame: &String| {
        starts_with(frame, &["bnxt_re::", "bnxt_re_preload::"])
            || our_files.as_ref().is_some_and(|files| frame.contains(files))
    };
    let is_start = |frame: &String| {
        frame.contains("__rust_begin_short_backtrace") || starts_with(frame, &["__libc_start"])
    };
    let outside = frames.iter().rposition(is_ours).map_or(0, |last| last + 1);
    // Under the stock provider, several frames of libibverbs lie inside the call that was made.
    let verb = frames.iter().rposition(|frame| frame.starts_with("ibv_")).unwrap_or(0);
    let frames = frames.into_iter().skip(outside.max(verb)).take_while(|frame| !is_start(frame));
    frames.filter(|frame| !is_runtime(frame)).take(MAX_FRAMES).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_programs_frames_are_kept() {
        let printed = "   0: bnxt_re::device::aids::check::stack::Stack::capture
             at ./src/device/aids/check/stack.rs:13:14
   1: core::ops::function::FnOnce::call_once
   2: <bnxt_re_preload::verbs::Context as core::ops::Drop>::drop
   3: ibv_reg_mr
   4: <unknown>
   5: main
             at /home/ann/ping.c:31:9
   6: __libc_start_call_main
   7: _start
";
        assert_eq!(super::programs_frames(printed), ["ibv_reg_mr", "main (/home/ann/ping.c:31:9)"]);
    }
}
