//! What a program does with its threads, its stacks, its signals and the loader, and the tools
//! that watch those.

use crate::conformance::{self, HARNESS};
use crate::harness::{Finished, Lab, Stack, source};

const VALGRIND: &str = "valgrind -q --error-exitcode=9 --leak-check=full \
    --errors-for-leak-kinds=definite,indirect";
/// The sanitizer's fixed layout does not survive every kernel's randomisation.
const SANITIZED: &str = "setarch -R";

fn path(file: &str) -> String {
    format!("tests/clients/threads/{file}")
}

/// Compiles a file with the harness of the conformance cases, as `./NAME`.
fn compile(lab: &Lab, name: &str, file: &str, flags: &str) {
    let flags = format!("-I{} -libverbs -lrdmacm {flags}", source("tests/conformance").display());
    lab.compile(name, &[HARNESS, &[&path(file)]].concat(), &flags);
}

fn lab_with(file: &str, flags: &str) -> Lab {
    let lab = Lab::new(Stack::Debian).env("SEMANTICS_TIME_LIMIT", 100);
    compile(&lab, "cases", file, flags);
    lab
}

fn cases_pass(lab: &Lab) {
    assert_eq!(conformance::run(lab).0, [""; 0]);
}

/// `correct.c` must pass, having made every kind of request.
fn all_are_served(Finished { output, counters, .. }: &Finished) {
    assert!(output.contains("9 passed, 0 failed, 0 skipped\n"));
    let served = counters.served;
    assert!([served.sends, served.writes, served.reads, served.atomics].iter().all(|&n| n > 0));
}

fn is_reported(lab: &Lab, tool: &str, case: &str, words: &str) {
    let finished = lab.start(&format!("{tool} ./cases {case}")).wait();
    assert!(!finished.status.success() && finished.output.contains(words), "{case}");
}

#[test]
fn correct_programs_are_clean_under_valgrind() {
    let lab = lab_with("correct.c", "");
    let finished = lab.run(&format!("{VALGRIND} ./cases"));
    all_are_served(&finished);
    // On any device, librdmacm keeps its list of devices by pointers into their middles.
    let lines: Vec<_> = finished.output.lines().collect();
    let doubts = lines.windows(3).filter(|record| record[0].contains("possibly lost"));
    doubts.for_each(|record| assert!(record[2].contains("librdmacm"), "{record:#?}"));

    // These compute checksums of the padding that is sent.
    let lab = lab.options("--check --pcap packets");
    let finished = lab.start(&format!("{VALGRIND} ./cases every_request_in_one_process")).wait();
    assert!(finished.output.contains("1 passed, 0 failed"));
}

#[test]
fn valgrind_still_finds_mistakes() {
    let lab = lab_with("mistaken.c", "");
    is_reported(&lab, VALGRIND, "use_of_bytes_that_did_not_arrive", "depends on uninitialised");
    is_reported(&lab, VALGRIND, "receive_into_freed_memory", "Invalid write");
    is_reported(&lab, VALGRIND, "leaked_domains", "definitely lost");
}

#[test]
fn correct_programs_are_clean_under_thread_sanitizer() {
    // It would otherwise wait a second in each process that ends with a thread running.
    let lab = lab_with("correct.c", "-fsanitize=thread").env("TSAN_OPTIONS", "atexit_sleep_ms=0");
    let finished = lab.run(&format!("{SANITIZED} ./cases"));
    all_are_served(&finished);
    assert!(!finished.output.contains("ThreadSanitizer"));
    let cases = "./cases events_on_another_thread rdma_cm_between_threads";
    lab.options("--driver stock").run(&format!("{SANITIZED} {cases}"));
}

#[test]
fn thread_sanitizer_still_finds_a_race() {
    let lab = lab_with("mistaken.c", "-fsanitize=thread");
    is_reported(&lab, SANITIZED, "race_after_completions", "global 'counter'");
}

#[test]
fn every_call_fits_on_a_small_stack() {
    for options in ["", "--check", "--pcap packets --trace trace --chaos 1"] {
        let lab = lab_with("correct.c", "").options(options);
        for stack in ["thread", "coroutine"] {
            // `--check` has findings, and naming their frames takes the most stack of all.
            all_are_served(&lab.start(&format!("env STACK={stack} ./cases")).wait());
        }
    }
}

#[test]
fn our_thread_keeps_to_a_taskset_and_not_to_its_creators_pinning() {
    let lab = lab_with("scheduling.c", "");
    let case = "./cases our_thread_has_the_cores_of_the_process";
    lab.run(case);
    lab.run(&format!("taskset -c {} {case}", nix::sched::sched_getcpu().unwrap()));
}

/// These take root.
mod surroundings {
    #[test]
    fn a_real_time_thread_that_spins_can_be_written_to() {
        let lab = super::lab_with("scheduling.c", "");
        let mut command = std::process::Command::new("timeout");
        command.args("60 ./bnxt-re run --private -- ./cases".split(' ')).current_dir(lab.path());
        crate::harness::sanitize(&mut command);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[test]
fn waiters_on_rdma_cm() {
    cases_pass(&lab_with("cm_waiters.c", ""));
}

#[test]
fn no_way_to_set_a_handler_displaces_ours() {
    cases_pass(&lab_with("handlers.c", "").options("--driver stock"));
}

#[test]
fn a_plug_in_may_be_bound_deeply() {
    let ways = [
        (Stack::Debian, "native", "-Wl,-z,lazy", ""),
        (Stack::Conda, "native", "-fno-plt -Wl,-z,now", "-DWITH_VERBS -libverbs"),
        (Stack::Debian, "stock", "-Wl,-z,now", ""),
    ];
    for (stack, driver, plugin_flags, host_flags) in ways {
        let lab = Lab::new(stack).options(&format!("--driver {driver}"));
        compile(&lab, "plugin", "plugin.c", &format!("-shared -fPIC {plugin_flags}"));
        lab.compile("host", &[&path("host.c")], &format!("-rdynamic -ldl {host_flags}"));
        let finished = lab.run("./host");
        assert!(finished.output.ends_with("the plug-in's\n"));
        assert_eq!(finished.counters.served.sends, 1);
    }
}

#[test]
fn the_stock_driver_offers_only_what_its_library_has() {
    for (driver, line) in [("native", "found 4, errno 0\n"), ("stock", "found 0, errno 95\n")] {
        let lab = Lab::new(Stack::Debian).options(&format!("--driver {driver}"));
        lab.compile("absent", &[&path("absent.c")], "-fPIC -libverbs -ldl");
        assert!(lab.run("./absent").output.ends_with(line));
    }
}

/// A tracer's definition of a name comes before ours, so no reference may be taken from it.
#[test]
fn a_library_that_is_loaded_as_usual_keeps_its_bindings() {
    for style in ["gnu", "sysv"] {
        let lab = Lab::new(Stack::Debian).env("LD_PRELOAD", "./tracer");
        let flags = format!("-shared -fPIC -ldl -Wl,--hash-style={style}");
        lab.compile("tracer", &[&path("tracer.c")], &flags);
        compile(&lab, "cases", "correct.c", "-Wl,-z,lazy");
        let output = lab.run("./cases queries_and_changes").output;
        assert!(output.contains("traced ibv_get_device_list"));
    }
}
