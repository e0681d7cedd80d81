//! librdmacm's programs on two hosts.

use crate::harness::{Lab, Stack};
use crate::network::{self, Family, Host};
use bnxt_re::Traffic;

/// The request counters of a server on the second host and of its client on the first.
fn serve([near, far]: &[Host; 2], server: &str, client: &str) -> (Traffic, Traffic) {
    let [near, far] = [near, far].map(|host| Lab::new(Stack::Debian).on(host));
    let server = far.start(server).listening_on_cm(&far);
    let client = near.run(client);
    (server.finish().counters.requested, client.counters.requested)
}

#[test]
fn rping_ucmatose_and_udaddy_cross_either_family() {
    for family in [Family::V4, Family::V6] {
        let hosts = network::pair(family);
        let address = hosts[1].address();
        let line = format!("rping -V -C 20 -S 10000 -a {address}");
        let (server, client) = serve(&hosts, &format!("{line} -s"), &format!("{line} -c"));
        assert_eq!((server.reads, server.writes, client.sends), (20, 20, 40));
        for program in ["ucmatose", "udaddy"] {
            let [server, client] =
                ["-b", "-s"].map(|role| format!("{program} -c 4 -C 5 {role} {address}"));
            let (server, client) = serve(&hosts, &server, &client);
            assert_eq!((server.sends, client.sends), (20, 20), "{program}");
        }
    }
}

#[test]
fn connections_are_made_through_loss() {
    let hosts = network::pair(Family::V4);
    // Every third REQ, REP and RTU: the attribute of a datagram for QP 1.
    let setting_up = "@th,104,24 1 @th,352,16 0x10-0x14 numgen inc mod 3 == 0";
    hosts.iter().for_each(|host| host.drop_packets(setting_up));
    let line = "ucmatose -c 4 -C 5";
    let (server, client) = serve(&hosts, line, &format!("{line} -s {}", hosts[1].address()));
    assert_eq!((server.sends, client.sends), (20, 20));
    assert!(hosts.iter().all(|host| host.dropped() > 0));
}

#[test]
fn listeners_share_an_address_and_outlive_a_killed_one() {
    let [near, far] = network::pair(Family::V4);
    let line = |port: u16| format!("rping -V -C 2 -a {} -p {port}", far.address());
    let [near_lab, far_lab] = [&near, &far].map(|host| Lab::new(Stack::Debian).on(host));
    let listen = |port| {
        let server = far_lab.start(&format!("stdbuf -oL {} -s -d", line(port)));
        server
            .until("listen", |server| server.output().contains("rdma_listen"))
            .listening_on_cm(&far_lab)
    };
    let [killed, first, second] = [1, 2, 3].map(listen);
    near_lab.run(&format!("{} -c", line(2)));
    first.finish();
    drop(killed);
    near_lab.run(&format!("{} -c", line(3)));
    second.finish();
}

#[test]
fn a_program_that_exits_while_connected_disconnects() {
    let [near, far] = network::pair(Family::V4);
    let [near_lab, far_lab] = [&near, &far].map(|host| Lab::new(Stack::Debian).on(host));
    let programs = [&near_lab, &far_lab];
    for lab in programs {
        lab.compile("leave", &["tests/clients/programs/leave.c"], "-lrdmacm -libverbs");
    }
    let server = far_lab.start(&format!("./leave {} listen", far.address()));
    let server = server.listening_on_cm(&far_lab);
    near_lab.run(&format!("./leave {}", far.address()));
    assert!(server.finish().output.contains("RDMA_CM_EVENT_DISCONNECTED"));
}

#[test]
fn a_destination_with_no_route_is_not_resolved() {
    let [host, _] = &network::pair(Family::V4);
    let client = Lab::new(Stack::Debian).on(host).start("rping -c -a 203.0.113.7").wait();
    assert!(client.output.contains("rdma_resolve_addr: Network is unreachable"));
}
