//! Limits, shortages and sandboxes under `bnxt-re run`. `tests/limits` has them through Rust.

#[path = "../../support/sandbox.rs"]
mod sandbox;
#[path = "../../support/stated.rs"]
mod stated;
mod surroundings;

use crate::conformance::{self, HARNESS};
use crate::harness::{Finished, Lab, Stack, source};
use bnxt_re::Profile;
use stated::stated;

/// Compiles a file of cases in this folder, all of which must pass.
fn passes(lab: &Lab, file: &str) -> Finished {
    let flags = format!("-I{} -libverbs -lrdmacm", source("tests/conformance").display());
    lab.compile("cases", &[HARNESS, &[&format!("tests/clients/limits/{file}")]].concat(), &flags);
    let (others, finished) = conformance::run(lab);
    assert_eq!(others, [""; 0]);
    finished
}

#[test]
fn large_numbers_of_objects_work() {
    let lab = Lab::new(Stack::Debian).env("SEMANTICS_TIME_LIMIT", 100);
    assert_eq!(passes(&lab, "scale.c").counters.served.writes, 2 * 101);
}

#[test]
fn each_shortage_is_named_and_recovered_from() {
    let output = passes(&Lab::new(Stack::Debian).options("--explain"), "exhaustion.c").output;
    for cause in [
        "link to its process could not be made: Too many open files",
        "could not take the link: Cannot allocate memory",
        "cannot start the device's thread",
        "mappings of vm.max_map_count",
        "has too many open files. Raise its ulimit -n",
    ] {
        assert!(output.contains(cause), "no {cause:?}");
    }
}

#[test]
fn a_closed_owner_is_served_in_and_out_of_a_sandbox() {
    let lab = Lab::new(Stack::Debian);
    let by_lane = |Finished { counters, .. }| {
        assert_eq!((counters.served.writes, counters.inlet_writes), (2000, 0));
    };
    by_lane(passes(&lab, "closed.c"));
    // Tests may share the main thread.
    let sandboxed = || {
        sandbox::refuse(sandbox::SHORTCUTS, nix::libc::EPERM);
        sandbox::refuse(&[nix::libc::SYS_rseq], nix::libc::ENOSYS);
        by_lane(lab.run("./cases"));
        let rally = crate::pingpong::both_ends(crate::harness::free_port(), "-n 200");
        assert_eq!(lab.run(&format!("sh -ec '{rally}'")).counters.served.sends, 400);
        let lab = Lab::new(Stack::Debian).with_built("examples/halo").options("--ranks 3");
        assert_eq!(lab.run("./halo").output.matches("of 3 is right").count(), 3);
    };
    std::thread::scope(|scope| _ = scope.spawn(sandboxed));
}

#[test]
fn verbs_reports_the_stated_limits() {
    for profile in Profile::ALL {
        for driver in ["native", "stock"] {
            let options = format!("--profile {profile} --driver {driver}");
            let output = Lab::new(Stack::Conda).options(&options).run("ibv_devinfo -v").output;
            for row in stated::rows().filter(|row| !row.verbs.is_empty()) {
                let mut words = output.split_whitespace();
                let text =
                    words.find(|word| word.strip_suffix(':') == Some(row.verbs)).and(words.next());
                let reported = match text.expect(row.verbs).split_once("0x") {
                    Some((_, hex)) => u64::from_str_radix(hex, 16),
                    None => text.unwrap().parse(),
                };
                assert_eq!(reported, Ok(row.limit(profile)), "{} with {options}", row.verbs);
            }
        }
    }
}

#[test]
fn the_command_ends_at_its_limits() {
    let lab = Lab::new(Stack::Debian);
    let capped = |line: String| lab.start(&format!("sh -c 'ulimit -v 262144; {line}'")).wait();
    let (devices, ranks) = (stated("NICs for"), stated("Processes for"));
    let listed = capped(format!("./bnxt-re run --devices {devices} ibv_devinfo")).output;
    assert_eq!(listed.matches("PORT_ACTIVE").count(), devices);
    assert_eq!(capped(format!("./bnxt-re run --ranks {ranks} echo")).output.lines().count(), ranks);
    let input = stated("Bytes of input");
    // One doorbell, and a comment.
    let padded =
        |bytes| format!("(echo 0000000000000000; tr -c a \\# </dev/zero) | head -c {bytes}");
    assert!(capped(format!("{} | ./bnxt-re decode doorbell", padded(input))).status.success());
    for (line, reason) in [
        (format!("./bnxt-re run --devices {} true", devices + 1), format!("1..={devices}")),
        (format!("./bnxt-re run --ranks {} true", ranks + 1), format!("1..={ranks}")),
        (format!("{} | ./bnxt-re decode doorbell", padded(input + 1)), "16 MiB".into()),
        ("./bnxt-re decode wqe </dev/zero".into(), "16 MiB".into()),
        ("./bnxt-re run --faults /dev/zero true".into(), "256 KiB".into()),
    ] {
        let finished = capped(line);
        assert!(!finished.status.success() && finished.output.contains(&reason), "no {reason:?}");
    }
}
