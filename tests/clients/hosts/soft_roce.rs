//! Against Linux's Soft-RoCE, with each side as the client in turn. Soft-RoCE drops a packet with a
//! wrong ICRC.

use super::ends::{self, Case};
use super::guest::Guest;
use super::{jobs, link_events, wireshark};
use crate::comm::with_programs;
use crate::harness::{Lab, Stack, free_port};
use crate::network::{Family, Host};
use bnxt_re::{Counters, Traffic};
use std::net::IpAddr;

const ITERATIONS: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Ours,
    Theirs,
}

struct Rig<'a> {
    guest: &'a Guest,
    lab: Lab,
    family: Family,
    client: Side,
}

impl Rig<'_> {
    fn server_address(&self) -> IpAddr {
        match self.client {
            Side::Ours => Guest::address(self.family),
            Side::Theirs => self.family.address(1),
        }
    }

    /// Runs a server, on this TCP port or else on rdma_cm, and its client. Gives our counters and
    /// what both have printed.
    fn duet(&self, port: Option<u16>, server: &str, client: &str) -> (Counters, String) {
        let for_us = |line: &str| line.replace("GID", "3");
        let for_them = |line: &str| line.replace("GID", &Guest::gid_index(self.family).to_string());
        let (ours, theirs) = match self.client {
            Side::Ours => {
                let theirs = self.guest.start(&for_them(server));
                self.guest.until(&match port {
                    Some(port) => format!("ss -Hltn sport = {port}"),
                    None => "rdma resource show cm_id | grep LISTEN".into(),
                });
                (self.lab.run(&for_us(client)), theirs.finish())
            }
            Side::Theirs => {
                let ours = self.lab.start(&for_us(server));
                let ours = match port {
                    Some(port) => ours.listening_on(port),
                    None => ours.listening_on_cm(&self.lab),
                };
                let theirs = self.guest.run(&for_them(client));
                (ours.finish(), theirs)
            }
        };
        assert_eq!(ours.counters.packets_rejected, 0);
        (ours.counters, ours.output + &theirs)
    }

    /// The same, for a program whose client is only given the server's address. They meet on IPv4.
    fn tool(&self, line: &str) -> (Counters, String) {
        let port = free_port();
        let line = format!("{line} -p {port}");
        let server = Family::V4.address(if self.client == Side::Ours { 2 } else { 1 });
        self.duet(Some(port), &line, &format!("{line} {server}"))
    }

    fn pingpongs(&self) {
        for line in ["ibv_rc_pingpong -s 20001", "ibv_ud_pingpong -s 2001"] {
            let (ours, output) = self.tool(&format!("{line} -c -e -g GID -n {ITERATIONS}"));
            assert_eq!(output.matches(&format!("{ITERATIONS} iters")).count(), 2);
            assert!(!output.contains("invalid data"));
            assert_eq!((ours.requested.sends, ours.served.sends), (ITERATIONS, ITERATIONS));
        }
    }

    fn rping(&self) {
        let line = format!("rping -V -C 10 -S 9000 -a {}", self.server_address());
        let (ours, _) = self.duet(None, &format!("{line} -s"), &format!("{line} -c"));
        let traffic = if self.client == Side::Ours { ours.served } else { ours.requested };
        assert_eq!((traffic.reads, traffic.writes, traffic.sends), (10, 10, 20));
    }

    /// Several connections at once, and the resolution of UD QPs (SIDR).
    fn cm_tools(&self) {
        for tool in ["ucmatose", "udaddy"] {
            let [server, client] = ["-b", "-s"]
                .map(|role| format!("{tool} -c 3 -C 5 {role} {}", self.server_address()));
            let (ours, _) = self.duet(None, &server, &client);
            assert_eq!((ours.requested.sends, ours.served.sends), (15, 15), "{tool}");
        }
    }

    /// The client first calls a port where nobody listens.
    fn refusal(&self) {
        let line = format!("rping -C 1 -a {}", self.server_address());
        let client = format!("bash -c '{line} -c -p 1; {line} -c'");
        let (_, output) = self.duet(None, &format!("{line} -s"), &client);
        assert!(output.contains("RDMA_CM_EVENT_REJECTED, error 8"));
    }

    fn perftest(&self) {
        type Count = fn(Traffic) -> u64;
        for (tool, count) in [
            ("ib_send_lat", (|traffic| traffic.sends) as Count),
            ("ib_send_bw", |traffic| traffic.sends),
            ("ib_write_lat", |traffic| traffic.writes),
            ("ib_write_bw", |traffic| traffic.writes),
            ("ib_read_lat", |traffic| traffic.reads),
            ("ib_read_bw", |traffic| traffic.reads),
            ("ib_atomic_lat -A CMP_AND_SWAP", |traffic| traffic.atomics),
            ("ib_atomic_bw", |traffic| traffic.atomics),
        ] {
            let (ours, _) = self.tool(&format!("{tool} -F -x GID -u 18 -n {ITERATIONS}"));
            let traffic = if self.client == Side::Ours { ours.requested } else { ours.served };
            assert_eq!(count(traffic), ITERATIONS, "{tool}");
        }
    }

    fn case(&self, name: &str, variables: &str) {
        let case = Case::new(name, self.server_address(), variables);
        self.duet(Some(case.port), &case.responder, &case.requester);
    }
}

/// The guest takes a while to boot, so one test runs every case.
#[test]
fn each_side_serves_the_other() {
    let host = Host::new(Family::V4, 1);
    let cases = with_programs(ends::lab(None));
    let guest = Guest::boot(&host, &cases);
    host.administer(&format!("ip address add {}/64 dev eth0 nodad", Family::V6.address(1)));
    let rig = |family: Family, client| {
        let lab = Lab::new(Stack::Debian).inside(&host);
        let lab = lab.options(&format!("--address {} --pcap last.pcap", family.address(1)));
        std::fs::hard_link(cases.path().join("cases"), lab.path().join("cases")).unwrap();
        Rig { guest: &guest, lab, family, client }
    };
    for client in [Side::Ours, Side::Theirs] {
        let (v4, v6) = (rig(Family::V4, client), rig(Family::V6, client));
        v4.case("flows", "");
        v4.case("bulk", "MEBIBYTES=8 TIMEOUT=17");
        v4.perftest();
        v4.cm_tools();
        v4.refusal();
        for rig in [v4, v6] {
            rig.pingpongs();
            rig.rping();
            wireshark::assert_connection_is_sound(&rig.lab.path().join("last.pcap"));
        }
    }
    jobs::run_all(&guest, &host, &cases);
    let lab = link_events::compiled(cases.on(&host));
    link_events::killed_peers_are_disconnected_both_ways(&guest, &lab);
    link_events::a_bonds_failover_changes_the_address(&guest);
}
