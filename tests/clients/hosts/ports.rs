//! The sockets that share port 4791. A socket that is not read stands for a stopped process.

use super::inside::run_on;
use crate::network::{self, Family};
use bnxt_re::hw::{Psn, WqeType};
use bnxt_re::{Fabric, QpNum};
use bnxt_re_emulator::fabric::{BLOCK_SIZE, Member};
use bnxt_re_emulator::transport::roce::*;
use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn until(what: &str, mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_true() {
        assert!(Instant::now() < deadline, "{what} did not happen");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn take(port: &mut Box<dyn Port>) -> Vec<(IpUdpFields, Vec<u8>)> {
    let mut batch = Batch::new(2 << 16);
    port.receive(&mut batch);
    batch.packets().map(|(envelope, packet)| (*envelope, packet.to_vec())).collect()
}

fn qp_in(block: usize) -> QpNum {
    QpNum((2000 + block as u32) * BLOCK_SIZE + 5)
}

struct Bench {
    host: Arc<dyn Host>,
    member: Member,
}

impl Bench {
    fn new() -> Self {
        let fabric = Fabric::from_env().unwrap();
        let host = UdpHost::from_env(&fabric, 0).unwrap().unwrap();
        Self { host, member: Member::join(fabric).unwrap() }
    }

    /// Ports that each own a block of QP numbers.
    fn ports(&self, count: usize) -> Vec<Box<dyn Port>> {
        let open = |block| {
            let mut port = self.host.open(&self.member, 0).unwrap();
            port.adopt(qp_in(block)).map(|()| port).unwrap()
        };
        (0..count).map(open).collect()
    }

    /// Sends the start of a BTH from a new socket, and gives those bytes.
    fn send(&self, to: QpNum) -> Vec<u8> {
        let address = self.host.address().to_canonical();
        let packet = [[4, 0, 0xff, 0xff], to.0.to_be_bytes(), [0; 4], [0; 4]].concat();
        UdpSocket::bind((address, 0)).unwrap().send_to(&packet, (address, UDP_PORT)).unwrap();
        packet
    }

    /// Sends a packet, and says which port has it, with all of them being read.
    fn deliver(&self, to: QpNum, ports: &mut [Box<dyn Port>]) -> usize {
        let (packet, mut takers) = (self.send(to), Vec::new());
        until("a delivery", || {
            for (index, port) in ports.iter_mut().enumerate() {
                takers.extend(take(port).into_iter().map(|(_, got)| (index, got)));
            }
            !takers.is_empty()
        });
        assert_eq!(takers, [(takers[0].0, packet)]);
        takers[0].0
    }

    /// Waits until packets from any source come to a port while no other is read.
    fn await_steering(&self, to: QpNum, port: &mut Box<dyn Port>) {
        let mut in_a_row = 0;
        until("steering", || {
            self.send(to);
            in_a_row = if take(port).is_empty() { 0 } else { in_a_row + 1 };
            in_a_row == 32
        });
    }
}

/// Another process with a socket on the port.
fn start_other() -> Child {
    let child = Command::new("ibv_rc_pingpong").args(["-g", "3"]).spawn().unwrap();
    let listens = || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(":4853 ");
    until("listening", listens);
    child
}

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

#[test]
fn each_block_is_steered_to_its_owner() {
    run_on(network::pair, Family::V6, || {
        let bench = Bench::new();
        let mut ports = bench.ports(3);
        // Enough that the BPF program needs its long jumps.
        (3..400).for_each(|block| ports[block % 3].adopt(qp_in(block)).unwrap());
        for block in 0..400 {
            let packet = bench.send(qp_in(block));
            until("a delivery", || take(&mut ports[block % 3]).iter().any(|got| got.1 == packet));
        }
    });
}

#[test]
fn no_packet_is_lost_when_a_process_is_killed() {
    run_on(network::pair, Family::V4, || {
        let (bench, other) = (Bench::new(), start_other());
        let mut ports = bench.ports(5);
        kill(other);
        for block in (0..5).rev().cycle().take(50) {
            assert_eq!(bench.deliver(qp_in(block), &mut ports), block);
        }
    });
}

#[test]
fn packets_for_nobody_do_not_keep_others_from_being_passed_on() {
    run_on(network::pair, Family::V4, || {
        let (bench, other) = (Bench::new(), start_other());
        let mut ports = bench.ports(5);
        for block in 100..10_000 {
            bench.deliver(qp_in(block), &mut ports);
        }
        kill(other);
        for _ in 0..10 {
            assert_eq!(bench.deliver(qp_in(4), &mut ports), 4);
        }
    });
}

#[test]
fn steering_mends_while_the_others_are_stopped() {
    run_on(network::pair, Family::V4, || {
        let (bench, other) = (Bench::new(), start_other());
        let mut ports = bench.ports(5);
        kill(other);
        bench.await_steering(qp_in(4), &mut ports[4]);
        drop(ports.remove(0));
        bench.await_steering(qp_in(3), &mut ports[2]);
    });
}

#[test]
fn ports_may_come_and_go_in_any_order() {
    run_on(network::pair, Family::V4, || {
        let (bench, mut dice) = (Bench::new(), fastrand::Rng::with_seed(1));
        let (mut ports, mut blocks) = (bench.ports(1), vec![0]);
        for block in 1..100 {
            while ports.len() > 1 && dice.u8(..100) < 45 {
                let gone = dice.usize(..ports.len());
                drop((ports.remove(gone), blocks.remove(gone)));
            }
            ports.push(bench.host.open(&bench.member, 0).unwrap());
            ports.last_mut().unwrap().adopt(qp_in(block)).unwrap();
            blocks.push(block);
            let chosen = dice.usize(..ports.len());
            assert_eq!(bench.deliver(qp_in(blocks[chosen]), &mut ports), chosen);
        }
    });
}

#[test]
fn qp_1_reaches_every_manager_and_nothing_else() {
    run_on(network::pair, Family::V4, || {
        let bench = Bench::new();
        let mut ports = bench.ports(2);
        ports.extend([(); 2].map(|()| bench.host.open_manager().unwrap()));
        for (managers, gone) in [(vec![2, 3], 2), (vec![2], 0), (vec![1], 0)] {
            let takers: BTreeSet<_> =
                (0..64).map(|_| bench.deliver(QpNum(1), &mut ports)).collect();
            assert_eq!(Vec::from_iter(takers), managers);
            drop(ports.remove(gone));
        }
    });
}

fn a_batch_arrives_as_it_left() {
    let bench = Bench::new();
    let mut ports = bench.ports(3);
    let plain = IpUdpFields::between(bench.host.address(), bench.host.address());
    let flow_label = if plain.is_ipv4() { 0 } else { 0xabcde };
    let marked = IpUdpFields { hop_limit: 9, traffic_class: 0xa4, flow_label, ..plain };
    // Each packet's port, size and envelope, and its place in its run.
    let plan = [
        (1, 1024, plain, 0),
        (1, 1024, plain, 1),
        (1, 100, plain, 2),
        (1, 100, plain, 0),
        (1, 1024, plain, 0),
        (2, 1024, plain, 0),
        (2, 1024, marked, 0),
        (2, 1024, marked, 1),
    ];
    let plan = plan.into_iter().chain((0..17).map(|nth| (1, 4096, plain, nth % 15)));
    let mut batch = Batch::new(1 << 17);
    for (port, size, envelope, _) in plan.clone() {
        let header = Header::only(Operation::Request(WqeType::SEND), qp_in(port), Psn::default());
        let fill = |room: &mut [u8]| {
            room.fill_with(|| fastrand::u8(..));
            Ok::<_, ()>(())
        };
        batch.push(envelope, &header, size, fill).unwrap();
    }
    ports[0].send(&mut batch);
    let mut arrived = [const { Vec::new() }; 3];
    for ((port, _, asked, identification), (&sent, packet)) in plan.zip(batch.packets()) {
        until("a delivery", || {
            arrived[port].extend(take(&mut ports[port]));
            !arrived[port].is_empty()
        });
        assert_eq!(sent, IpUdpFields { identification, source_port: sent.source_port, ..asked });
        assert_eq!(arrived[port].remove(0), (sent, packet.to_vec()));
        assert!(packet.ends_with(&icrc::of(&sent, packet).to_le_bytes()));
    }
}

#[test]
fn a_batch_arrives_as_it_left_over_ipv4() {
    run_on(network::pair, Family::V4, a_batch_arrives_as_it_left);
}

#[test]
fn a_batch_arrives_as_it_left_over_ipv6() {
    run_on(network::pair, Family::V6, a_batch_arrives_as_it_left);
}

#[test]
fn a_packet_joined_to_anothers_reaches_its_owner() {
    use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
    run_on(network::pair, Family::V4, || {
        let bench = Bench::new();
        let (mut ports, address) = (bench.ports(2), bench.host.address().to_canonical());
        let packets = [0, 1].map(|block| [[0; 4], qp_in(block).0.to_be_bytes(), [0; 4]].concat());
        let socket = UdpSocket::bind((address, 0)).unwrap();
        setsockopt(&socket, UdpGsoSegment, &12).unwrap();
        socket.send_to(&packets.concat(), (address, UDP_PORT)).unwrap();
        for (port, packet) in ports.iter_mut().zip(packets) {
            let is_it = |(envelope, got): (IpUdpFields, _)| {
                assert_eq!(
                    (envelope.source_port, &got),
                    (socket.local_addr().unwrap().port(), &packet)
                );
            };
            until("a delivery", || take(port).into_iter().map(is_it).count() == 1);
        }
    });
}
