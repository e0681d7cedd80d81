//! Many clusters, large ones, and what is left when one ends.

use super::{lab, pingpong, run, start, stats};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

/// Leaves a daemon with no settings on host1, and notes the user namespace, the folder and the launcher.
const DAEMON: &str = "bnxt-re on host1 'env -i setsid sleep 999 &'
    echo $(readlink /proc/self/ns/user) $BNXT_RE_CLUSTER $PPID >facts";

fn has_members(namespace: &str) -> bool {
    // A zombie keeps its user namespace, and has no others.
    let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes.any(|process| {
        process.join("ns/user").read_link().is_ok_and(|link| link == Path::new(namespace))
            && process.join("ns/net").read_link().is_ok()
    })
}

#[test]
fn nothing_is_left_when_the_program_ends() {
    let lab = lab("--hosts 2");
    run(&lab, DAEMON);
    let facts = fs::read_to_string(lab.path().join("facts")).unwrap();
    let facts: Vec<_> = facts.split_whitespace().collect();
    assert!(!has_members(facts[0]) && !Path::new(facts[1]).parent().unwrap().exists());
}

#[test]
fn nothing_is_left_when_the_launcher_is_killed() {
    let lab = lab("--hosts 2");
    let facts = || fs::read_to_string(lab.path().join("facts")).unwrap_or_default();
    let _running =
        start(&lab, &format!("{DAEMON}; sleep 999")).until("start", |_| facts().ends_with('\n'));
    let facts = facts();
    let [namespace, folder, launcher] = facts.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{facts}")
    };
    let folder = Path::new(folder).parent().unwrap();
    assert!(has_members(namespace) && folder.exists());
    kill(Pid::from_raw(launcher.parse().unwrap()), Signal::SIGKILL).unwrap();
    let start = Instant::now();
    while has_members(namespace) || folder.exists() {
        assert!(start.elapsed() < Duration::from_secs(20), "the cluster is still there");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_host_can_hold_a_cluster_of_its_own() {
    let finished = run(
        &lab("--hosts 1 --devices 2"),
        "bnxt-re run --hosts 3 --devices 1 -- bnxt-re on host2 'hostname; ls /sys/class/infiniband'",
    );
    assert_eq!(finished.output, "host2\nbnxt_re0\n");
}

/// All have the same addresses and ports, and none goes on until all of them listen.
#[test]
fn ten_clusters_do_not_meet() {
    let labs: Vec<_> = (0..10).map(|_| lab("--hosts 2")).collect();
    let script = pingpong("host1", 0).replace("18515;", "18515; echo ready; await test -e go;");
    let running: Vec<_> = labs.iter().map(|lab| start(lab, &script)).collect();
    let ready =
        running.into_iter().map(|it| it.until("listen", |it| it.output().contains("ready")));
    let ready: Vec<_> = ready.collect();
    labs.iter().for_each(|lab| fs::write(lab.path().join("go"), "").unwrap());
    for running in ready {
        let counters = running.finish().counters;
        assert_eq!((counters.served.sends, counters.packets_rejected), (200, 0));
    }
}

/// That is 8,064 neighbours, where Linux's table holds 1,024 learnt ones.
#[test]
fn all_of_64_hosts_reach_each_other_on_both_rails() {
    let lab = lab("--hosts 64 --devices 2");
    let script = r#"
        cat >reach <<'END'
        for peer in host{0..63}-eth{0,1}; do : >/dev/tcp/$peer/1; done 2>&1 | grep -c 'connect: Connection refused'
END
        for host in host{0..63}; do same $(bnxt-re on $host -- bash reach) 128; done
        "#;
    run(&lab, &format!("{script}{}", pingpong("host63", 1)));
    assert_eq!(stats(&lab)["hosts"]["host63"]["total"]["served"]["sends"], 100);
}
