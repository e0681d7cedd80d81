//! The rules that all the contexts of a NIC share, set as `bnxt-re fault` sets them.

use crate::support::*;
use bnxt_re::*;
use bnxt_re_diag::{AdminClient, HostFabric, LiveFaults};
use std::time::{Duration, Instant};

/// Fabrics with two NICs each. More than one make a cluster.
struct Hosts(LiveFaults);

impl Hosts {
    fn new(count: usize) -> Self {
        let host =
            |it| HostFabric { host: (count > 1).then_some(it), fabric: Fabric::private().unwrap() };
        Self(LiveFaults {
            hosts: (0..count).map(host).collect(),
            devices: 2,
            timeout: Duration::from_secs(10),
        })
    }

    fn try_open(&self, host: usize, number: u8) -> Result<Device> {
        Device::builder()
            .fabric(&self.0.hosts[host].fabric)
            .number(number)
            .rank(number.into())
            .open()
    }

    fn open(&self, number: u8) -> Device {
        self.try_open(0, number).unwrap()
    }

    fn net(&self) -> Net {
        let [near, far] = [0, 1].map(|number| self.open(number).alloc_pd().unwrap());
        Net { near, far }
    }

    fn try_set(&self, rules: &str) -> Result<()> {
        let (faults, admin) = (rules.parse().unwrap(), &mut AdminClient::default());
        self.0.check(&faults, admin)?;
        assert!(self.0.inject(&faults, admin)?.iter().all(|(_, outcome)| !outcome.has_failed()));
        Ok(())
    }

    fn set(&self, rules: &str) {
        self.try_set(rules).unwrap();
    }

    fn rule_files(&self) -> usize {
        self.0.hosts[0].fabric.path().join("faults").read_dir().map_or(0, Iterator::count)
    }
}

#[test]
fn a_port_stays_down_for_contexts_that_open_later() {
    let hosts = Hosts::new(1);
    hosts.set("port=down device=bnxt_re1");
    drop(hosts.open(1));
    let net = hosts.net();
    assert_eq!([&net.near, &net.far].map(|pd| pd.device().is_port_up()), [true, false]);
    let (mut a, mut b) = net.pair_with(impatient());
    no_event(&b);
    receive(&mut b, 1, 8);
    says(fails(&mut a, Request::send(b"in"), Status::RetriesExceeded), "rule 1 has taken down");
    net.far.device().clear_faults().unwrap();
    assert!(!net.far.device().is_port_up());

    hosts.0.clear().unwrap();
    assert_eq!((event(&b), hosts.open(1).is_port_up()), (AsyncEvent::PortActive, true));
    let (mut a, mut b) = net.pair();
    exchange(&mut a, &mut b);
}

#[test]
fn one_port_can_come_up_and_flapping_leaves_no_files() {
    let hosts = Hosts::new(1);
    let net = hosts.net();
    let (_a, b) = net.pair();
    for _ in 0..20 {
        hosts.set("port=down");
        hosts.set("port=up device=bnxt_re1");
        assert_eq!([event(&b), event(&b)], [AsyncEvent::PortDown, AsyncEvent::PortActive]);
        assert_eq!([0, 1].map(|number| hosts.open(number).is_port_up()), [false, true]);
        hosts.set("port=up");
        assert!(net.near.device().is_port_up() && hosts.open(0).is_port_up());
        assert!(hosts.rule_files() <= 3);
    }
    no_event(&b);
}

#[test]
fn the_length_of_a_condition_is_counted_once() {
    let (hosts, length) = (Hosts::new(1), Duration::from_secs(2));
    let start = Instant::now();
    hosts.set("port=down for=2s");
    std::thread::sleep(length / 2);
    let (opened, qp) =
        (Instant::now(), hosts.open(0).alloc_pd().unwrap().connected_pair().unwrap().0);
    assert_eq!(event(&qp), AsyncEvent::PortActive);
    assert!(start.elapsed() >= length && opened.elapsed() < length);
    assert!(hosts.open(0).is_port_up());
}

#[test]
fn even_the_shortest_outage_raises_both_events() {
    let hosts = Hosts::new(1);
    let (a, _b) = hosts.net().pair();
    hosts.set("port=down for=1us");
    assert_eq!([event(&a), event(&a)], [AsyncEvent::PortDown, AsyncEvent::PortActive]);
}

#[test]
fn a_condition_that_one_context_triggers_is_for_the_whole_nic() {
    let hosts = Hosts::new(1);
    hosts.set("on=send nth=2 port=down");
    let ((mut a, mut b), (bystander, _)) = (hosts.net().pair_with(impatient()), hosts.net().pair());
    receive(&mut b, 1, 8);
    a.post_send(Request::send(b"first")).unwrap();
    done(b.recv_cq());
    done(a.send_cq());
    no_event(&bystander);
    fails(&mut a, Request::send(b"second"), Status::RetriesExceeded);
    assert_eq!([event(&a), event(&bystander)], [AsyncEvent::PortDown; 2]);
    drop((a, b));
    assert_eq!([0, 1].map(|number| hosts.open(number).is_port_up()), [false, true]);
}

#[test]
fn narrowed_and_injected_rules_stay_with_the_open_context() {
    let hosts = Hosts::new(1);
    let (narrowed, injected) = (hosts.open(0), hosts.open(1));
    hosts.set("port=down rank=0");
    injected.inject(&"port=down".parse().unwrap()).unwrap();
    assert!(!narrowed.is_port_up() && !injected.is_port_up());
    assert!(hosts.open(0).is_port_up() && hosts.open(1).is_port_up());
}

#[test]
fn partitions_and_loss_reach_later_contexts_until_they_end() {
    for rule in ["partition=bnxt_re0,bnxt_re1", "drop=true device=bnxt_re1"] {
        let hosts = Hosts::new(1);
        hosts.set(&format!("{rule} for=1s"));
        let (end, net) = (Instant::now() + Duration::from_secs(1), hosts.net());
        let (mut a, mut b) = net.pair_with(impatient());
        receive(&mut b, 1, 8);
        fails(&mut a, Request::send(b"lost"), Status::RetriesExceeded);
        std::thread::sleep(end - Instant::now());
        let (mut a, mut b) = net.pair();
        exchange(&mut a, &mut b);
    }
}

#[test]
fn a_failed_or_removed_device_opens_again_only_after_the_rule() {
    use nix::libc::{EIO, ENODEV};
    for (rule, errno, reason) in
        [("fatal", EIO, "fatal error"), ("remove", ENODEV, "removed the device")]
    {
        let hosts = Hosts::new(1);
        let net = hosts.net();
        let (mut a, mut b) = net.pair_with(impatient());
        receive(&mut b, 1, 8);
        hosts.set(&format!("{rule}=true device=bnxt_re1"));
        assert_eq!(event(&b), AsyncEvent::DeviceFatal);
        says(completes(b.recv_cq(), 1, Status::Flushed).error().unwrap(), reason);
        fails(&mut a, Request::send(b"anyone?"), Status::RetriesExceeded);
        assert_eq!(hosts.try_open(0, 1).unwrap_err().errno(), errno);

        hosts.0.clear().unwrap();
        assert_eq!(net.far.device().create_cq(1).unwrap_err().errno(), EIO);
        let (mut a, mut b) = hosts.net().pair();
        exchange(&mut a, &mut b);
    }
    says(
        Device::private().unwrap().inject(&"remove=true".parse().unwrap()).unwrap_err(),
        "whole NIC",
    );
    says("remove=true pid=3".parse::<Faults>().unwrap_err(), "for every process");
}

#[test]
fn a_fatal_error_with_a_length_kills_only_the_contexts_that_are_open() {
    let hosts = Hosts::new(1);
    let (a, _b) = hosts.net().pair();
    hosts.set("fatal=true for=1us");
    assert_eq!(event(&a), AsyncEvent::DeviceFatal);
    let (mut a, mut b) = hosts.net().pair();
    exchange(&mut a, &mut b);
}

#[test]
fn a_context_that_opens_after_a_packet_rule_has_ended_sends_no_packets() {
    let hosts = Hosts::new(1);
    hosts.set("drop=true for=1us");
    let (mut a, mut b) = hosts.net().pair();
    exchange(&mut a, &mut b);
    assert_eq!(counters(&a).packets_sent, 0);
}

#[test]
fn a_device_that_has_failed_can_still_be_removed() {
    let hosts = Hosts::new(1);
    let (a, _b) = hosts.net().pair();
    for rule in ["fatal=true", "remove=true for=1us"] {
        hosts.set(rule);
        assert_eq!(event(&a), AsyncEvent::DeviceFatal);
    }
    no_event(&a);
}

#[test]
fn a_bandwidth_cap_is_shared_by_a_nics_contexts() {
    let hosts = Hosts::new(1);
    hosts.set("bandwidth=2MB/s device=bnxt_re0");
    let mut ends = [(); 4].map(|()| {
        let net = hosts.net();
        (net.pair(), net.far.region(250_000, Access::REMOTE_WRITE).unwrap())
    });
    let (bytes, start) = (pattern(1, 250_000), Instant::now());
    for ((qp, _), region) in &mut ends {
        qp.post_send(Request::write(holding(qp, &bytes), region.remote())).unwrap();
    }
    ends.iter().for_each(|((qp, _), _)| drop(done(qp.send_cq())));
    assert!(start.elapsed() >= Duration::from_millis(499));
    ends.iter().for_each(|(_, region)| same_bytes(&region.to_vec(), &bytes));
}

#[test]
fn a_delay_adds_latency_without_serialising_requests() {
    const COUNT: u32 = 16;
    let (delay, patient) =
        (Duration::from_millis(100), ConnectOptions { timeout: 20, ..Default::default() });
    // The requests are delayed, or their ACKs, or both.
    for (devices, crossings) in [("device=bnxt_re1", 1), ("device=bnxt_re0", 1), ("", 2)] {
        let hosts = Hosts::new(1);
        let (mut a, mut b) = hosts.net().pair_with(patient);
        exchange(&mut a, &mut b);
        hosts.set(&format!("delay=100ms {devices}"));
        (0..COUNT).for_each(|id| receive(&mut b, id.into(), 8));
        let start = Instant::now();
        (0..COUNT).for_each(|it| a.post_send(Request::send(&it.to_le_bytes())).unwrap());
        done(a.send_cq());
        assert!(start.elapsed() >= crossings * delay);
        (1..COUNT).for_each(|_| drop(done(a.send_cq())));
        assert!(start.elapsed() < COUNT / 2 * delay);
        (0..COUNT).for_each(|it| assert_eq!(done(b.recv_cq()).data(), it.to_le_bytes()));
        assert_eq!(counters(&a).retries, 0);
    }
}

#[test]
fn clearing_a_delay_releases_the_packets_that_wait() {
    let hosts = Hosts::new(1);
    hosts.set("delay=1h");
    let (mut a, mut b) =
        hosts.net().pair_with(ConnectOptions { timeout: 25, ..Default::default() });
    receive(&mut b, 1, 8);
    a.post_send(Request::send(b"late")).unwrap();
    stays_empty(b.recv_cq());
    hosts.0.clear().unwrap();
    assert_eq!(done(b.recv_cq()).data(), b"late");
    done(a.send_cq());
}

#[test]
fn a_rule_that_matches_nothing_is_refused_with_what_exists() {
    let hosts = Hosts::new(1);
    says(
        hosts.try_set("on=send rnr=1").unwrap_err(),
        "has bnxt_re0, bnxt_re1, and no device is open",
    );
    let device = hosts.open(0);
    let (a, _b) = device.alloc_pd().unwrap().connected_pair().unwrap();
    let (pid, qp) = (std::process::id(), a.number());
    for rule in [
        "port=down device=bnxt_re7",
        &format!("port=down pid={}", pid + 1),
        &format!("port=down pid={pid} device=bnxt_re1"),
        "port=down rank=1",
        "on=send qp=5 rnr=1",
        "on=send device=bnxt_re1 rnr=1",
        "partition=rank0,rank1",
        "partition=bnxt_re2,bnxt_re0",
    ] {
        let error = hosts.try_set(&format!("port=down; {rule}")).unwrap_err();
        says(&error, format!("`{rule}` matches nothing"));
        says(&error, format!("bnxt_re0 of process {pid} (rank 0)"));
        assert_eq!(error.to_string().contains(&format!("with QPs {qp}")), rule.contains("qp="));
    }
    says(hosts.try_set("port=down host=host0").unwrap_err(), "this is not a cluster");
    assert!(device.is_port_up() && hosts.rule_files() == 0);
    hosts.set(&format!("on=send qp={} pid={pid} rank=0 rnr=1; partition=rank0,bnxt_re1", qp.0));
}

#[test]
fn a_rule_reaches_every_host_or_the_one_that_it_names() {
    let hosts = Hosts::new(3);
    let ports = || [0, 1, 2].map(|host| hosts.try_open(host, 0).unwrap().is_port_up());
    says(hosts.try_set("port=down host=host3").unwrap_err(), "the cluster has host0 to host2");
    says(
        hosts.try_set("port=down host=host1 device=2").unwrap_err(),
        "host1 has bnxt_re0, bnxt_re1",
    );
    hosts.set("port=down host=host1");
    assert_eq!(ports(), [true, false, true]);
    hosts.set("port=down");
    assert_eq!(ports(), [false; 3]);
    hosts.0.clear().unwrap();
    assert_eq!(ports(), [true; 3]);
}

/// rdma_cm asks this for every batch of MADs, and a fabric has files for each of its processes.
#[test]
fn looking_for_rules_takes_no_longer_on_a_crowded_fabric() {
    let fabric = Fabric::private().unwrap();
    let look = |_| {
        let start = Instant::now();
        assert!(bnxt_re_diag::removed_devices(&fabric, 2).is_empty());
        start.elapsed()
    };
    let alone = (0..100).map(look).min().unwrap();
    (0..3000).for_each(|it| std::fs::write(fabric.path().join(format!("other{it}")), "").unwrap());
    let crowded = (0..100).map(look).min().unwrap();
    assert!(crowded < 10 * alone, "{alone:?} became {crowded:?}");
}

#[test]
fn removing_a_device_ends_its_connections_and_listeners() {
    let hosts = Hosts::new(1);
    let net = hosts.net();
    let listener = Listener::bind(net.far.device(), "127.0.0.1:0").unwrap();
    let (mut client, address) = (net.near.qp().rc().unwrap(), listener.local_addr());
    let dialling = std::thread::spawn(move || client.connect_to(address).map(|it| (client, it)));
    let (_server, accepted) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
    let (_client, made) = dialling.join().unwrap().unwrap();

    hosts.set("remove=true device=bnxt_re1");
    [accepted, made].iter().for_each(|end| end.wait_disconnected(PATIENCE).unwrap());
    says(listener.request_timeout(PATIENCE).unwrap_err(), "bnxt_re1 has been removed");
}
