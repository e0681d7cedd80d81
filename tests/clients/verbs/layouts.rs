//! Has the C compiler compare our structs and constants with each version's headers.

use crate::harness::{Lab, Stack};
use bnxt_re::{
    Access, AsyncEvent, AttributeMask, CqId, Mtu, QpNum, QpState, SrqId, Status, Transport,
};
use bnxt_re_driver::{CompletionFlags, CompletionOpcode, Opcode, SendFlags};
use bnxt_re_verbs::abi::{self, Layout};
use bnxt_re_verbs::codes;

/// Structs and fields that rdma-core 44 lacks. Each such field comes after all that it has.
const NEWER: [&str; 3] = ["struct ibv_mr_init_attr", "active_speed_ex", "wr_flush"];

fn conditions(&Layout { c_type, size, fields }: &Layout, stack: Stack) -> Vec<String> {
    let is_known = |name| stack == Stack::Conda || !NEWER.contains(&name);
    // This one grows at its front, so its offsets count from the end.
    let from_end = c_type == "struct verbs_context";
    let shift = if from_end { format!("sizeof({c_type}) - {size}") } else { "0".into() };
    let mut conditions = Vec::new();
    for &(name, offset, size) in fields.iter().filter(|field| is_known(field.0)) {
        let name = name.trim_start_matches("r#");
        // The extended CQ repeats the plain one's fields, which the offsets after them confirm.
        if name.starts_with("_compat") || !(name.starts_with('_') || name == "base") {
            conditions.push(format!("offsetof({c_type}, {name}) == {shift} + {offset}"));
            conditions.push(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
        }
    }
    if !from_end && fields.iter().all(|field| is_known(field.0)) {
        conditions.push(format!("sizeof({c_type}) == {size}"));
    }
    conditions.retain(|_| is_known(c_type));
    conditions
}

fn assert_in_c(stack: Stack, conditions: &[String]) {
    assert!(conditions.len() > 80, "{conditions:?}");
    let lines = conditions.iter().map(|test| format!("_Static_assert({test}, \"{test}\");\n"));
    let program = format!("#include <rdma/rdma_cma.h>\n{}", lines.collect::<String>());
    let lab = Lab::new(stack);
    let file = lab.path().join("layouts.c");
    std::fs::write(&file, program).unwrap();
    lab.compile("layouts.o", &[file.to_str().unwrap()], "-c");
}

#[test]
fn our_structs_match_the_headers() {
    for stack in Stack::BOTH {
        let layouts = [
            abi::attributes::LAYOUTS,
            abi::objects::LAYOUTS,
            abi::work::LAYOUTS,
            bnxt_re_verbs::cm::abi::LAYOUTS,
        ];
        let all = layouts.into_iter().flatten().flat_map(|layout| conditions(layout, stack));
        assert_in_c(stack, &all.collect::<Vec<_>>());
    }
}

/// Each code that we give a name to, under the header's name for it.
fn constants() -> Vec<(String, u32)> {
    let mut all = Vec::new();
    let mut add =
        |prefix: &str, name: &str, value| all.push((format!("IBV_{prefix}_{name}"), value));
    macro_rules! named {
        ($prefix:literal: $($name:ident = $value:expr),* $(,)?) => {
            $(add($prefix, stringify!($name), $value as u32);)*
        };
    }
    macro_rules! opcodes {
        ($($name:ident)*) => { named!("WR": $($name = Opcode::$name.0),*) };
    }
    opcodes!(RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP);
    opcodes!(ATOMIC_FETCH_AND_ADD LOCAL_INV BIND_MW SEND_WITH_INV);
    named!("SEND": FENCE = SendFlags::FENCE.bits(), SIGNALED = SendFlags::SIGNALLED.bits());
    named!("SEND": SOLICITED = SendFlags::SOLICITED.bits(), INLINE = abi::work::SEND_INLINE);
    named!("MW": TYPE_1 = abi::work::MW_TYPE_1, TYPE_2 = abi::work::MW_TYPE_2);
    named!("QPT": RC = codes::qp_type(Transport::Rc), UD = codes::qp_type(Transport::Ud));
    {
        use CompletionOpcode::*;
        named!("WC": SEND = Send, RDMA_WRITE = Write, RDMA_READ = Read, COMP_SWAP = CompareSwap);
        named!("WC": FETCH_ADD = FetchAdd, BIND_MW = Bind, LOCAL_INV = LocalInvalidate);
        named!("WC": RECV = Receive, RECV_RDMA_WITH_IMM = ReceiveWrite);
    }
    {
        use {AsyncEvent::*, codes::event_type as code};
        let (qp, cq, srq) = (QpNum(1), CqId(1), SrqId(1));
        named!("EVENT": CQ_ERR = code(CqError(cq)), QP_FATAL = code(QpFatal(qp)));
        named!("EVENT": QP_REQ_ERR = code(QpRequestError(qp)), QP_ACCESS_ERR = code(QpAccessError(qp)));
        named!("EVENT": COMM_EST = code(CommunicationEstablished(qp)), SQ_DRAINED = code(SendQueueDrained(qp)));
        named!("EVENT": QP_LAST_WQE_REACHED = code(LastWqeReached(qp)), SRQ_ERR = code(SrqError(srq)));
        named!("EVENT": SRQ_LIMIT_REACHED = code(SrqLimitReached(srq)), DEVICE_FATAL = code(DeviceFatal));
        named!("EVENT": PORT_ACTIVE = code(PortActive), PORT_ERR = code(PortDown), GID_CHANGE = code(GidChange));
    }
    {
        use Status::*;
        let local = [
            Success,
            LocalLength,
            LocalQpOperation,
            LocalProtection,
            Flushed,
            WindowBind,
            LocalAccess,
        ];
        let remote = [BadResponse, RemoteInvalidRequest, RemoteAccess, RemoteOperation];
        for status in
            [&local[..], &remote, &[RetriesExceeded, RnrRetriesExceeded, General]].concat()
        {
            add("WC", &status.to_string(), status as u32);
        }
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        for state in [Reset, Init, Rtr, Rts, Sqd, Sqe, Error] {
            add("QPS", &state.to_string(), state as u32);
        }
    }
    Mtu::ALL.into_iter().for_each(|mtu| add("MTU", &mtu.bytes().to_string(), mtu as u32));
    AttributeMask::all().iter_names().for_each(|(name, flag)| add("QP", name, flag.bits()));
    CompletionFlags::all()
        .iter_names()
        .for_each(|(name, flag)| add("WC", name, flag.bits().into()));
    for (name, flag) in Access::all().iter_names() {
        add("ACCESS", &name.replace("WINDOW", "MW"), flag.bits().into());
    }
    all
}

#[test]
fn our_constants_match_the_headers() {
    let conditions: Vec<_> =
        constants().iter().map(|(name, value)| format!("{name} == {value}")).collect();
    Stack::BOTH.into_iter().for_each(|stack| assert_in_c(stack, &conditions));
}
