//! The stock provider's bugs. Each puts the right outcome in place of the recorded one, so the
//! replay skips nothing.

use crate::record::{Record, number};
use bnxt_re::Profile;
use nix::libc::{EINVAL, ENOMEM};
use serde_json::{Value, json};
use std::collections::HashMap;

type Correction = fn(&mut Scenario);

/// Each bug, the scenario that shows it if only one does, and what puts it right.
const BUGS: &[(&str, Option<&str>, Correction)] = &[
    ("too many SGEs give ENOMEM", None, too_many_sges),
    ("a flushed send has a receive's opcode", None, flushed_send_opcode),
    ("receive status 8 gives no completion", None, hardware_flush),
    ("a UD length error flushes the RQ", Some("ud_statuses"), long_datagram),
    ("SEND_WITH_INV has type 0xff, and loses its key", Some("send_with_invalidate"), invalidate),
    ("no LOCAL_INV, and -EINVAL for other opcodes", Some("unsupported_opcodes"), unsupported),
    ("invalid requests are posted", Some("invalid_requests_accepted"), refuse_all),
    ("lengths are summed in 32 signed bits", Some("length_overflow"), refuse_all),
    ("an error is pinned on the oldest send", Some("error_blames_oldest"), blame_third),
    ("a terminal CQE's index is ignored", Some("terminal_index_ignored"), first_two_succeed),
    ("a source QP loses its top byte", Some("source_qp_high_byte"), whole_source_qp),
    ("an empty SRQ counts as full", Some("empty_srq_arms_early"), no_arming),
    ("a receive spills into the next entry", Some("receive_without_sge_room"), room_for_one_sge),
    ("RESET keeps the epoch and the MSN position", Some("reset_keeps_epoch"), start_afresh),
];

const FLUSHED: u8 = 5;
const RECEIVE: u8 = 128;

pub fn correct(name: &str, profile: Profile, calls: &mut [Value]) {
    let mut scenario = Scenario { profile, calls };
    for (_, only_in, correction) in BUGS {
        if only_in.is_none_or(|only_in| only_in == name) {
            correction(&mut scenario);
        }
    }
}

struct Scenario<'a> {
    profile: Profile,
    calls: &'a mut [Value],
}

impl Scenario<'_> {
    fn all(&mut self, op: &'static str) -> impl Iterator<Item = &mut Value> {
        self.calls.iter_mut().filter(move |call| call["op"] == op)
    }

    fn last(&mut self, op: &'static str) -> &mut Value {
        self.all(op).last().unwrap_or_else(|| panic!("the scenario has no {op}"))
    }

    fn completions(&mut self) -> impl Iterator<Item = &mut Value> {
        self.all("poll_cq").flat_map(|poll| list(poll, "wcs"))
    }
}

fn list<'a>(call: &'a mut Value, name: &str) -> &'a mut Vec<Value> {
    call[name].as_array_mut().expect("a list")
}

fn set(record: &mut Value, fields: Value) {
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
}

fn too_many_sges(scenario: &mut Scenario) {
    let mut limits = HashMap::new();
    for call in scenario.calls.iter_mut() {
        let queue = call["qp"].as_u64().or(call["srq"].as_u64());
        match call.text("op") {
            "create_qp" => limits.extend([
                (("post_send", queue), number(&call["cap"][2])),
                (("post_recv", queue), number(&call["cap"][3])),
            ]),
            "create_srq" => limits.extend([(("post_srq_recv", queue), number(&call["max_sge"]))]),
            op if call["result"] == ENOMEM => {
                let request = &call["wrs"][call.word("bad_wr") as usize];
                let pieces = request["sges"].as_array().or(request["inline"].as_array());
                let pieces = pieces.map_or(0, Vec::len) as u64;
                if limits.iter().any(|(of, &max)| *of == (op, queue) && pieces > max) {
                    call["result"] = json!(EINVAL);
                }
            }
            _ => {}
        }
    }
}

fn flushed_send_opcode(scenario: &mut Scenario) {
    let mut opcodes = HashMap::new();
    for request in scenario.all("post_send").flat_map(|post| post.list("wrs")) {
        let kinds = ["send", "write", "read", "cmp_swap", "fetch_add"];
        let opcode = kinds.iter().position(|kind| request.text("opcode").starts_with(kind));
        opcodes.insert(number(&request["wr_id"]), opcode);
    }
    for done in scenario.completions().filter(|done| done["status"] == FLUSHED) {
        if let Some(opcode) = opcodes.get(&number(&done["wr_id"]))
            && done["opcode"] == RECEIVE
        {
            done["opcode"] = json!(opcode);
        }
    }
}

/// The receive completes at once, and so not again when its QP is flushed.
fn hardware_flush(scenario: &mut Scenario) {
    let (mut qp, mut id) = (Value::Null, Value::Null);
    let (mut due, mut completed) = (false, None);
    for call in scenario.calls.iter_mut() {
        match call.text("op") {
            "create_qp" => qp = call["qp"].clone(),
            "post_recv" | "post_srq_recv" => id = call["wrs"][0]["wr_id"].clone(),
            "cqe" => due = matches!(call.bytes("hex")[24..], [2..=5, 8, ..]),
            "poll_cq" if std::mem::take(&mut due) => {
                completed = Some(id.clone());
                list(call, "wcs").push(json!({
                    "wr_id": id, "qp_num": qp, "status": FLUSHED, "vendor_err": 8, "opcode": RECEIVE
                }));
            }
            "poll_cq" => list(call, "wcs").retain(|done| done.get("wr_id") != completed.as_ref()),
            _ => {}
        }
    }
}

fn long_datagram(scenario: &mut Scenario) {
    for poll in scenario.all("poll_cq").filter(|poll| poll["wcs"][0]["vendor_err"] == 2) {
        list(poll, "wcs").retain(|done| done["status"] != FLUSHED);
    }
}

fn invalidate(scenario: &mut Scenario) {
    let wqe = &mut scenario.last("post_send")["wqes"][0];
    wqe["hex"] = json!(format!("02{}", &wqe.text("hex")[2..]));
    scenario.completions().next().unwrap()["opcode"] = json!(0);
    let key = u32::from_le_bytes(scenario.last("cqe").bytes("hex")[4..8].try_into().unwrap());
    set(scenario.completions().last().unwrap(), json!({"wc_flags": 8, "invalidated_rkey": key}));
}

fn unsupported(scenario: &mut Scenario) {
    let step = if scenario.profile.is_variable() { 2 } else { 1 };
    for post in scenario.all("post_send") {
        if post["wrs"][0]["opcode"] != "local_inv" {
            // The recorded bind names no window.
            post["result"] = json!(EINVAL);
            continue;
        }
        let key = post["wrs"][0].word("invalidate_rkey").swap_bytes();
        let wqes = json!([{"at": 0, "hex": format!("0c000000{key:08x}"), "mask": "ff"}]);
        let doorbell = 1 << 58 | number(&post["qp"]) << 32 | step;
        set(post, json!({"result": 0, "bad_wr": null, "wqes": wqes, "doorbells": [doorbell]}));
    }
}

fn refuse_all(scenario: &mut Scenario) {
    for post in scenario.all("post_send") {
        set(
            post,
            json!({"result": EINVAL, "bad_wr": 0, "wqes": [], "entries": [], "doorbells": []}),
        );
    }
}

/// The first two of four unsignalled sends succeeded, so they give no completion.
fn blame_third(scenario: &mut Scenario) {
    let done = list(scenario.last("poll_cq"), "wcs");
    done[0]["wr_id"] = done[2]["wr_id"].clone();
    done.drain(1..3);
}

fn first_two_succeed(scenario: &mut Scenario) {
    scenario.completions().take(2).for_each(|done| done["status"] = json!(0));
}

fn whole_source_qp(scenario: &mut Scenario) {
    let cqes: Vec<_> = scenario.all("cqe").map(|cqe| cqe.bytes("hex")).collect();
    for (done, cqe) in scenario.completions().zip(cqes) {
        done["src_qp"] = json!(u32::from_le_bytes([cqe[22], cqe[23], cqe[31], 0]));
    }
}

fn no_arming(scenario: &mut Scenario) {
    list(scenario.last("post_srq_recv"), "doorbells").truncate(1);
}

fn room_for_one_sge(scenario: &mut Scenario) {
    if scenario.profile.is_variable() {
        scenario.last("create_qp")["rqe_slots"] = json!(3);
    }
}

fn start_afresh(scenario: &mut Scenario) {
    let post = scenario.last("post_send");
    post["doorbells"][0] = json!(number(&post["doorbells"][0]) & !(1 << 24));
    post["entries"][0]["at"] = json!(0);
}
