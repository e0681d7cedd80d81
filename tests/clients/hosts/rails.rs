//! Hosts with several NICs, each with an address of its own.

use crate::harness::{Lab, Stack};
use crate::network::{self, Family, Host};

/// Two hosts, joined by `eth0` on 192.0.2.0/24 and by `eth1`, with a smaller MTU, on 198.51.100.0/24.
pub fn two_rails() -> [Host; 2] {
    let hosts = network::pair(Family::V4);
    hosts[0].administer(&format!("ip link add eth1 type veth peer eth1 netns {}", hosts[1].pid()));
    for (number, host) in (1..).zip(&hosts) {
        host.administer(&format!(
            "ip address add 198.51.100.{number}/24 dev eth1; ip link set eth1 mtu 1500 up"
        ));
    }
    let is_up = "until grep -qx up /sys/class/net/eth1/operstate; do sleep 0.02; done";
    hosts.iter().for_each(|host| _ = host.administer(&format!("timeout 60 sh -c '{is_up}'")));
    hosts
}

/// A lab on each of [`two_rails`], with a NIC on each rail.
pub fn labs(hosts: &[Host; 2]) -> [Lab; 2] {
    [0, 1].map(|at| {
        let second = format!("--address 198.51.100.{}", at + 1);
        Lab::new(Stack::Debian).on(&hosts[at]).options(&second)
    })
}

fn assert_in_order(text: &str, facts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    facts.iter().fold(&*words, |rest, fact| rest.split_once(fact).expect(fact).1);
}

#[test]
fn each_nic_shows_its_own_address_interface_and_mtu() {
    let hosts = two_rails();
    for driver in ["native", "stock"] {
        let [lab, _] = labs(&hosts);
        let shown = lab.options(&format!("--driver {driver}")).run("ibv_devinfo -v").output;
        assert_in_order(&shown, &["bnxt_re0", "active_mtu: 4096", "::ffff:192.0.2.1, RoCE v2"]);
        assert_in_order(&shown, &["bnxt_re1", "active_mtu: 1024", "::ffff:198.51.100.1, RoCE v2"]);
    }
    let [lab, _] = labs(&hosts);
    let script = "cd /sys/class/infiniband/bnxt_re1; cat ports/1/gid_attrs/ndevs/3; ls device/net; rdma link";
    let shown = lab.run(&format!("sh -ec '{script}'")).output;
    assert_in_order(&shown, &["eth1 eth1 link bnxt_re0", "netdev eth0", "bnxt_re1", "netdev eth1"]);
    let shown = lab.run("./bnxt-re devices").output;
    assert_in_order(&shown, &["MTU 4096, on eth0", "bnxt_re1", "MTU 1024, on eth1", "100.1"]);
    let shown = lab.run("./bnxt-re env").output.replace('\'', "");
    assert_in_order(&shown, &["BNXT_RE_DEVICES=2", "BNXT_RE_ADDRESS=192.0.2.1,198.51.100.1"]);
}

#[test]
fn addresses_that_do_not_match_the_nics_are_refused() {
    let lab = Lab::new(Stack::Debian).inside(&Host::new(Family::V4, 1));
    let two = "--address 127.0.0.2 --address 127.0.0.3";
    let listed = "env BNXT_RE_ADDRESS=127.0.0.2,127.0.0.3";
    for (line, reason) in [
        (
            format!("./bnxt-re run {two} --devices 3 true"),
            "2 addresses, but the number of devices is 3",
        ),
        (format!("./bnxt-re run {two} --address 127.0.0.2 true"), "127.0.0.2 is given twice"),
        (format!("{listed} BNXT_RE_DEVICES=1 ibv_devinfo"), "but the number of devices is 1"),
        (format!("{listed}, ./bnxt-re devices"), "BNXT_RE_ADDRESS: \"\" is not an IP address"),
    ] {
        let finished = lab.start(&line).wait();
        assert!(!finished.status.success() && finished.output.contains(reason), "{reason}");
    }
    // The outer run has set BNXT_RE_DEVICES to 1.
    assert!(lab.run(&format!("./bnxt-re run {two} ibv_devices")).output.contains("bnxt_re1"));
}

#[test]
fn the_second_nic_needs_only_the_second_rail() {
    let hosts = two_rails();
    let [near, far] = labs(&hosts);
    hosts[0].administer("ip link set eth0 down");
    let line = "ibv_rc_pingpong -d bnxt_re1 -g 3 -c -n 20";
    let server = far.start(line).listening_on(18515);
    assert_ne!(near.run(&format!("{line} 198.51.100.2")).counters.packets_sent, 0);
    assert_eq!(server.finish().counters.served.sends, 20);
}

/// The messages that each NIC has sent, from a stats file.
fn sends(lab: &Lab, run: u32) -> [u64; 2] {
    let stats = std::fs::read(lab.path().join(format!("{run}.json"))).unwrap();
    let stats: serde_json::Value = serde_json::from_slice(&stats).unwrap();
    ["bnxt_re0", "bnxt_re1"].map(|it| stats["devices"][it]["requested"]["sends"].as_u64().unwrap())
}

#[test]
fn rdma_cm_picks_the_nic_by_route_and_a_wildcard_listener_hears_on_each() {
    let hosts = two_rails();
    let [near, far] = labs(&hosts);
    let server = far.start("rping -s -P").listening_on_cm(&far);
    near.run("rping -c -V -C 3 -a 192.0.2.2");
    near.run("rping -c -V -C 5 -a 198.51.100.2");
    assert_eq!([sends(&near, 0), sends(&near, 1)], [[6, 0], [0, 10]]);
    server.stop();
    assert_eq!(sends(&far, 0), [6, 10]);
}

#[test]
fn rdma_cm_picks_the_nic_by_bound_address_on_loopback() {
    let host = Host::new(Family::V4, 1);
    let [near, far] = [[2, 3], [4, 5]].map(|[first, second]| {
        let options = format!("--address 127.0.0.{first} --address 127.0.0.{second}");
        Lab::new(Stack::Debian).inside(&host).options(&options)
    });
    let server = far.start("rping -s -P -a 127.0.0.5").listening_on_cm(&far);
    let listed = far.run("rdma resource show cm_id").output;
    assert!(listed.contains("link bnxt_re1/1") && !listed.contains("bnxt_re0"), "{listed}");
    assert_ne!(near.run("rping -c -V -C 2 -I 127.0.0.3 -a 127.0.0.5").counters.packets_sent, 0);
    near.run("rping -c -V -C 3 -I 127.0.0.2 -a 127.0.0.5");
    assert_eq!([sends(&near, 0), sends(&near, 1)], [[0, 4], [6, 0]]);
    assert!(near.start("rping -c -a 127.0.0.4").wait().output.contains("REJECTED"));
    // Within the fabric, from one NIC to the other, and then on the destination's alone.
    assert_eq!(far.run("rping -c -V -C 1 -I 127.0.0.4 -a 127.0.0.5").counters.packets_sent, 0);
    far.run("rping -c -V -C 1 -a 127.0.0.5");
    assert_eq!([sends(&far, 2), sends(&far, 3)], [[2, 0], [0, 2]]);
    server.stop();
    assert_eq!(sends(&far, 0), [0, 14]);
}

#[test]
fn rdma_cm_does_not_pass_a_port_that_a_rule_has_taken_down() {
    let hosts = two_rails();
    let [near, far] = labs(&hosts);
    let server = "sh -c './bnxt-re fault port=down device=bnxt_re1 && stdbuf -oL rping -s -P -d'";
    let server = far.start(server).listening_on_cm(&far);
    let caller = near.start("stdbuf -oL rping -c -d -V -C 1 -a 198.51.100.2");
    let caller = caller.until("connect", |it| it.output().contains("cq_thread started"));
    // This takes two seconds, in which the caller sends its request twice.
    let refused = far.start("rping -c -a 198.51.100.1").wait().output;
    assert!(refused.contains("RDMA_CM_EVENT_ADDR_ERROR, error -110"));
    assert!(refused.contains("the port of bnxt_re1 is down"));
    assert!(!server.output().contains("CONNECT_REQUEST"));
    near.run("rping -c -V -C 1 -a 192.0.2.2");
    assert!(!caller.output().contains("ESTABLISHED"));
    far.run("./bnxt-re fault --clear");
    assert_eq!(caller.finish().counters.served.reads, 1);
}
