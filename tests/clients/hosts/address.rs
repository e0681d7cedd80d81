//! What a device with an address shows, and what it refuses.

use super::inside::run_on;
use crate::harness::{Lab, Stack};
use crate::network::{self, Family, Host};
use bnxt_re::*;
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A host whose interface takes a path MTU of 1,024.
fn ordinary_host(family: Family) -> [Host; 2] {
    let hosts = network::pair(family);
    hosts[0].administer("ip link set eth0 mtu 1500");
    hosts
}

#[test]
fn every_device_shows_the_address_and_its_interface() {
    for (family, gid) in [(Family::V4, "::ffff:192.0.2.1"), (Family::V6, "2001:db8::1")] {
        let [host, _] = &ordinary_host(family);
        for driver in ["native", "stock"] {
            let options = format!("--devices 2 --driver {driver}");
            let lab = Lab::new(Stack::Debian).on(host).options(&options);
            let output = lab.run("ibv_devinfo -v").output;
            let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
            for fact in [&format!("GID[ 3]: {gid}, RoCE v2"), "active_mtu: 1024", "max_mtu: 4096"] {
                assert_eq!(words.matches(fact).count(), 2, "{fact}");
            }
        }
        let lab = Lab::new(Stack::Debian).on(host);
        let netdev = lab.run("cat /sys/class/infiniband/bnxt_re0/ports/1/gid_attrs/ndevs/3");
        assert_eq!(netdev.output, "eth0\n");
        let described = lab.run("./bnxt-re devices").output;
        assert!(described.contains("MTU 1024, on eth0") && described.contains(gid));
        let export = format!("export BNXT_RE_ADDRESS={}\n", host.address());
        assert!(lab.run("./bnxt-re env").output.replace('\'', "").contains(&export));
    }
}

#[test]
fn an_address_that_cannot_be_had_is_refused_at_once() {
    let [host, _] = &network::pair(Family::V4);
    let (holder, lab) = (Lab::new(Stack::Debian).on(host), Lab::new(Stack::Debian).inside(host));
    let refuses = |address: &str, reason: &str| {
        for line in ["./bnxt-re run --address IP true", "env BNXT_RE_ADDRESS=IP ./bnxt-re devices"]
        {
            let finished = lab.start(&line.replace("IP", address)).wait();
            assert!(!finished.status.success() && finished.output.contains(reason), "{reason}");
        }
    };
    refuses("eth0", "is not an IP address");
    refuses("0.0.0.0", "not an address of this host");
    refuses("192.0.2.9", "not an address of this host, which has 127.0.0.1, 192.0.2.1");
    let server = holder.start("ibv_rc_pingpong -g 3").listening_on(18515);
    refuses("192.0.2.1", "port 4791 of 192.0.2.1, which another fabric");
    server.stop();
    lab.run("./bnxt-re run --address 192.0.2.1 ibv_devinfo");
    host.administer("ip link set eth0 mtu 351");
    refuses("192.0.2.1", "the MTU of eth0 is 351, and RoCE needs 352");
    host.administer("ip link set lo down");
    refuses("192.0.2.1", "the loopback interface is down");
}

#[test]
fn a_fork_child_keeps_no_udp_socket() {
    let script = "
import ctypes, os
verbs = ctypes.CDLL(None)
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
def count():
    udp = {int(line.split()[9]) for line in list(open('/proc/net/udp'))[1:]}
    paths = filter(os.path.exists, ['/proc/self/fd/' + fd for fd in os.listdir('/proc/self/fdinfo')])
    print(sum(os.stat(path).st_ino in udp for path in paths), flush=True)
count()
os.wait() if os.fork() else count()
";
    let [host, _] = &network::pair(Family::V4);
    let lab = Lab::new(Stack::Debian).on(host);
    std::fs::write(lab.path().join("fork.py"), script).unwrap();
    assert_eq!(lab.run("python3 fork.py").output, "2\n0\n");
}

#[test]
fn nothing_passes_the_ports_mtu() {
    run_on(ordinary_host, Family::V4, || {
        let pd = Device::open().unwrap().alloc_pd().unwrap();
        let (qp, _) = pd.connected_pair().unwrap();
        assert_eq!(
            (pd.device().mtu(), qp.query().unwrap().path_mtu),
            (Mtu::B1024, Some(Mtu::B1024))
        );
        let wide = QpAttributes { path_mtu: Some(Mtu::B2048), ..QpAttributes::to(QpState::Rtr) };
        let refusal = pd.qp().rc().unwrap().modify(&wide).unwrap_err().to_string();
        assert!(refusal.contains("active MTU, is 2048, and the limit is 1024"), "{refusal}");

        let mut qp = pd.qp().ud(1).unwrap();
        let way = pd.address_handle(Path::to(pd.device().gid())).unwrap();
        for (length, status) in [(1024, Status::Success), (1025, Status::LocalLength)] {
            let send = Request::send(pd.buffer(length).unwrap());
            qp.post_send(send.to(&way, qp.number(), 1)).unwrap();
            assert_eq!(qp.send_cq().wait(TIMEOUT).unwrap().status(), status);
        }
    });
}

#[test]
fn only_another_fabric_takes_packets() {
    run_on(network::pair, Family::V4, || {
        let open = |fabric: &Fabric, last| {
            let builder = Device::builder().fabric(fabric).address([127, 0, 0, last]);
            builder.open().unwrap().alloc_pd().unwrap()
        };
        let (home, away) = (Fabric::private().unwrap(), Fabric::private().unwrap());
        let near = open(&home, 2);
        for (far, is_remote) in
            [(open(&home, 2), false), (open(&home, 3), false), (open(&away, 4), true)]
        {
            let (mut a, mut b) = (near.qp().rc().unwrap(), far.qp().rc().unwrap());
            a.connect(b.endpoint()).unwrap();
            b.connect(a.endpoint()).unwrap();
            let region = far.region(5, Access::REMOTE).unwrap();
            a.post_send(Request::write(b"hello", region.remote())).unwrap();
            drop(a.send_cq().wait(TIMEOUT).unwrap().ok().unwrap());
            assert_eq!(region.to_vec(), b"hello");
            assert_eq!(far.device().counters().unwrap().packets_received != 0, is_remote);
        }
        assert_eq!(Device::private().unwrap().gid(), Ipv4Addr::LOCALHOST.to_ipv6_mapped());
        let _other = UdpSocket::bind("127.0.0.5:4791").unwrap();
        let taken = Device::builder().address([127, 0, 0, 5]).open().unwrap_err();
        assert_eq!(taken.errno(), nix::libc::EADDRINUSE);
    });
}

#[test]
fn keys_are_random_and_work_as_ever() {
    run_on(network::pair, Family::V4, || {
        let pd = Device::open().unwrap().alloc_pd().unwrap();
        // Enough that the table's slots are reused.
        let keys = (0..1000).map(|_| pd.region(8, Access::REMOTE).unwrap().remote().key.0);
        let keys: Vec<_> = keys.collect();
        for shift in [0, 16, 24] {
            let steps = keys.windows(2).map(|pair| (pair[0] >> shift ^ pair[1] >> shift) as u8);
            assert!(steps.collect::<BTreeSet<_>>().len() > 200, "bits from {shift}");
        }

        let (mut a, mut b) = pd.connected_pair().unwrap();
        let region = pd.region(8, Access::REMOTE | Access::WINDOW_BIND).unwrap();
        let mut window = pd.window(WindowType::One).unwrap();
        let mut bind = || {
            b.post_send(window.bind(&region, 0..8, Access::REMOTE_WRITE)).unwrap();
            drop(b.send_cq().wait(TIMEOUT).unwrap().ok().unwrap());
            window.remote()
        };
        let (stale, fresh) = (bind(), bind());
        assert_eq!(fresh.key, stale.key.next());
        let mut write = |to| {
            a.post_send(Request::write(b"a window", to)).unwrap();
            a.send_cq().wait(TIMEOUT).unwrap().ok().map(drop)
        };
        write(fresh).unwrap();
        assert_eq!(region.to_vec(), b"a window");
        assert!(write(stale).unwrap_err().to_string().contains("not its window's current key"));
    });
}

#[test]
fn datagrams_without_the_qkey_are_counted_and_seldom_recorded() {
    run_on(network::pair, Family::V4, || {
        let open = |last| {
            let builder = Device::builder().fabric(&Fabric::private().unwrap());
            builder.address([127, 0, 0, last]).open().unwrap().alloc_pd().unwrap()
        };
        let (near, far) = (open(2), open(3));
        let (mut from, mut to) = (near.qp().ud(7).unwrap(), far.qp().ud(7).unwrap());
        let way = near.address_handle(Path::to(far.device().gid())).unwrap();
        to.post_recv(0, far.buffer(64).unwrap()).unwrap();
        for qkey in [8; 100].into_iter().chain([7]) {
            from.post_send(Request::send(b"hi").to(&way, to.number(), qkey)).unwrap();
            drop(from.send_cq().wait(TIMEOUT).unwrap().ok().unwrap());
        }
        assert_eq!(to.recv_cq().wait(TIMEOUT).unwrap().data(), b"hi");
        assert_eq!(far.device().counters().unwrap().datagrams_dropped, 100);
        assert_eq!(far.device().incidents().unwrap().len(), 7);
    });
}

#[test]
fn ranks_whose_ports_differ_agree_on_an_mtu() {
    let [host, _] = &ordinary_host(Family::V4);
    let lab = Lab::new(Stack::Debian).on(host).options("--ranks 2");
    let script = "[ $BNXT_RE_RANK = 0 ] || export BNXT_RE_ADDRESS=127.0.0.2; exec ./histogram";
    let lab = lab.with_built("examples/histogram");
    assert_eq!(lab.run(&format!("sh -c '{script}'")).output.matches("of 2 is right").count(), 2);
}

#[test]
fn a_server_goes_on_when_one_neighbour_is_killed_and_another_stopped() {
    let [a, b] = &network::pair(Family::V4);
    let (near, far) = (Lab::new(Stack::Debian).on(a), Lab::new(Stack::Debian).on(b));
    let line = |port| format!("ibv_rc_pingpong -g 3 -c -n 50 -p {port}");
    let servers = [1, 2, 3].map(|nth| {
        let (port, script) = (18000 + nth, format!("echo $$ > {nth}.pid; exec"));
        far.start(&format!("sh -c '{script} {}'", line(port))).listening_on(port)
    });
    far.run("sh -ec 'kill -STOP $(cat 2.pid); kill -KILL $(cat 1.pid)'");
    let [killed, stopped, last] = servers;
    assert!(!killed.wait().status.success());
    near.run(&format!("{} {}", line(18003), b.address()));
    far.run("sh -c 'kill -CONT $(cat 2.pid)'");
    near.run(&format!("{} {}", line(18002), b.address()));
    for server in [stopped, last] {
        assert_eq!(server.finish().counters.served.sends, 50);
    }
}
