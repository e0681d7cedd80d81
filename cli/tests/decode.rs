//! `bnxt-re decode`, on what real tools print and on the stock provider's recorded bytes.

use serde_json::Value;
use std::collections::HashMap;
use std::io::Write;
use std::process::{Command, Output, Stdio};

fn decode(arguments: &str, input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
    command.arg("decode").args(arguments.split(' '));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
fn printed(arguments: &str, input: &str) -> String {
    let output = decode(arguments, input);
    assert!(output.status.success() && output.stderr.is_empty(), "{input}\n{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

const WRITE: &str = "RDMA_WRITE WQE
  flags    [SIGNALLED | INLINE]
  slots    3
  address  0x7f00c000
  rkey     0x2a01
  length   16
  inline   63616665303031316265656632323333
";

/// Each dump is of one WQE, whose inline text looks like hex.
#[test]
fn every_tools_dump_gives_the_same_fields() {
    let dumps = include_str!("dumps.txt").split("\n\n");
    assert_eq!(dumps.clone().count(), 16);
    for dump in dumps {
        for text in [dump.into(), format!("\u{feff}\r\n{}\r\n", dump.replace('\n', "\r\n"))] {
            let fields = printed("wqe", &text);
            assert!(
                fields.starts_with(WRITE) && !fields.contains("not decoded"),
                "{dump}\n{fields}"
            );
        }
    }
}

#[test]
fn a_doorbell_is_a_number_or_its_bytes() {
    let expected = "SQ doorbell\n  id      0xa0069\n  index   2\n  epoch   1\n  toggle  0\n";
    for arguments in [
        "doorbell 0x040a006901000002",
        "DOORBELL 0X40A006901000002",
        "doorbell $1 = 0x40a006901000002",
        "doorbell 040a006901000002",
        "doorbell 0200000169000a04",
        "doorbell --order bytes 02000001 69000a04",
        "doorbell 0x01000002 0x040a0069",
        "doorbell 02 00 00 01 69 00 0A 04",
    ] {
        assert!(printed(arguments, "").starts_with(expected), "{arguments}");
    }
}

#[test]
fn bad_input_is_named() {
    let zeros = |count| "00 ".repeat(count);
    for (arguments, input, reason) in [
        ("cqe", String::new(), "there are no bytes"),
        ("cqe", "\0\x01".into(), "the input is binary"),
        ("cqe", "00 11\n22 3g 44".into(), "line 2: \"3g\" is not hex"),
        ("cqe", "00000000: 00 11 é2".into(), "line 1: \"é2\" is not hex"),
        ("cqe", "00000000: 00 11 00000002: 22 33".into(), "\"00000002:\" is not hex"),
        ("cqe", "00112".into(), "00112 has an odd number of digits (5)"),
        ("cqe", "0x0011 0x00112233".into(), "differ in width"),
        ("cqe", zeros(31), "a CQE has 32 bytes, but the input has 31"),
        ("cqe", "00000000: 00 11\n00000010: 00".into(), "at 0x10, but the line before ends at 0x2"),
        ("cqe", "00000000  00 11\n*".into(), "ends with `*`"),
        ("cqe", "00000000  00 11\n*\nfffffff0".into(), "over 16 MiB"),
        ("cqe", zeros(24) + "09 " + &zeros(7), "type 4 is not one"),
        ("cqe", zeros(24) + "01 0c " + &zeros(6), "status 12 is not one"),
        ("doorbell", "0xf40a006901000002".into(), "type 15 is not one"),
        ("doorbell", "0x040a006981000002".into(), "the bits 0x80000000 belong to no field"),
        ("wqe", zeros(16), "at least 32 bytes, but the input has 16"),
        ("wqe", zeros(32), "its size is 0 slots"),
        ("wqe", format!("ff 00 02 {}", zeros(29)), "type 0xff is not one"),
        ("wqe", format!("00 00 04 {}", zeros(45)), "64 bytes, but the input has only 48"),
        ("wqe --profile thor", format!("00 00 09 {}", zeros(141)), "on thor has 2 to 8"),
        ("wqe --ud", format!("04 00 02 {}", zeros(29)), "a UD QP cannot do RDMA_WRITE"),
        ("wqe", format!("06 10 02 {}", zeros(29)), "RDMA_READ cannot be inline"),
        ("wqe", format!("00 10 03 {}11 {}", zeros(5), zeros(39)), "17, but its data has only 16"),
    ] {
        let output = decode(arguments, &input);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && complaint.contains(reason),
            "{reason}: {output:?}"
        );
    }
}

#[test]
fn the_chip_says_where_the_next_wqe_starts() {
    let empty_send = format!("00 00 02 {}\n", "00 ".repeat(29));
    let ring = empty_send.repeat(5);
    assert!(printed("wqe", &ring).contains("The last 128 bytes were not decoded"));
    let places = |chip: &str| -> Vec<String> {
        let text = printed(&format!("wqe --profile {chip}"), &ring);
        text.lines().filter_map(|line| Some(line.split_once("at byte ")?.1.into())).collect()
    };
    assert_eq!(places("thor"), ["0", "128"]);
    assert_eq!(places("thor2"), ["0", "32", "64", "96", "128"]);
}

fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap())
}

/// The lines that the WQE for this recorded request must have.
fn expected_lines(request: &Value) -> Vec<String> {
    let opcode = request["opcode"].as_str().unwrap_or("receive");
    let title = match opcode {
        "send_imm" => "SEND_WITH_IMM".into(),
        "write_imm" => "RDMA_WRITE_WITH_IMM".into(),
        "write" | "read" => format!("RDMA_{}", opcode.to_uppercase()),
        "cmp_swap" => "CMP_AND_SWP".into(),
        "fetch_add" => "FETCH_AND_ADD".into(),
        _ => opcode.to_uppercase(),
    };
    let mut lines = vec![format!("{title} WQE")];
    let added = if opcode == "cmp_swap" { "compare" } else { "operand" };
    let names = [("remote_addr", "address"), ("rkey", "rkey"), ("compare_add", added)];
    let datagram = [("qkey", "qkey"), ("remote_qpn", "remote_qp"), ("avid", "address_handle")];
    for (recorded, name) in names.into_iter().chain(datagram) {
        lines.extend(request.get(recorded).map(|value| format!("{name} {:#x}", number(value))));
    }
    if let Some(wire) = request["imm"].as_str() {
        lines.push(format!("immediate {:#x}", u32::from_str_radix(wire, 16).unwrap()));
    }
    for (index, sge) in request["sges"].as_array().into_iter().flatten().enumerate() {
        let [address, lkey, length] = [0, 1, 2].map(|part| number(&sge[part]));
        lines.push(format!("sge{index} address={address:#x} lkey={lkey:#x} length={length}"));
    }
    let inline: String =
        request["inline"].as_array().into_iter().flatten().flat_map(Value::as_str).collect();
    lines.extend((!inline.is_empty()).then(|| format!("inline {inline}")));
    lines
}

#[test]
fn the_stock_providers_wqes_decode_to_the_requests_that_made_them() {
    for chip in ["thor", "thor2"] {
        let path = format!("{}/../tests/vectors/{chip}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let (mut is_quirk, mut seen) = (false, HashMap::new());
        for line in std::fs::read_to_string(path).unwrap().lines() {
            let call: Value = serde_json::from_str(line).unwrap();
            is_quirk = call["quirk"].as_bool().unwrap_or(is_quirk);
            let Some(wqes) = call["wqes"].as_array().filter(|_| !is_quirk) else { continue };
            let requests = call["wrs"].as_array().unwrap();
            // A WQE that wraps round its ring is recorded in two pieces.
            for (request, wqe) in requests.iter().zip(wqes).filter(|_| wqes.len() == requests.len())
            {
                let (expected, is_ud) = (expected_lines(request), request.get("avid").is_some());
                let count = seen.entry((expected[0].clone(), expected.len(), is_ud)).or_insert(0);
                *count += 1;
                if *count > 1 || call["result"] != 0 {
                    continue;
                }
                // The recording stops at the last slot that was written.
                let hex = format!("{:0<64}", wqe["hex"].as_str().unwrap());
                let arguments = format!("wqe --profile {chip}{}", if is_ud { " --ud" } else { "" });
                let text = printed(&arguments, &hex);
                let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
                let lines: Vec<_> = text.lines().map(squeeze).collect();
                assert!(expected.iter().all(|line| lines.contains(line)), "{request}\n{text}");
            }
        }
        assert!(seen.len() > 25, "only {} shapes of WQE on {chip}", seen.len());
    }
}

#[test]
fn recorded_cqes() {
    let sent = "000d000a577e0000080000000000000000000000000000000100000000000000";
    let expected =
        "REQUESTER CQE\n  phase   1\n  handle  0x7e570a000d00\n  status  OK\n  index   8\n";
    assert_eq!(printed(&format!("cqe {sent}"), ""), expected);
    assert!(printed("cqe", &sent.repeat(2)).contains("\nREQUESTER CQE at byte 32\n"));
}
