//! What a process may do besides RDMA: fork, close descriptors, drop root and preload libraries.

use crate::conformance::{self, HARNESS};
use crate::harness::{Finished, Lab, Stack, free_port, source};
use std::env::consts::ARCH;

fn compile(lab: &Lab, file: &str) {
    let flags = format!("-I{} -libverbs -lrdmacm", source("tests/conformance").display());
    let files = ["traffic.c", file].map(|file| format!("tests/clients/process/{file}"));
    lab.compile("cases", &[HARNESS, &[&files[0], &files[1]]].concat(), &flags);
}

/// Compiles a file of cases in this folder, all of which must pass, and gives their SENDs.
fn sends_of(lab: &Lab, file: &str) -> u64 {
    compile(lab, file);
    let (others, Finished { counters, .. }) = conformance::run(lab);
    assert_eq!(others, [""; 0]);
    assert_eq!(counters.requested.sends, counters.served.sends);
    counters.served.sends
}

#[test]
fn a_fork_child_makes_objects_on_what_it_inherits() {
    for stack in Stack::BOTH {
        for driver in ["--driver native", "--driver stock"] {
            assert_eq!(sends_of(&Lab::new(stack).options(driver), "forks.c"), 19);
        }
    }
}

#[test]
fn waits_run_the_device_and_behave_as_on_linux() {
    let lab = Lab::new(Stack::Debian);
    compile(&lab, "event_loops.c");
    assert_eq!(conformance::run(&lab).0, [""; 0]);
}

#[test]
fn peers_and_channels_cost_few_descriptors() {
    let lab = Lab::new(Stack::Debian);
    compile(&lab, "peers.c");
    assert_eq!(lab.run("env BNXT_RE_ENGINES=8 ./cases").counters.served.writes, 2 * 24 * 64);
}

#[test]
fn a_daemon_keeps_a_private_fabric_after_its_launcher() {
    let lab = Lab::new(Stack::Debian);
    compile(&lab, "daemon.c");
    // The daemon reads on until the inner launcher has ended, and `cat` until the daemon has.
    let script = "mkfifo hold; { exec 3<>hold; ./bnxt-re run --private ./cases <hold 3>&-; } | cat";
    let finished = lab.run(&format!("sh -c '{script}'"));
    assert!(finished.output.ends_with("the daemon has connected\n"));
    assert_eq!(finished.counters.served.sends, 2);
}

#[test]
fn unknown_descriptors_can_be_closed_and_replaced() {
    assert_eq!(sends_of(&Lab::new(Stack::Debian), "descriptors.c"), 96);
}

#[test]
fn that_holds_under_the_usual_limit_too() {
    let lab = Lab::new(Stack::Conda);
    compile(&lab, "descriptors.c");
    assert_eq!(lab.run("sh -c 'ulimit -n 1024; ./cases'").counters.served.sends, 96);
}

#[test]
fn a_program_without_rdma_makes_no_extra_call_to_close() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("bystander", &["tests/clients/process/bystander.c"], "");
    assert_eq!(lab.run("./bystander").output, "closed\n");
}

#[test]
fn our_own_calls_enter_no_other_library() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("wrapper.so", &["tests/clients/process/wrapper.c"], "-shared -fPIC");
    compile(&lab, "forks.c");
    let cases = "./cases child_connects_after_its_parent_has_probed";
    let finished = lab.run(&format!("sh -c 'LD_PRELOAD=./wrapper.so:$LD_PRELOAD {cases}'"));
    assert_eq!(finished.counters.served.sends, 2);
}

#[test]
fn a_socket_program_runs_over_rsockets() {
    const BYTES_EACH_WAY: u64 = 50 * 20_000;
    for stack in Stack::BOTH {
        let folder = match stack {
            Stack::Debian => format!("lib/{ARCH}-linux-gnu"),
            Stack::Conda | Stack::Mpich => "lib".into(),
        };
        let library = stack.prefix().join(folder).join("rsocket/librspreload.so");
        let library = library.display();
        let lab = Lab::new(stack);
        lab.compile("sockets", &["tests/clients/process/sockets.c"], "");
        for preload in [format!("{library}:$LD_PRELOAD"), format!("$LD_PRELOAD:{library}")] {
            let port = free_port();
            let line = |role| format!("sh -c 'LD_PRELOAD={preload} exec ./sockets {role} {port}'");
            let server = lab.start(&line("server"));
            let server = server.until("listen", |server| server.output().contains("listening"));
            for end in [lab.run(&line("client")), server.finish()] {
                // rsockets adds its own updates of the buffers' places.
                let expected = BYTES_EACH_WAY..BYTES_EACH_WAY * 11 / 10;
                assert!(expected.contains(&end.counters.served.bytes), "{:?}", end.counters);
            }
        }
    }
}

/// These take root.
mod surroundings {
    use super::*;
    use crate::network::{self, Family};

    #[test]
    fn a_process_that_drops_root_stays_on_its_fabric() {
        assert_eq!(sends_of(&Lab::new(Stack::Debian).run_as_root(), "users.c"), 46);
    }

    #[test]
    fn it_keeps_its_address_and_the_runs_files() {
        let [host, _] = &network::pair(Family::V4);
        let lab = Lab::new(Stack::Conda).run_as_root().on(host);
        let lab = lab.options("--pcap run.pcap --trace run.pftrace");
        compile(&lab, "users.c");
        let finished = lab.run("./cases setuid_before_opening setuid_after_opening");
        assert_eq!(finished.counters.served.sends, 16);
        assert!(lab.path().join("run.pcap").metadata().unwrap().len() > 16 * 1000);
    }

    #[test]
    fn its_broker_hands_out_only_the_roce_port() {
        let [host, _] = &network::pair(Family::V4);
        let lab = Lab::new(Stack::Debian).run_as_root().on(host);
        compile(&lab, "users.c");
        let finished = lab.run("./cases the_brokers_udp_sockets_are_bound_to_the_roce_port");
        assert!(finished.output.ends_with("1 passed, 0 failed, 0 skipped\n"));
    }
}
