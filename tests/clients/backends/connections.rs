//! The Rust examples that connect by address, with each other and with rdma-core's programs.

use crate::harness::{Lab, Running, Stack};
use crate::hosts::Guest;
use crate::network::{self, Family, Host};

/// What `echo_client` prints of `rdma_server`'s reply, which is 16 zeros.
fn zeros() -> String {
    format!("received \"{}\"", "\\x00".repeat(16))
}

/// Gives a lab the examples.
pub fn with_examples(lab: Lab) -> Lab {
    let add = |lab: Lab, name| lab.with_built(&format!("examples/{name}"));
    ["echo_server", "echo_client", "kv"].into_iter().fold(lab, add)
}

fn until_it_says(program: Running, words: &str) -> Running {
    program.until(&format!("say {words:?}"), |it| it.output().contains(words))
}

/// Each of rdma-core's two programs talks to the Rust program for the other end.
fn talk_to_c(server: &Lab, client: &Lab, rust: &str, ip: &str) {
    let echo = until_it_says(server.start(&format!("{rust} ./echo_server {ip}:7471")), "listening");
    let host = ip.trim_matches(['[', ']']);
    let called = client.run(&format!("rdma_client -s {host}"));
    assert!(called.output.contains("end 0") && called.counters.served.sends == 1);
    assert_eq!(until_it_says(echo, "has left").stop().counters.served.sends, 1);

    let listening = server.start(&format!("rdma_server -s {host} -p 7472")).listening_on_cm(server);
    assert!(client.run(&format!("{rust} ./echo_client {ip}:7472")).output.contains(&zeros()));
    let served = listening.finish();
    assert!(served.output.contains("end 0") && served.counters.served.sends == 1);
}

#[test]
fn rust_and_c_talk_on_one_fabric() {
    for stack in Stack::BOTH {
        let lab = with_examples(Lab::new(stack));
        let libraries = stack.prefix().join("lib");
        let by_verbs = format!("env BNXT_RE_NIC=bnxt_re0 LD_LIBRARY_PATH={}", libraries.display());
        talk_to_c(&lab, &lab, "", "127.0.0.1");
        talk_to_c(&lab, &lab, &by_verbs, "127.0.0.1");
    }
}

#[test]
fn an_address_of_another_device_names_both() {
    let lab = with_examples(Lab::new(Stack::Debian)).options("--devices 2");
    for program in ["echo_server", "echo_client"] {
        let output = lab.start(&format!("env BNXT_RE_NIC=bnxt_re1 ./{program}")).wait().output;
        let both = "leads to port 1 of bnxt_re0, but the program has opened port 1 of bnxt_re1";
        assert!(output.contains(both), "{output}");
    }
}

#[test]
fn a_missing_library_names_its_package() {
    let lab = with_examples(Lab::new(Stack::Debian));
    std::fs::write(lab.path().join("librdmacm.so.1"), "").unwrap();
    let output =
        lab.start("env BNXT_RE_NIC=bnxt_re0 LD_LIBRARY_PATH=. ./echo_client").wait().output;
    assert!(output.contains("cannot load librdmacm") && output.contains("librdmacm1"), "{output}");
}

mod hosts {
    use super::*;

    #[test]
    fn rust_and_c_talk_over_rocev2() {
        for family in [Family::V4, Family::V6] {
            let hosts = network::pair(family);
            let [near, far] =
                hosts.each_ref().map(|host| with_examples(Lab::new(Stack::Debian).on(host)));
            let address = std::net::SocketAddr::new(hosts[1].address(), 1).to_string();
            talk_to_c(&far, &near, "", address.strip_suffix(":1").unwrap());
        }
    }

    #[test]
    fn a_killed_client_on_another_host_is_noticed() {
        let hosts = network::pair(Family::V4);
        let [near, far] =
            hosts.each_ref().map(|host| with_examples(Lab::new(Stack::Debian).on(host)));
        let server = until_it_says(far.start("./echo_server 0.0.0.0:7471"), "listening");
        let line = format!("./echo_client {}:7471", hosts[1].address());
        // The delay keeps the client connected until it is killed.
        let client = near.start(&format!("env BNXT_RE_FAULTS='on=send delay=60s' {line}"));
        let server = until_it_says(server, "has connected");
        drop(client);
        assert_eq!(until_it_says(server, "has left").stop().counters.served.sends, 0);
    }

    #[test]
    fn an_address_without_a_route_says_so() {
        let [host, _] = &network::pair(Family::V4);
        let (lab, line) =
            (|| with_examples(Lab::new(Stack::Debian)), "./echo_client 203.0.113.7:1");
        let output = lab().on(host).start(line).wait().output;
        assert!(output.contains("no route leads there from bnxt_re0"), "{output}");
        let output = lab().inside(host).start(line).wait().output;
        assert!(output.contains("BNXT_RE_ADDRESS"), "{output}");
    }
}

/// The same on Soft-RoCE, and between it and the emulator on its host. The guest's lab must have
/// the examples.
pub fn run_on_soft_roce(guest: &Guest, host: &Host) {
    let (ip, rust) = (Guest::address(Family::V4), "BNXT_RE_NIC=rxe0");
    let servers = guest.start(&format!(
        "{rust} ./echo_server {ip}:7471 >echo.log & echo=$!
        {rust} ./kv serve {ip}:7473 >kv.log & kv=$!
        rdma_server -p 7472; until [ -e served ]; do sleep 0.1; done; kill $echo $kv"
    ));
    guest.until("rdma resource show cm_id | grep 'LISTEN.*:747[123]' | sed -n 3p");
    assert!(guest.run(&format!("rdma_client -s {ip}")).contains("end 0"));
    guest.until("grep 'has left' echo.log");

    let emulated = with_examples(Lab::new(Stack::Debian).on(host));
    assert!(emulated.run(&format!("./echo_client {ip}:7471")).output.contains("\"hello\""));
    emulated.run(&format!("./kv put {ip}:7473 colour blue"));
    let got = emulated.run(&format!("./kv get {ip}:7473 colour"));
    let requested = got.counters.requested;
    assert_eq!((got.output.trim(), requested.reads, requested.sends), ("blue", 1, 0));
    assert_eq!(guest.run(&format!("{rust} ./kv get {ip}:7473 colour")).trim(), "blue");

    assert!(guest.run(&format!("{rust} ./echo_client {ip}:7472")).contains(&zeros()));
    guest.run("touch served");
    assert!(servers.finish().contains("rdma_server: end 0"));
}
