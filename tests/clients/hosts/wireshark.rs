//! `--pcap`, as tshark and a script of its own read the file.

use super::ends::{self, Case};
use crate::conformance;
use crate::harness::{Lab, Stack, source};
use crate::network::{self, Family};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// For each packet that passes a filter, those of these fields that it has.
fn decode(file: &Path, filter: &str, fields: &str) -> Vec<String> {
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-E", "occurrence=f"]);
    tshark.args(["-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]);
    // tshark takes the payload of any short SEND for the start of an RPC, and finds that cut off.
    tshark.args(["--disable-protocol", "rpcordma", "-Y", filter, "-r"]).arg(file);
    tshark.args(fields.split_whitespace().flat_map(|field| ["-e", field]));
    let tidy = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    output_of(&mut tshark).lines().map(tidy).collect()
}

/// Every packet is RoCE, with nothing to warn of and the right ICRC. Gives their number.
pub fn assert_sound(file: &Path) -> u64 {
    let filter = "!infiniband.bth || _ws.malformed || _ws.expert.severity >= warning";
    assert_eq!(decode(file, filter, "frame.number _ws.col.Info _ws.expert.message"), [""; 0]);
    let script = source("tests/clients/hosts/verify-icrc.py");
    output_of(Command::new("/usr/bin/python3").arg(script).arg(file)).trim().parse().unwrap()
}

/// The same, of a capture that has a connection's whole life.
pub fn assert_connection_is_sound(file: &Path) {
    assert_sound(file);
    let found = decode(file, "infiniband.mad", "infiniband.mad.attributeid");
    // REQ, REP, RTU and DREQ.
    for message in ["0x0010", "0x0013", "0x0014", "0x0015"] {
        assert!(found.iter().any(|id| id == message), "no {message} in {found:?}");
    }
}

/// Compares a capture of the `flows` case with `flows.txt`.
fn assert_flows(file: &Path, requesters_output: &str) {
    let mut table = std::fs::read_to_string(source("tests/clients/hosts/flows.txt")).unwrap();
    for (name, value) in requesters_output.lines().filter_map(|line| line.split_once(' ')) {
        table = table.replace(&format!("${name}"), value);
    }
    let sections: Vec<_> = table.split("\n\n").skip(1).collect();
    assert_eq!(sections.len(), 5);
    for section in sections {
        let lines: Vec<_> = section.lines().collect();
        let mut seen = BTreeSet::new();
        let mut found = decode(file, lines[0], lines[1]);
        found.retain(|line| seen.insert(line.clone()));
        assert_eq!(found, lines[2..], "{}", lines[0]);
    }
}

#[test]
fn a_local_run_has_every_kind_of_packet_as_it_was_meant() {
    let lab = ends::lab(None).options("--pcap run.pcap");
    let case = Case::new("flows", "127.0.0.1", "");
    let listening = format!("ss -Hltn sport = {} | grep -q .", case.port);
    // The file's name is relative, and the programs go elsewhere.
    let finished = lab.run(&format!(
        "sh -ec 'mkdir below; ln -s ../cases below; cd below
        {} & until {listening}; do sleep 0.05; done; {}; wait $!'",
        case.responder, case.requester
    ));
    let file = lab.path().join("run.pcap");
    assert_eq!(assert_sound(&file), finished.counters.packets_sent);
    assert_flows(&file, &finished.output);
}

#[test]
fn each_host_captures_both_directions() {
    for family in [Family::V4, Family::V6] {
        let hosts = network::pair(family);
        let labs = hosts.each_ref().map(|host| ends::lab(Some(host)).options("--pcap run.pcap"));
        let finished = Case::new("flows", hosts[1].address(), "").run(labs.each_ref());
        for (lab, end) in labs.iter().zip(&finished) {
            let count = assert_sound(&lab.path().join("run.pcap"));
            assert_eq!(count, end.counters.packets_sent + end.counters.packets_received);
        }
        assert_flows(&labs[1].path().join("run.pcap"), &finished[0].output);
    }
}

#[test]
fn the_conformance_cases_pass_as_packets() {
    let lab = Lab::new(Stack::Debian).options("--pcap run.pcap");
    let (lab, counters) = conformance::every_case_passes(lab);
    assert!(counters.packets_received > counters.served.sends && counters.direct == 0);
    assert!(assert_sound(&lab.path().join("run.pcap")) > counters.served.sends);
}
