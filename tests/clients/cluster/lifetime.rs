//! Many clusters, large ones, and what is left when one ends.

use super::{lab, pingpong, run, start, stats};
use crate::harness::{Lab, Running};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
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

/// The processes whose files in `/proc` satisfy `is_wanted`, which is given a way to read them.
fn processes(is_wanted: impl Fn(&dyn Fn(&str) -> String) -> bool) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let ids = entries.filter_map(|it| it.file_name().to_str()?.parse().ok().map(Pid::from_raw));
    let read = |id: &Pid, file: &str| fs::read_to_string(format!("/proc/{id}/{file}"));
    ids.filter(|id| is_wanted(&|file| read(id, file).unwrap_or_default())).collect()
}

/// The lab's helpers of this name.
fn helpers(lab: &Lab, name: &str) -> Vec<Pid> {
    let home = format!("HOME={}\0", lab.path().display());
    processes(|read| read("comm").trim_end() == name && read("environ").contains(&home))
}

/// Kills a process and its descendants, as CTest does on a timeout.
fn kill_tree(process: Pid) {
    _ = kill(process, Signal::SIGSTOP);
    let parent = format!("\nPPid:\t{process}\n");
    processes(|read| read("status").contains(&parent)).into_iter().for_each(kill_tree);
    _ = kill(process, Signal::SIGKILL);
}

fn await_true(what: &str, is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(20), "{what} did not happen");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Starts a script that ends with `last` once the file `go` exists, and waits until it runs.
fn start_paused(lab: &Lab, first: &str, last: &str) -> Running {
    start(lab, &format!("{first}\necho ready; await test -e go; {last}"))
        .until("start", |it| it.output().contains("ready"))
}

fn resume(lab: &Lab) {
    fs::write(lab.path().join("go"), "").unwrap();
}

#[test]
fn nothing_is_left_when_the_launcher_is_killed() {
    expect_nothing_left("--hosts 2", |launcher| kill(launcher, Signal::SIGKILL).unwrap());
}

#[test]
fn nothing_is_left_when_the_launchers_tree_is_killed() {
    expect_nothing_left("--hosts 2", kill_tree);
    // The launcher is then a subreaper.
    expect_nothing_left("--hosts 2 --timeout 100s", kill_tree);
}

fn expect_nothing_left(options: &str, kill_launcher: fn(Pid)) {
    let lab = lab(options);
    let facts = || fs::read_to_string(lab.path().join("facts")).unwrap_or_default();
    let _running =
        start(&lab, &format!("{DAEMON}; sleep 999")).until("start", |_| facts().ends_with('\n'));
    let facts = facts();
    let [namespace, folder, launcher] = facts.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{facts}")
    };
    let folder = Path::new(folder).parent().unwrap();
    assert!(has_members(namespace) && folder.exists());
    kill_launcher(Pid::from_raw(launcher.parse().unwrap()));
    await_true("the cluster's end", || !has_members(namespace) && !folder.exists());
}

/// A disconnector that is killed leaves its socket.
#[test]
fn a_disconnector_finishes_when_the_launchers_tree_is_killed() {
    let lab = lab("--address 127.0.0.2 --timeout 100s");
    let _running = start_paused(&lab, "echo $PPID >launcher", "");
    let has_socket = || {
        let mut entries = fs::read_dir(lab.path().join("fabric")).unwrap().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().starts_with("disconnector"))
    };
    assert!(has_socket());
    let launcher = fs::read_to_string(lab.path().join("launcher")).unwrap();
    kill_tree(Pid::from_raw(launcher.trim().parse().unwrap()));
    await_true("the socket's removal", || !has_socket());
}

#[test]
fn a_stopped_helper_does_not_hold_up_the_launcher() {
    for (options, name) in [
        ("--address 127.0.0.2", "rdma-disconnect"),
        ("--hosts 2", "rdma-disconnect"),
        ("--hosts 2", "rdma-cluster"),
        ("--ranks 1", "rdma-watchdog"),
    ] {
        let lab = lab(options);
        let running = start_paused(&lab, "", "");
        kill(helpers(&lab, name)[0], Signal::SIGSTOP).unwrap();
        resume(&lab);
        assert_eq!(running.finish().output, "ready\n");
        assert_eq!(helpers(&lab, name), []);
    }
}

/// SIGCONT does not resume a process that a debugger has stopped.
#[test]
fn a_helper_that_does_not_end_is_killed() {
    // Yama lets a user trace only descendants, and processes in the user's own namespaces.
    let lab = lab("--hosts 1");
    let running = start_paused(&lab, "", "");
    let helper = helpers(&lab, "rdma-cluster")[0];
    ptrace::attach(helper).unwrap();
    waitpid(helper, None).unwrap();
    resume(&lab);
    assert!(running.wait().output.contains("killed rdma-cluster"));
    assert_eq!(waitpid(helper, None), Ok(WaitStatus::Signaled(helper, Signal::SIGKILL, false)));
}

#[test]
fn the_run_fails_when_the_controller_is_killed() {
    for (options, last) in
        [("--hosts 2", ""), ("--hosts 2", "sleep 999"), ("--hosts 2 --ranks 1", "sleep 999")]
    {
        let lab = lab(options);
        let running = start_paused(&lab, DAEMON, last);
        kill(helpers(&lab, "rdma-cluster")[0], Signal::SIGKILL).unwrap();
        resume(&lab);
        let finished = running.wait();
        assert_eq!(finished.status.code(), Some(1));
        assert!(finished.output.contains("the cluster has lost its controller"));
        let facts = fs::read_to_string(lab.path().join("facts")).unwrap();
        assert!(!has_members(facts.split_whitespace().next().unwrap()));
    }
}

#[test]
fn a_disconnector_holds_nothing_of_other_hosts() {
    let lab = lab("--hosts 4");
    let last = "bnxt-re fault power=off host=host1 >/dev/null";
    let running = start_paused(&lab, "for n in 1 2 3; do bnxt-re on host$n true; done", last);
    let descriptors = |helper| {
        let entries = fs::read_dir(format!("/proc/{helper}/fd")).unwrap().flatten();
        Vec::from_iter(entries.map(|it| it.path().read_link().unwrap().display().to_string()))
    };
    let all = Vec::from_iter(helpers(&lab, "rdma-disconnect").into_iter().map(descriptors));
    assert_eq!(all.len(), 4);
    for held in &all {
        assert!(held.len() == all[0].len() && !held.concat().contains("net:["), "{all:?}");
    }
    resume(&lab);
    assert!(!running.finish().output.contains("rdma-disconnect"));
}

#[test]
fn the_mounted_sysfs_follows_each_port() {
    run(
        &lab("--hosts 2 --devices 2"),
        r#"
        state() {
            bnxt-re on host1 -- env -u LD_PRELOAD cat /sys/class/infiniband/$1/ports/1/{,phys_}state | xargs
        }
        up='4: ACTIVE 5: LinkUp' down='1: DOWN 3: Disabled'
        bnxt-re fault port=down host=host1 device=bnxt_re1
        same "$(state bnxt_re0), $(state bnxt_re1)" "$up, $down"
        bnxt-re fault power=off host=host1
        bnxt-re fault --clear
        same "$(state bnxt_re1)" "$up"

        # These are read with no `on`, which would wake the controller.
        here() { [[ $(env -u LD_PRELOAD cat /sys/class/infiniband/bnxt_re0/ports/1/state) == "$1" ]]; }
        bnxt-re fault port=down host=host0
        here '1: DOWN'
        bnxt-re fault port=up host=host0 after=50ms
        await here '4: ACTIVE'
        ip link set eth0 down
        await here '1: DOWN'
        ip link set eth0 up
        await here '4: ACTIVE'
        "#,
    );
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
