//! Reads the fields of a recorded call.

use crate::mock_device::unhex;
use bnxt_re::{AhId, Key, QpNum, Sge};
use bnxt_re_driver::{Datagram, Opcode, SendFlags, SendRequest};
use serde_json::Value;

/// The names of `ibv_wr_opcode`, in order.
const OPCODES: [&str; 11] = [
    "write",
    "write_imm",
    "send",
    "send_imm",
    "read",
    "cmp_swap",
    "fetch_add",
    "local_inv",
    "bind_mw",
    "send_inv",
    "tso",
];

/// A number, which is a hex string if it may need 64 bits.
pub fn number(value: &Value) -> u64 {
    let wide = || u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok();
    value.as_u64().or_else(wide).unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Access to a JSON object's fields, which must be there.
pub trait Record {
    fn field(&self, name: &str) -> &Value;

    fn text(&self, name: &str) -> &str {
        self.field(name).as_str().expect("a string")
    }

    fn list(&self, name: &str) -> &[Value] {
        self.field(name).as_array().expect("a list")
    }

    fn word(&self, name: &str) -> u32 {
        number(self.field(name)).try_into().expect("32 bits")
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        unhex(self.text(name))
    }
}

impl Record for Value {
    fn field(&self, name: &str) -> &Value {
        self.get(name).unwrap_or_else(|| panic!("{name} is missing from {self}"))
    }
}

/// An immediate, which is recorded in wire order.
fn immediate(record: &Value) -> u32 {
    u32::from_be_bytes(record.bytes("imm").try_into().expect("four bytes"))
}

pub fn sges(request: &Value) -> Vec<Sge> {
    let sge = |at: &Value| Sge::new(number(&at[0]), number(&at[1]) as u32, number(&at[2]) as u32);
    request.list("sges").iter().map(sge).collect()
}

pub fn send_request(request: &Value) -> SendRequest {
    let or_zero = |name| request.get(name).map_or(0, number);
    let opcode = OPCODES.iter().position(|name| request["opcode"] == *name);
    SendRequest {
        id: number(request.field("wr_id")),
        opcode: Opcode(opcode.expect("a known opcode") as u32),
        flags: SendFlags::from_bits_truncate(request.word("flags") as u8),
        immediate: match request.get("imm") {
            Some(_) => immediate(request),
            None => or_zero("invalidate_rkey") as u32,
        },
        address: or_zero("remote_addr"),
        rkey: Key(or_zero("rkey") as u32),
        compare_add: or_zero("compare_add"),
        swap: or_zero("swap"),
        datagram: request["avid"].as_u64().map(|ah| Datagram {
            ah: AhId(ah as u32),
            qp: QpNum(request.word("remote_qpn")),
            qkey: request.word("qkey"),
        }),
        bind: None,
    }
}
