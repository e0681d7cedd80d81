//! Which hosts and processes a cluster's fault rules reach, and when.

use super::{lab, run};

/// `watch HOST` keeps a device open there, with its events in the file `HOST`.
const HELPERS: &str = r#"
watch() { bnxt-re on $1 -- stdbuf -oL ibv_asyncwatch >$1 2>&1 & await grep -qs FD $1; }
port_is() { bnxt-re on $1 -- ibv_devinfo | grep "PORT_$2"; }
refused() { fails "${@:2}" 2>error; cat error; grep -qF "$1" error; }
"#;

fn output(options: &str, script: &str) -> String {
    run(&lab(options), &format!("{HELPERS}{script}")).output
}

#[test]
fn port_up_undoes_a_port_down_inside_the_nic() {
    output(
        "--hosts 2",
        "watch host1
        bnxt-re fault port=down pid=$!
        await grep PORT_ERR host1
        bnxt-re fault port=up
        await grep PORT_ACTIVE host1

        bnxt-re fault on=alloc_pd nth=1 port=down host=host0
        ibv_rc_pingpong -g 3 &
        await port_is host0 DOWN
        bnxt-re fault port=up host=host0
        port_is host0 ACTIVE",
    );
}

#[test]
fn a_partition_between_processes_on_different_hosts_is_refused() {
    output(
        "--hosts 2",
        "launch() { bnxt-re run --hosts 2 $1 --fault $2 -- true; }
        refused partition=host0,host1 launch --ranks=2 partition=rank0,rank1
        refused partition=hostA,hostB launch '' partition=rank0,rank1
        launch --ranks=3 partition=rank0,rank2
        launch '' partition=rank0,rank1,host=host1
        bnxt-re run --ranks 2 --fault partition=rank0,rank1 -- true

        BNXT_RE_RANK=0 watch host0
        BNXT_RE_RANK=1 watch host1
        refused partition=host0,host1 bnxt-re fault partition=rank0,rank1
        refused partition=host1,host0 bnxt-re fault partition=pid$!,rank0",
    );
}

#[test]
fn a_nested_run_covers_every_host_and_takes_no_link_rules() {
    output(
        "--hosts 2 --fault remove=true,for=1ms --fault port=up",
        "bnxt-re run -- bnxt-re on host1 -- ibv_devinfo
        bnxt-re run --private -- bnxt-re on host1 -- ibv_devinfo
        fails bnxt-re run --fault remove=true,host=host1 -- bnxt-re on host1 -- ibv_devinfo
        port_is host1 ACTIVE
        for rule in partition=host0,host1 power=off,host=host1 port=down; do
            refused 'a nested run cannot' bnxt-re run --fault $rule -- true
        done
        refused 'whole hosts' bnxt-re run --private --fault partition=host0,host1 -- true",
    );
}

#[test]
fn a_stopped_process_delays_only_its_own_rules_and_uses_up_no_time() {
    output(
        "--hosts 3",
        "watch host1
        kill -STOP $!
        timeout 1.9 bnxt-re fault partition=host0,host2
        timeout 1.9 bnxt-re fault port=down host=host1 after=1h
        timeout 1.9 bnxt-re fault drop=1% host=host2
        bnxt-re fault fatal=true for=1900ms host=host1 | grep 'does not answer'
        fails bnxt-re on host1 -- ibv_devinfo
        kill -CONT $!
        await grep DEVICE_FATAL host1",
    );
}

#[test]
fn rules_keep_their_numbers_and_late_link_rules_are_reported() {
    let rules = [
        "partition=host0,host1",
        "power=off,host=host1,after=1h",
        "on=create_srq,errno=ENOMEM",
        "port=up",
        "on=alloc_pd,errno=ENOMEM",
        "port=up,after=1h",
    ];
    let options = format!("--hosts 2 --explain --fault {}", rules.join(" --fault "));
    let output = output(&options, "fails ibv_rc_pingpong -g 3");
    let idle = output.lines().filter_map(|line| line.split_once("fault rule ")?.1.split_once(": "));
    let idle: Vec<_> = idle.filter(|(what, _)| what.ends_with("never fired")).collect();
    let expected = [
        ("2 never fired", "power=off host=host1 after=1h"),
        ("3 never fired", "on=create_srq errno=ENOMEM"),
        ("6 never fired", "port=up after=1h"),
    ];
    assert_eq!(idle, expected);
    assert!(output.contains("rule 5"), "{output}");
}
