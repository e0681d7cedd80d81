//! What a program finds on a host, and `bnxt-re on`.

use super::{lab, pingpong, run, start, stats};
use std::fs;

#[test]
fn each_host_has_its_name_its_interfaces_and_the_users_ids() {
    let lab = lab("--hosts 3 --devices 2");
    run(
        &lab,
        r#"
        same $(hostname) host0
        same "$(bnxt-re on host2 'hostname; ip -br -4 address | awk "{ print \$3 }"' | xargs)" \
            "host2 127.0.0.1/8 198.18.0.3/24 198.18.1.3/24"
        same "$(getent hosts host1 host1-eth1 | cut -d' ' -f1 | xargs)" "198.18.0.2 198.18.1.2"
        same "$(bnxt-re on 198.18.1.2 hostname)" host1
        same "$(bnxt-re on host1 'id -u; id -g' | xargs)" "$(stat -c '%u %g' .)"
        fails test $(id -u) = 0
        same "$(bnxt-re on host1 pwd)" $PWD
        for file in /proc/sys/kernel/random/boot_id /sys/class/infiniband/bnxt_re0/node_guid; do
            fails test $(cat $file) = $(bnxt-re on host1 cat $file)
        done
        fails ip route get 192.0.2.1
        "#,
    );
}

#[test]
fn a_program_without_the_library_sees_the_devices_in_sysfs() {
    run(
        &lab("--hosts 2 --devices 2"),
        r#"
        bare() { bnxt-re on host1 -- env -u LD_PRELOAD "$@" | xargs; }
        same "$(bare ls /sys/class/infiniband)" "bnxt_re0 bnxt_re1"
        same "$(bare ls /sys/class/net | grep -o 'eth.*1')" "eth0 eth1"
        port=/sys/class/infiniband/bnxt_re1/ports/1
        same "$(bare cat $port/gids/3 $port/gid_attrs/ndevs/3 $port/state)" \
            "0000:0000:0000:0000:0000:ffff:c612:0102 eth1 4: ACTIVE"
        same "$(bare ls /sys/class/infiniband/bnxt_re1/device/net)" eth1
        "#,
    );
}

#[test]
fn traffic_between_hosts_is_packets_on_the_chosen_nic() {
    let lab = lab("--hosts 3 --devices 2");
    run(&lab, &pingpong("host2", 1));
    let hosts = &stats(&lab)["hosts"];
    for host in ["host0", "host2"] {
        let devices = &hosts[host]["devices"];
        assert_eq!(devices["bnxt_re1"]["requested"]["sends"], 100);
        assert!(devices["bnxt_re1"]["packets_sent"].as_u64().unwrap() >= 100);
        assert_eq!(devices["bnxt_re0"]["packets_sent"], 0);
    }
    assert_eq!(hosts["host1"]["total"]["packets_received"], 0);
}

#[test]
fn on_passes_input_arguments_signals_and_the_status() {
    run(
        &lab("--hosts 2"),
        r#"
        same "$(echo words | bnxt-re on host1 -- cat)" words
        same "$(bnxt-re on host1 -- printf '[%s]' 'a b' '$HOME;' -- --help)" '[a b][$HOME;][--][--help]'
        same "$(bnxt-re on host1 echo '$BNXT_RE_HOST;' bnxt-re on host0 hostname | xargs)" "host1 host0"
        same "$(bnxt-re on host1 exit 7 || echo $?)" 7
        same "$(bnxt-re on host1 -- ./absent || echo $?)" 127
        bnxt-re on host1 'trap "exit 9" USR1; touch ready; while sleep 0.02; do :; done' &
        await test -e ready
        kill -USR1 $!
        wait $! || status=$?
        same $status 9
        "#,
    );
}

#[test]
fn a_cluster_can_be_entered_and_faulted_from_outside() {
    let inside = lab("--hosts 2");
    let cluster = start(&inside, "echo $BNXT_RE_CLUSTER >name; sleep 100");
    let name = || fs::read_to_string(inside.path().join("name")).unwrap_or_default();
    let _cluster = cluster.until("start", |_| name().ends_with('\n'));
    run(
        &lab("").env("NAME", name().trim()),
        r#"
        bnxt-re top --list | grep -F $NAME
        bnxt-re fault --fabric $NAME port=down host=host1
        same "$(bnxt-re on --cluster $NAME host1 'hostname; cat /sys/class/net/eth0/carrier' | xargs)" "host1 0"
        "#,
    );
}

#[test]
fn ranks_take_the_hosts_in_turn() {
    let lab = lab("--hosts 3 --ranks 4").with_built("examples/histogram");
    let finished = lab.run("sh -c 'echo $BNXT_RE_RANK is on $(hostname); exec ./histogram'");
    for (rank, host) in [0, 1, 2, 0].into_iter().enumerate() {
        assert!(finished.output.contains(&format!("{rank} is on host{host}")));
    }
    assert_eq!(finished.output.matches("of 4 is right").count(), 4);
    assert!(stats(&lab)["hosts"]["host2"]["total"]["packets_sent"].as_u64().unwrap() > 100);
}

#[test]
fn mistakes_are_refused_with_what_exists() {
    run(
        &lab("--hosts 2"),
        r#"
        refused() { fails "${@:2}" 2>error; cat error; grep -qF "$1" error; }
        refused 'host0 to host1' bnxt-re on host2 true
        refused 'host0 to host1' bnxt-re fault power=off host=host2
        refused 'host1 has bnxt_re0' bnxt-re fault port=down host=host1 device=bnxt_re1
        refused 'host0 to host2' bnxt-re run --hosts 3 --fault partition=host0,host3 -- true
        refused 'only bnxt_re0' bnxt-re run --hosts 3 --fault 'port=down device=bnxt_re1' -- true
        refused '1..=64' bnxt-re run --hosts 65 -- true
        refused 'not a cluster' env -u BNXT_RE_CLUSTER bnxt-re on host1 true
        "#,
    );
}

/// The limit is lowered only in a user namespace of the test's own.
#[test]
fn forbidden_namespaces_are_explained() {
    let script = "unshare -Ur sh -c 'echo 0 >/proc/sys/user/max_user_namespaces
                  HOME=$PWD TMPDIR=$PWD bnxt-re run --hosts 2 -- true'";
    let finished = start(&lab(""), script).wait();
    assert_eq!(finished.status.code(), Some(1));
    assert!(finished.output.contains("--hosts needs user namespaces, which this allows:"));
    assert!(finished.output.contains("--address 127.0.0.2 --address 127.0.0.3"));
}
