//! The launcher disconnects the rdma_cm connections of a process that dies.

use super::link_events::{command, compiled};
use crate::harness::{Lab, Running, Stack};
use crate::network::{self, Family, Host};

const CONNECT: &str = "connect\n  ADDR_RESOLVED\n  ROUTE_RESOLVED\n  ESTABLISHED\n";

/// A listener on the second host, which is idle unless it is told something.
struct Scene {
    hosts: [Host; 2],
    near: Lab,
    listener: Running,
    _far: Lab,
}

impl Scene {
    fn new() -> Self {
        let hosts = network::pair(Family::V4);
        let [near, far] = [0, 1].map(|at| compiled(Lab::new(Stack::Debian).on(&hosts[at])));
        let listener = far.start("./link_events 192.0.2.2").listening_on_cm(&far);
        Self { hosts, near, listener, _far: far }
    }

    fn expect_disconnections(self, count: usize) {
        let is_done = |it: &Running| it.output().matches("EVENT_DISCONNECTED").count() == count;
        self.listener.until("see every disconnection", is_done);
    }
}

/// A client that connects, and then has a shell run a command.
fn client(then: &str) -> String {
    command("192.0.2.1 192.0.2.2", &format!("{CONNECT}{then}"))
}

#[test]
fn the_runs_own_program_is_disconnected_through_loss() {
    let scene = Scene::new();
    // The first two DREQs: the attribute of a datagram for QP 1.
    scene.hosts[1].drop_packets("@th,104,24 1 @th,352,16 0x15 numgen inc mod 100 lt 2");
    assert!(!scene.near.start(&client("kill -9 $PPID")).wait().status.success());
    assert_eq!(scene.hosts[1].dropped(), 2);
    let mut left = std::fs::read_dir(scene.near.path().join("fabric")).unwrap().flatten();
    assert!(!left.any(|entry| entry.file_name().to_string_lossy().starts_with("disconnector")));
    scene.expect_disconnections(1);
}

#[test]
fn orphans_are_disconnected_while_the_run_goes_on() {
    let scene = Scene::new();
    let script =
        format!("for n in 1 2 3; do (setsid {} &); done; sleep 300", client("kill -9 $PPID"));
    std::fs::write(scene.near.path().join("orphans.sh"), script).unwrap();
    let _run = scene.near.start("sh orphans.sh");
    scene.expect_disconnections(3);
}

#[test]
fn a_program_that_dies_with_its_launcher_is_disconnected() {
    let scene = Scene::new();
    let _run = scene.near.start(&client("kill -9 $(cut -d\" \" -f4 /proc/$PPID/stat); sleep 1"));
    scene.expect_disconnections(1);
}

#[test]
fn a_program_that_dies_with_its_whole_process_group_is_disconnected() {
    let scene = Scene::new();
    let _run = scene.near.start(&client("kill -9 0"));
    scene.expect_disconnections(1);
}

#[test]
fn a_cluster_disconnects_a_killed_process_but_not_a_host_that_loses_power() {
    let lab = compiled(Lab::new(Stack::Debian).options("--hosts 2"));
    let listen = "./bnxt-re on host1 -- ./link_events 198.18.0.2 >log & echo $! >pid
        until grep -qs listening log; do sleep 0.02; done; rm log";
    std::fs::write(lab.path().join("listen"), listen).unwrap();
    let connect = "sh listen\nconnect\n  RDMA_CM_EVENT_ADDR_RESOLVED 0
  RDMA_CM_EVENT_ROUTE_RESOLVED 0\n  RDMA_CM_EVENT_ESTABLISHED 0\n";
    // The last connection is to the same host after it has booted again.
    let kill = format!("{connect}kill -9 $(cat pid)\n  RDMA_CM_EVENT_DISCONNECTED 0\n");
    let outage = "./bnxt-re fault power=off host=host1 >/dev/null 2>&1; sleep 0.3
./bnxt-re fault power=on host=host1 >/dev/null 2>&1\n";
    let transcript = format!("{kill}{connect}{outage}{kill}");
    assert_eq!(lab.run(&command("198.18.0.1 198.18.0.2", &transcript)).output, transcript);
}

#[test]
fn nobody_is_told_through_a_port_that_is_down() {
    let scene = Scene::new();
    scene.hosts[1].drop_packets("@th,104,24 1 @th,352,16 0x15");
    scene.near.start(&client("./bnxt-re fault port=down && kill -9 $PPID")).wait();
    assert!(scene.listener.output().contains("CONNECT_REQUEST"));
    assert_eq!(scene.hosts[1].dropped(), 0);
}
