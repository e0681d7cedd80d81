//! A NIC follows its interface, with the events that Linux gives, in the same order.
//!
//! Each transcript is what `link_events.c` prints on Soft-RoCE. Its unindented lines are the steps.

use super::guest::Guest;
use super::rails::{labs, two_rails};
use crate::harness::{Lab, Stack};
use crate::network::{self, Family, Host};

const IPV4: &str = "\
probe
  port ACTIVE, GID present
  unbound: resolved
  bound: resolved
ip link set eth1 down
  port error
probe
  port DOWN, GID present
  unbound: resolve: Network is unreachable
  bound: resolve: Network is unreachable
ip link set eth1 up
  port active
$FAR ip link set eth1 down
  port error
probe
  port DOWN, GID present
  unbound: ADDR_ERROR: Connection timed out
  bound: ADDR_ERROR: Connection timed out
$FAR ip link set eth1 up
  port active
ip address del 198.51.100.1/24 dev eth1
  GID table change
probe
  port ACTIVE, GID absent
  unbound: resolve: Network is unreachable
  bound: bind: Cannot assign requested address
ip address add 198.51.100.1/24 dev eth1
  GID table change
probe
  port ACTIVE, GID present
  unbound: resolved
  bound: resolved
";
const IPV4_ENDS: &str = "198.51.100.1 198.51.100.2";

const IPV6: &str = "\
ip link set eth1 down
  GID table change
  port error
probe
  port DOWN, GID absent
  unbound: resolve: Network is unreachable
  bound: bind: Cannot assign requested address
ip link set eth1 up
  port active
ip address add 2001:db8:1::1/64 dev eth1 nodad
  GID table change
";
const IPV6_ENDS: &str = "2001:db8:1::1 2001:db8:1::2";
const ADD_IPV6: &str = "ip address add 2001:db8:1::1/64 dev eth1 nodad";

const KILL: &str = "\
connect
  RDMA_CM_EVENT_ADDR_RESOLVED 0
  RDMA_CM_EVENT_ROUTE_RESOLVED 0
  RDMA_CM_EVENT_ESTABLISHED 0
touch kill-peer
  RDMA_CM_EVENT_DISCONNECTED 0
disconnect
  RDMA_CM_EVENT_TIMEWAIT_EXIT 0
";

const FAILOVER: &str = "\
ip link set bond1 type bond active_slave two
  RDMA_CM_EVENT_ADDR_CHANGE 0
";
const BOND_ENDS: &str = "203.0.113.1 203.0.113.2";
const ADD_BOND: &str = "set -e; ip link add bond1 type bond mode active-backup fail_over_mac active
    for it in one two; do ip link add $it type dummy; ip link set $it master bond1; done
    ip address add 203.0.113.1/24 dev bond1; ip link set bond1 addrgenmode none up";

pub fn compiled(lab: Lab) -> Lab {
    lab.compile("link_events", &["tests/clients/hosts/link_events.c"], "-lrdmacm -libverbs");
    lab
}

/// The command line that takes a transcript's steps, between two addresses.
pub fn command(ends: &str, transcript: &str) -> String {
    let mut line = format!("./link_events {ends}");
    let mut rest = transcript.lines().peekable();
    while let Some(step) = rest.next() {
        let results = std::iter::from_fn(|| rest.next_if(|line| line.starts_with(' '))).count();
        line += &format!(" '{} {step}'", if step == "probe" { 0 } else { results });
    }
    line
}

/// A listener that is killed when the file `kill-peer` appears in a lab's folder.
fn doomed_listener(address: &str, lab: &Lab) -> String {
    let file = lab.path().join("kill-peer").display().to_string();
    format!(
        "sh -c './link_events {address} >listener.log &
        until [ -e {file} ]; do sleep 0.05; done; rm {file} listener.log; kill -9 $!; wait'"
    )
}

/// A lab on the first of two hosts, whose programs may change the interfaces of both.
fn administrator([near, far]: &[Host; 2], options: &str) -> Lab {
    let lab = Lab::new(Stack::Debian).inside(near).options(options).run_as_root();
    compiled(lab.env("FAR", format!("nsenter --net --target {}", far.pid())))
}

#[test]
fn the_port_and_its_gids_follow_the_interface() {
    for driver in ["native", "stock"] {
        let hosts = two_rails();
        let options = |second| format!("--driver {driver} --address 192.0.2.1 --address {second}");
        let lab = administrator(&hosts, &options("198.51.100.1"));
        // The stock provider adds a warning first.
        assert!(lab.run(&command(IPV4_ENDS, IPV4)).output.ends_with(IPV4));
        hosts[0].administer(ADD_IPV6);
        let lab = administrator(&hosts, &options("2001:db8:1::1"));
        assert!(lab.run(&command(IPV6_ENDS, IPV6)).output.ends_with(IPV6));
    }
}

#[test]
fn a_nic_hears_nothing_of_other_interfaces() {
    let transcript = "ip link set eth1 down\nip address del 198.51.100.1/24 dev eth1\n\
        probe\n  port ACTIVE, GID present\n  unbound: resolved\n  bound: resolved\n";
    let hosts = two_rails();
    let lab = administrator(&hosts, "--address 192.0.2.1 --address 198.51.100.1");
    // The second program starts while the second NIC has no address.
    let line = command("192.0.2.1 192.0.2.2", transcript);
    let again = command("192.0.2.1 192.0.2.2", "true");
    std::fs::write(lab.path().join("both.sh"), format!("{line} && {again}")).unwrap();
    assert_eq!(lab.run("sh both.sh").output, format!("{transcript}true\n"));
}

#[test]
fn sysfs_and_netlink_show_the_interface_with_no_device_open() {
    let script = "cd /sys/class/infiniband/bnxt_re0/ports/1
        ip link set eth0 down; cat state phys_state; rdma link
        ip link set eth0 up; cat state gids/3
        ip address flush dev eth0; cat gids/3; cat gid_attrs/types/3 2>&1";
    let hosts = network::pair(Family::V4);
    let lab = Lab::new(Stack::Debian).on(&hosts[0]).run_as_root();
    let output = lab.start(&format!("sh -c '{script}'")).wait().output;
    let expected = [
        "1: DOWN",
        "3: Disabled",
        "link bnxt_re0/1 state DOWN physical_state DISABLED netdev eth0",
        "4: ACTIVE",
        "0000:0000:0000:0000:0000:ffff:c000:0201",
        "0000:0000:0000:0000:0000:0000:0000:0000",
        "cat: gid_attrs/types/3: Invalid argument",
    ];
    assert_eq!(output.lines().map(str::trim).collect::<Vec<_>>(), expected);
}

#[test]
fn a_device_opens_on_an_interface_that_is_down_and_works_once_it_is_up() {
    let hosts = two_rails();
    let [near, far] = labs(&hosts);
    let server = far.start("rping -s -V -C 3").listening_on_cm(&far);
    hosts[0].administer("ip link set eth1 down");
    let script = "ibv_devinfo -d bnxt_re1 | grep PORT_DOWN && ip link set eth1 up &&
        rping -c -V -C 3 -a 198.51.100.2";
    let near = compiled(near.run_as_root());
    near.run(&format!("sh -c '{script}'"));
    assert_eq!(server.finish().counters.requested.reads, 3);

    hosts[0].administer("ip link set eth1 down");
    let transcript = "ip link set eth1 up\n  port active\n";
    assert_eq!(near.run(&command(IPV4_ENDS, transcript)).output, transcript);
}

#[test]
fn a_transfer_stops_while_the_interface_is_down_and_then_resumes() {
    use bnxt_re::{Access, AsyncEvent, Device, Fabric, Request};
    use std::time::Duration;
    const TIMEOUT: Duration = Duration::from_secs(60);
    const INSIDE: &str = "TEST_IS_ON_ITS_HOST";
    if std::env::var_os(INSIDE).is_none() {
        let (hosts, own) = (two_rails(), std::env::current_exe().unwrap());
        let [lab, _] = labs(&hosts);
        let lab = lab.run_as_root().with_built(own.to_str().unwrap()).env(INSIDE, 1);
        let (program, test) = (own.file_name().unwrap().display(), std::thread::current());
        let line = format!("./{program} --exact {}", test.name().unwrap());
        return assert!(lab.run(&line).output.contains(" 1 passed"));
    }
    let set = |state| {
        let mut ip = std::process::Command::new("ip");
        assert!(ip.args(["link", "set", "eth1", state]).status().unwrap().success());
    };
    // On one fabric the NICs share memory, and on two they exchange packets through loopback.
    let [home, away] = [(); 2].map(|()| Fabric::private().unwrap());
    for far_fabric in [&home, &away] {
        let open = |fabric, number| Device::builder().fabric(fabric).number(number).open().unwrap();
        let (near, far) = (open(&home, 0), open(far_fabric, 1));
        assert_eq!(far.gid().to_string(), "::ffff:198.51.100.1");
        let [near_pd, far_pd] = [&near, &far].map(|device| device.alloc_pd().unwrap());
        let (mut a, mut b) = (near_pd.qp().rc().unwrap(), far_pd.qp().rc().unwrap());
        let options =
            || bnxt_re::ConnectOptions { mtu: far.mtu(), timeout: 17, ..Default::default() };
        a.connect_with(b.endpoint(), options()).unwrap();
        b.connect_with(a.endpoint(), options()).unwrap();
        let region = far_pd.region(5, Access::REMOTE).unwrap();
        a.post_send(Request::write(b"first", region.remote())).unwrap();
        drop(a.send_cq().wait(TIMEOUT).unwrap().ok().unwrap());

        set("down");
        assert_eq!((near.is_port_up(), far.is_port_up()), (true, false));
        assert_eq!(far.next_event(TIMEOUT).unwrap(), Some(AsyncEvent::PortDown));
        a.post_send(Request::write(b"later", region.remote())).unwrap();
        assert!(a.send_cq().wait(Duration::from_millis(200)).is_err());
        assert_eq!(region.to_vec(), b"first");
        set("up");
        assert_eq!(far.next_event(TIMEOUT).unwrap(), Some(AsyncEvent::PortActive));
        drop(a.send_cq().wait(TIMEOUT).unwrap().ok().unwrap());
        assert_eq!(region.to_vec(), b"later");
    }
}

#[test]
fn the_peer_of_a_killed_process_is_disconnected() {
    let hosts = network::pair(Family::V4);
    let [near, far] = [0, 1].map(|at| compiled(Lab::new(Stack::Debian).on(&hosts[at])));
    let _listener = far.start(&doomed_listener("192.0.2.2", &near)).listening_on_cm(&far);
    assert_eq!(near.run(&command("192.0.2.1 192.0.2.2", KILL)).output, KILL);
}

/// Takes a transcript's steps in the guest, and waits this long after each for further events.
fn in_guest(guest: &Guest, settle_ms: u32, ends: &str, transcript: &str) -> String {
    let line = command(ends, transcript);
    guest.run(&format!("SETTLE_MS={settle_ms} FAR='ip netns exec far' {line}"))
}

/// Linux takes our launcher's DREQ as it takes its own, and we take Linux's.
pub fn killed_peers_are_disconnected_both_ways(guest: &Guest, lab: &Lab) {
    let listener = guest.start(&doomed_listener("192.0.2.2", lab));
    guest.until("cat listener.log");
    assert_eq!(lab.run(&command("192.0.2.1 192.0.2.2", KILL)).output, KILL);
    listener.finish();
    let _listener = lab.start(&doomed_listener("192.0.2.1", lab)).listening_on_cm(lab);
    assert_eq!(in_guest(guest, 100, "192.0.2.2 192.0.2.1", KILL), KILL);
}

/// Runs this device in the guest, since the machine's kernel may lack bonds. It unloads Soft-RoCE,
/// which holds the UDP port.
pub fn a_bonds_failover_changes_the_address(guest: &Guest) {
    guest.run(&format!("{ADD_BOND}; rdma link delete rxe0; /dev/.boot/busybox rmmod rdma_rxe"));
    let line = command(BOND_ENDS, FAILOVER);
    let seen = guest.run(&format!("./bnxt-re run --private --address 203.0.113.1 -- {line}"));
    assert_eq!(seen, FAILOVER);
}

#[test]
#[ignore = "it takes a minute, and checks only the transcripts: run it when one changes"]
fn soft_roce_gives_the_same_transcripts() {
    let host = Host::new(Family::V4, 1);
    let lab = compiled(Lab::new(Stack::Debian).on(&host));
    let guest = Guest::boot(&host, &lab);
    let record = |ends, transcript| in_guest(&guest, 1500, ends, transcript);

    let listener = guest.start(&doomed_listener("192.0.2.2", &lab));
    guest.until("cat listener.log");
    assert_eq!(record("192.0.2.2 192.0.2.2", KILL), KILL);
    listener.finish();

    guest.run(
        "set -e; ip netns add far; ip link add eth1 type veth peer eth1 netns far
        ip -n far address add 198.51.100.2/24 dev eth1; ip -n far link set eth1 up
        ip address add 198.51.100.1/24 dev eth1; ip link set eth1 addrgenmode none up
        rdma link add rxe1 type rxe netdev eth1; sleep 2",
    );
    assert_eq!(record(IPV4_ENDS, IPV4), IPV4);
    guest.run(&format!("{ADD_IPV6}; sleep 2"));
    assert_eq!(record(IPV6_ENDS, IPV6), IPV6);

    guest.run(&format!("{ADD_BOND}; rdma link add rxe2 type rxe netdev bond1; sleep 2"));
    // Linux also derives its first GID from the new MAC address, and Soft-RoCE repeats that the
    // port is active. These two are listed differences.
    let linux = FAILOVER.replace("two\n", "two\n  GID table change\n  port active\n");
    assert_eq!(record(BOND_ENDS, &linux), linux);
}
