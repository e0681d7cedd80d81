//! Links, partitions and power, as TCP and RDMA see them.

use super::{lab, run};

/// Starts a TCP and an rdma_cm server on host1 and host2. `works` and `is_cut` try both from host0.
const SERVERS: &str = r#"
serve() {
    bnxt-re on $1 -- python3 -c 'import socket, time
server = socket.create_server(("", 7000), backlog=99); time.sleep(999)' &
    bnxt-re on $1 -- rping -s -P -a 0.0.0.0 >/dev/null 2>&1 &
    await listens $1 7000
}
tcp() { timeout $1 bash -c ": >/dev/tcp/$2/7000"; }
rdma() { timeout $1 rping -c -C 1 -a $2; }
works() { tcp 30 $1; await rdma 30 $1; }
is_cut() { fails tcp 0.3 $1; fails rdma 0.3 $1; }
port_is() { bnxt-re on $1 -- ibv_devinfo -d $2 | grep "PORT_$3"; }
serve host1
serve host2
"#;

fn with_servers(options: &str, script: &str) {
    run(&lab("--hosts 3 --devices 2").options(options), &format!("{SERVERS}{script}"));
}

#[test]
fn a_port_that_is_down_stops_tcp_and_rdma_on_that_nic_only() {
    with_servers(
        "",
        "works host1-eth1
        bnxt-re fault port=down host=host1 device=bnxt_re1
        port_is host1 bnxt_re1 DOWN
        is_cut host1-eth1
        works host1-eth0
        works host2-eth1
        bnxt-re fault --clear
        works host1-eth1

        bnxt-re on host1 ip link set eth0 down
        port_is host1 bnxt_re0 DOWN
        is_cut host1-eth0

        bnxt-re fault port=down host=host2 after=100ms for=2s
        await port_is host2 bnxt_re0 DOWN
        await port_is host2 bnxt_re0 ACTIVE
        works host2",
    );
}

#[test]
fn a_partition_cuts_two_hosts_on_every_rail_and_no_port_goes_down() {
    with_servers(
        "--fault partition=host0,host2",
        "is_cut host2-eth0
        is_cut host2-eth1
        port_is host2 bnxt_re0 ACTIVE
        works host1
        bnxt-re on host1 -- bash -c ': >/dev/tcp/host2/7000'
        bnxt-re fault --clear
        works host2",
    );
}

#[test]
fn nics_on_different_switches_need_only_their_own_links_and_obey_a_partition() {
    with_servers(
        "",
        "across() { timeout $1 rping -c -C 3 -S 60000 -V -I 198.18.0.1 -a $2; }
        bnxt-re fault port=down host=host0 device=bnxt_re1
        bnxt-re fault port=down host=host1 device=bnxt_re0
        await across 30 host1-eth1
        await across 30 host2-eth1
        bnxt-re fault partition=host0,host2
        fails across 0.5 host2-eth1
        across 30 host1-eth1",
    );
}

#[test]
fn a_host_loses_power_in_silence_and_boots_empty() {
    with_servers(
        "",
        r#"works host1
        boot=$(bnxt-re on host1 cat /proc/sys/kernel/random/boot_id)
        bnxt-re on host1 'setsid sleep 999 & echo $! >daemon'
        exec 3<>/dev/tcp/host1/7000
        bnxt-re fault power=off host=host1
        fails test -e /proc/$(cat daemon)/ns/net
        fails bnxt-re on host1 true
        is_cut host1
        works host2
        # A read that times out has seen neither a FIN nor a reset.
        read -t 0.1 -u 3 || status=$?
        ((status > 128))

        bnxt-re fault power=on host=host1
        fails test $boot = $(bnxt-re on host1 cat /proc/sys/kernel/random/boot_id)
        fails listens host1 7000
        serve host1
        works host1"#,
    );
}

/// The rule is set from host0, before any process on host1 has opened the NIC.
#[test]
fn a_rule_for_a_nic_holds_for_later_processes_on_its_host_only() {
    with_servers(
        "",
        "bnxt-re fault drop=true host=host1 device=bnxt_re0
        bnxt-re on host1 -- ibv_rc_pingpong -g 3 -n 1 -e &
        await listens host1 18515
        fails timeout 20 ibv_rc_pingpong -g 3 -n 1 -e host1 2>error
        grep 'retry counter exceeded' error
        works host1-eth1
        works host2",
    );
}
