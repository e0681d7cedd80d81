//! rdma-core's `ibv_devinfo` and pingpongs.

use crate::harness::{Lab, Stack, free_port};

/// A script that runs an RC server and its client.
pub fn both_ends(port: u16, flags: &str) -> String {
    let line = format!("ibv_rc_pingpong -g 3 -e -p {port} {flags}");
    let listening = format!("grep -qs \":{port:04X} 0*:0000 0A\" /proc/net/tcp /proc/net/tcp6");
    format!("{line} & until {listening}; do sleep 0.05; done; {line} 127.0.0.1; wait $!")
}

/// Each QP but one may have a message too many under way at the end.
fn rally(tool: &str, qps: u64, flag_sets: &[&str]) {
    for stack in Stack::BOTH {
        let lab = Lab::new(stack);
        for flags in flag_sets {
            let port = free_port();
            let line = format!("{tool} -g 3 -p {port} -n 64 {flags}");
            let server = lab.start(&line).listening_on(port);
            for end in [lab.run(&format!("{line} 127.0.0.1")), server.finish()] {
                // A wrong byte under `-c` is only reported.
                assert!(end.output.contains("64 iters") && !end.output.contains("invalid data"));
                for sends in [end.counters.requested.sends, end.counters.served.sends] {
                    assert!((64..64 + qps).contains(&sends), "{sends}");
                }
            }
        }
    }
}

#[test]
fn devinfo_describes_each_chip() {
    for stack in Stack::BOTH {
        for (profile, part) in [("thor", 0x1750), ("thor2", 0x1760)] {
            let lab = Lab::new(stack).options(&format!("--devices 2 --profile {profile}"));
            let finished = lab.run("ibv_devinfo -v");
            let words = finished.output.split_whitespace().collect::<Vec<_>>().join(" ");
            let part = format!("vendor_part_id: {part}");
            for fact in [&part, "PORT_ACTIVE (4)", "Ethernet", "GID[ 3]: ::ffff:127.0.0.1, RoCE v2"]
            {
                assert_eq!(words.matches(fact).count(), 2, "{fact}");
            }
            assert_eq!(finished.counters.requested, Default::default());
        }
    }
}

#[test]
fn rc() {
    rally("ibv_rc_pingpong", 1, &["-c", "-c -e -s 100000", "-c -N", "-c -t", "-N -e"]);
}

#[test]
fn ud() {
    rally("ibv_ud_pingpong", 1, &["-c", "-c -e"]);
}

#[test]
fn srq() {
    rally("ibv_srq_pingpong", 16, &["-c", "-c -e"]);
}
