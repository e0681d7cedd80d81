//! Faults and chaos under other people's programs.

use crate::harness::{Lab, Stack, free_port};
use crate::pingpong::both_ends;
use crate::rdma_cm::serve;
use crate::ucx;

const DRIVERS: [&str; 2] = ["--driver native", "--driver stock"];

#[track_caller]
fn assert_says(output: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(output.contains(part), "no {part:?}"));
}

#[test]
fn a_file_of_faults_fails_a_pingpong_and_its_idle_rule_is_named() {
    for driver in DRIVERS {
        let lab = Lab::new(Stack::Debian).options(&format!("{driver} --faults faults.toml"));
        let rules = "seed = 7\n[[fault]]\non = 'send'\nnth = 10\nstatus = 'IBV_WC_REM_OP_ERR'\n\
                     [[fault]]\non = 'ibv_reg_mr'\nnth = 3\nerrno = 'enomem'\n";
        std::fs::write(lab.path().join("faults.toml"), rules).unwrap();
        let finished = lab.start(&format!("sh -c '{}'", both_ends(free_port(), ""))).wait();
        assert!(!finished.status.success() && !finished.output.contains("rule 1 never"));
        let idle = "fault rule 2 never fired: on=ibv_reg_mr nth=3 errno=enomem";
        assert_says(&finished.output, &["seed=7", "remote operation error (11)", idle]);
        assert_eq!(finished.counters.requested.sends, 18);
    }
}

#[test]
fn calls_that_make_query_and_destroy_can_fail() {
    for driver in DRIVERS {
        for (call, complaint) in [
            ("create_comp_channel", "Couldn't create completion channel"),
            ("reg_mr", "Couldn't register MR"),
            ("query_port", "Couldn't get port info"),
            ("destroy_qp", "Couldn't destroy QP"),
            ("dereg_mr", "Couldn't deregister MR"),
        ] {
            let lab = Lab::new(Stack::Debian).options(driver);
            let (lab, port) = (lab.options(&format!("--fault on={call},errno=EBUSY")), free_port());
            let line = match call.starts_with("de") {
                true => format!("sh -c '{}'", both_ends(port, "-n 2")),
                false => format!("ibv_rc_pingpong -g 3 -e -p {port}"),
            };
            assert_says(&lab.start(&line).wait().output, &[complaint]);
        }
    }
}

#[test]
fn a_running_program_sees_its_port_go_down_and_its_device_die() {
    for driver in DRIVERS {
        let lab = Lab::new(Stack::Debian).options(driver);
        let mut watcher =
            lab.start("ibv_asyncwatch").until("open", |it| it.output().contains("FD"));
        for (rule, event) in [
            ("port=down", "IBV_EVENT_PORT_ERR (10), port 1"),
            ("--clear", "IBV_EVENT_PORT_ACTIVE (9), port 1"),
            ("fatal=true", "IBV_EVENT_DEVICE_FATAL (8)"),
        ] {
            // As from another terminal. In a run of its own, the rule would end at once.
            let line = format!("env -u BNXT_RE_RUN ./bnxt-re fault {rule}");
            assert_says(&lab.run(&line).output, &["bnxt_re0 of"]);
            watcher = watcher.until("see it", |it| it.output().contains(event));
        }
        watcher.stop();
        lab.run("./bnxt-re fault --clear");
        let idle = lab.start("./bnxt-re fault on=send rnr=1").wait();
        assert_says(&idle.output, &["no device is open"]);
        let lab = lab.options("--devices 2 --fault port=down,device=bnxt_re1");
        let described = lab.run("ibv_devinfo").output;
        assert!(described.find("PORT_ACTIVE").unwrap() < described.find("PORT_DOWN").unwrap());
    }
}

/// The options for each chaos seed, under the checker. `BNXT_RE_CHAOS_SEEDS` says how many.
fn chaos() -> impl Iterator<Item = String> {
    let seeds = std::env::var("BNXT_RE_CHAOS_SEEDS").map_or(2, |count| count.parse().unwrap());
    (1..=seeds).map(|seed: u64| format!("--check --chaos {seed}"))
}

#[test]
fn the_pingpongs_pass_under_chaos() {
    for (options, driver) in chaos().zip(DRIVERS.into_iter().cycle()) {
        let lab = Lab::new(Stack::Debian).options(&options).options(driver);
        for tool in ["rc_pingpong", "rc_pingpong -e -s 70000", "ud_pingpong", "srq_pingpong"] {
            let port = free_port();
            let line = format!("ibv_{tool} -c -g 3 -p {port} -n 100");
            let server = lab.start(&line).listening_on(port);
            for end in [lab.run(&format!("{line} 127.0.0.1")), server.finish()] {
                assert!(end.output.contains("100 iters") && !end.output.contains("invalid data"));
            }
        }
    }
}

#[test]
fn rping_passes_under_chaos() {
    for options in chaos() {
        let (lab, line) =
            (Lab::new(Stack::Debian).options(&options), "rping -V -C 20 -a 127.0.0.1");
        let (server, client) = serve(&lab, &format!("{line} -s"), &format!("{line} -c"));
        assert_eq!((server.counters.requested.writes, client.counters.requested.sends), (20, 40));
    }
}

#[test]
fn ucx_and_open_mpi_pass_under_chaos() {
    for (options, stack) in chaos().zip(Stack::BOTH.into_iter().cycle()) {
        let lab = |transports| ucx::lab(stack, transports).options(&options);
        assert!(ucx::perftest(lab("rc_verbs,ud_verbs"), "tag_bw -s 100000").bytes >= 10_000_000);
        ucx::open_mpi(lab("rc_verbs,ud_verbs,self"));
    }
}

#[test]
fn our_examples_pass_under_chaos() {
    for options in chaos() {
        for (name, ranks) in [
            ("histogram", 4),
            ("halo", 4),
            ("tour", 4),
            ("hello", 1),
            ("two_processes", 1),
            ("tokio", 1),
        ] {
            let lab = Lab::new(Stack::Debian).with_built(&format!("examples/{name}"));
            lab.options(&options).options(&format!("--ranks {ranks}")).run(&format!("./{name}"));
        }
    }
}
