//! The failover example, UCX and Open MPI in a cluster.

use super::{lab, run, stats};
use crate::harness::{Lab, Stack, source};
use crate::ucx;
use std::fs;

#[test]
fn the_failover_example_loses_and_repeats_nothing() {
    let lab = lab("--hosts 2 --devices 2 --require-rdma --timeout 100s");
    for file in fs::read_dir(source("examples/failover")).unwrap().flatten() {
        fs::copy(file.path(), lab.path().join(file.file_name())).unwrap();
    }
    let output = run(&lab, "./test.sh").output;
    assert!(output.contains("nothing was lost or repeated"));
    let [_, first, second, kill, power] = output.split("== ").collect::<Vec<_>>()[..] else {
        panic!("a failure is missing")
    };
    assert!(first.contains("rail 0 is down") && second.contains("rail 1 is down"));
    assert!(kill.contains("DISCONNECTED") && !power.contains("DISCONNECTED"));
    for device in ["bnxt_re0", "bnxt_re1"] {
        assert!(stats(&lab)["devices"][device]["served"]["bytes"].as_u64().unwrap() > 1 << 20);
    }
}

fn two_rails(stack: Stack) -> Lab {
    (Lab::new(stack).options("--hosts 2 --devices 2").env("UCX_TLS", "rc_verbs,ud_verbs"))
        .env("UCX_NET_DEVICES", "bnxt_re0:1,bnxt_re1:1")
        .env("UCX_FENCE_MODE", "weak")
}

const UCX_SERVER: &str = "bnxt-re on host1 -- stdbuf -oL ucx_perftest >server 2>&1 &
    await listens host1 13337
    client='ucx_perftest host1 -e -t tag_bw -s 1048576 -w 10'\n";

#[test]
fn ucx_with_error_handling_uses_both_rails() {
    for stack in Stack::BOTH {
        let lab = two_rails(stack);
        let finished = run(&lab, &format!("{UCX_SERVER} $client -n 100; wait $!"));
        assert_eq!(finished.counters.failures, 0);
        for device in ["bnxt_re0", "bnxt_re1"] {
            let bytes = &stats(&lab)["devices"][device]["requested"]["bytes"];
            assert!(bytes.as_u64().unwrap() > 40 << 20, "{device}: {bytes}");
        }
    }
}

#[test]
fn ucx_calls_its_error_handler_when_a_rail_goes_down() {
    for stack in Stack::BOTH {
        let lab = two_rails(stack).env("UCX_RC_TIMEOUT", "100ms");
        let script = r#"$client -n 100000000 &
            is_streaming() { (($(cat /sys/class/net/eth1/statistics/tx_bytes) > 20000000)); }
            await is_streaming
            fails grep 'error handler' server
            bnxt-re fault port=down host=host0 device=bnxt_re1
            await grep 'error handler called .*Endpoint timeout' server"#;
        assert!(run(&lab, &format!("{UCX_SERVER}{script}")).counters.failures > 0);
    }
}

#[test]
fn open_mpi_starts_its_ranks_on_four_hosts_through_on() {
    for stack in Stack::BOTH {
        let lab = ucx::lab(stack, "rc_verbs,ud_verbs,self").options("--hosts 4");
        lab.compile_mpi();
        let line = format!(
            "mpirun --host host0,host1,host2,host3 --bind-to none \
             --mca plm_rsh_agent 'bnxt-re on' {} ./mpi",
            ucx::FOR_OPEN_MPI
        );
        assert_eq!(run(&lab, &line).output.matches("of 4 is right").count(), 4);
        for host in ["host0", "host1", "host2", "host3"] {
            let packets = &stats(&lab)["hosts"][host]["total"]["packets_sent"];
            assert!(packets.as_u64().unwrap() > 1000, "{host}: {packets}");
        }
    }
}
