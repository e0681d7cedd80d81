//! Parsers for the values in a fault rule.

use bnxt_re_backend::{Call, Identity};
use bnxt_re_hw::{RequesterStatus, WqeType};
use nix::errno::Errno;
use std::time::Duration;

/// The event that a rule counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Call(Call),
    /// A send request of one of these types, or of any type if the list is empty.
    Request(&'static [WqeType]),
    /// A message that consumes a receive.
    Receive,
    /// Any packet.
    Packet,
    /// An ACK, a NAK or a response packet.
    Ack,
}

/// Selects devices by number, rank or PID.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selector {
    Device(u8),
    Rank(u32),
    Process(u32),
}

impl Selector {
    pub fn matches(self, device: Identity) -> bool {
        match self {
            Self::Device(index) => device.device == index,
            Self::Rank(rank) => device.rank == Some(rank),
            Self::Process(process) => device.process == process,
        }
    }
}

const REQUESTS: [(&str, &[WqeType]); 15] = [
    ("any", &[]),
    ("send", &[WqeType::SEND, WqeType::SEND_WITH_IMM, WqeType::SEND_WITH_INV]),
    ("send_with_imm", &[WqeType::SEND_WITH_IMM]),
    ("send_with_inv", &[WqeType::SEND_WITH_INV]),
    ("write", &[WqeType::RDMA_WRITE, WqeType::RDMA_WRITE_WITH_IMM]),
    ("rdma_write", &[WqeType::RDMA_WRITE, WqeType::RDMA_WRITE_WITH_IMM]),
    ("write_with_imm", &[WqeType::RDMA_WRITE_WITH_IMM]),
    ("rdma_write_with_imm", &[WqeType::RDMA_WRITE_WITH_IMM]),
    ("read", &[WqeType::RDMA_READ]),
    ("rdma_read", &[WqeType::RDMA_READ]),
    ("atomic", &[WqeType::CMP_AND_SWP, WqeType::FETCH_AND_ADD]),
    ("atomic_cmp_and_swp", &[WqeType::CMP_AND_SWP]),
    ("atomic_fetch_and_add", &[WqeType::FETCH_AND_ADD]),
    ("local_inv", &[WqeType::LOCAL_INV]),
    ("bind_mw", &[WqeType::BIND]),
];

/// The error statuses that a card can give a send request.
const STATUSES: [(&str, RequesterStatus); 11] = [
    ("loc_len_err", RequesterStatus::LOCAL_LENGTH),
    ("loc_qp_op_err", RequesterStatus::LOCAL_QP_OPERATION),
    ("loc_prot_err", RequesterStatus::LOCAL_PROTECTION),
    ("wr_flush_err", RequesterStatus::FLUSHED),
    ("mw_bind_err", RequesterStatus::MEMORY_MANAGEMENT),
    ("bad_resp_err", RequesterStatus::BAD_RESPONSE),
    ("rem_inv_req_err", RequesterStatus::REMOTE_INVALID_REQUEST),
    ("rem_access_err", RequesterStatus::REMOTE_ACCESS),
    ("rem_op_err", RequesterStatus::REMOTE_OPERATION),
    ("retry_exc_err", RequesterStatus::RETRIES_EXCEEDED),
    ("rnr_retry_exc_err", RequesterStatus::RNR_RETRIES_EXCEEDED),
];

/// Looks up a keyword, ignoring case and any `ibv_` prefix. The error suggests the nearest keyword.
pub fn keyword<N: AsRef<str>, T>(
    what: &str,
    word: &str,
    known: impl IntoIterator<Item = (N, T)>,
) -> Result<T, String> {
    let lower = word.to_ascii_lowercase();
    let bare = ["ibv_wc_", "ibv_wr_", "ibv_"].iter().find_map(|it| lower.strip_prefix(it));
    // Truncation bounds the cost of the comparisons. No keyword is this long.
    let bare: String = bare.unwrap_or(&lower).chars().take(40).collect();
    let lowercase = |name: &N| name.as_ref().to_lowercase();
    let similarity = |name: &N| {
        strsim::jaro_winkler(&lowercase(name), &bare)
            + strsim::normalized_damerau_levenshtein(&lowercase(name), &bare)
    };
    let nearest =
        known.into_iter().max_by(|(a, _), (b, _)| similarity(a).total_cmp(&similarity(b)));
    match nearest.expect("the list of keywords is not empty") {
        (name, value) if lowercase(&name) == bare => Ok(value),
        (name, _) => Err(format!("{word:?} is not {what}; the nearest is {:?}", name.as_ref())),
    }
}

pub fn trigger(word: &str) -> Result<Trigger, String> {
    let requests = REQUESTS.map(|(name, kinds)| (name, Trigger::Request(kinds)));
    let calls = Call::ALL.iter().map(|&call| (call.name(), Trigger::Call(call)));
    let rest = [("recv", Trigger::Receive), ("packet", Trigger::Packet), ("ack", Trigger::Ack)];
    keyword("a control call or an opcode", word, requests.into_iter().chain(rest).chain(calls))
}

pub fn status(word: &str) -> Result<RequesterStatus, String> {
    keyword("an error status of this card", word, STATUSES)
}

pub fn errno(word: &str) -> Result<i32, String> {
    let known = (1..=133).filter(|&code| Errno::from_raw(code) != Errno::UnknownErrno);
    if let Some(code) = word.parse().ok().filter(|code| known.clone().any(|it| it == *code)) {
        return Ok(code);
    }
    let names = known.map(|code| (format!("{:?}", Errno::from_raw(code)), code));
    let aliases = [("ENOTSUP", Errno::ENOTSUP), ("EWOULDBLOCK", Errno::EWOULDBLOCK)];
    keyword("an errno", word, names.chain(aliases.map(|(name, it)| (name.into(), it as i32))))
}

/// A whole number, in decimal or with `0x`.
pub fn number<T: TryFrom<u64>>(word: &str) -> Result<T, String> {
    let digits = word.to_ascii_lowercase().replace('_', "");
    let value = digits.strip_prefix("0x").map_or(digits.parse(), |it| u64::from_str_radix(it, 16));
    let value = value.map_err(|_| format!("{word:?} is not a whole number"))?;
    value.try_into().map_err(|_| format!("{word} is too large"))
}

/// A positive whole number.
pub fn count(word: &str) -> Result<u64, String> {
    Some(number(word)?).filter(|&count| count != 0).ok_or("counting starts at 1".into())
}

pub fn device(word: &str) -> Result<u8, String> {
    let lower = word.to_ascii_lowercase();
    let index = lower.strip_prefix("bnxt_re").unwrap_or(&lower).parse();
    index.map_err(|_| format!("{word:?} is not a device, such as \"bnxt_re0\""))
}

pub fn host(word: &str) -> Result<usize, String> {
    let lower = word.to_ascii_lowercase();
    let index = lower.strip_prefix("host").unwrap_or(&lower).parse();
    index.map_err(|_| format!("{word:?} is not a host, such as \"host0\""))
}

pub fn selector(word: &str) -> Result<Selector, String> {
    let lower = word.to_ascii_lowercase();
    match (lower.strip_prefix("rank"), lower.strip_prefix("pid")) {
        (Some(rank), _) => number(rank).map(Selector::Rank),
        (_, Some(process)) => number(process).map(Selector::Process),
        _ if lower.starts_with("bnxt_re") => device(word).map(Selector::Device),
        _ => Err(format!("{word:?} is not like \"bnxt_re0\", \"rank0\", \"pid311\" or \"host0\"")),
    }
}

/// A non-negative number, multiplied by its unit.
fn quantity(word: &str, what: &str, units: &[(&str, f64)]) -> Result<f64, String> {
    let (digits, unit) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
    let value = digits.parse().ok().filter(|value: &f64| *value >= 0.0 && !unit.is_empty());
    let value = value.ok_or_else(|| format!("{word:?} is not {what}, such as \"5{}\"", units[0].0));
    Ok(value? * keyword(&format!("a unit of {what}"), unit, units.iter().copied())?)
}

/// Parses a time with its unit, such as `5ms` or `2min`.
pub fn duration(word: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let units =
        [("ms", 1e-3), ("us", 1e-6), ("µs", 1e-6), ("s", 1.0), ("min", 60.0), ("h", 3600.0)];
    let seconds = Some(quantity(word, "a time", &units)?).filter(|&seconds| seconds <= YEAR);
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("{word} is over a year"))
}

/// A rate in bytes per second.
pub fn rate(word: &str) -> Result<f64, String> {
    let units = [
        ("MB/s", 1e6),
        ("B/s", 1.0),
        ("KB/s", 1e3),
        ("GB/s", 1e9),
        ("KiB/s", 1024.0),
        ("MiB/s", 1_048_576.0),
        ("GiB/s", 1_073_741_824.0),
        ("Mbit/s", 125e3),
        ("Gbit/s", 125e6),
        ("Mbps", 125e3),
        ("Gbps", 125e6),
    ];
    // Only here does case matter: `Gb/s` is bits, and `GBps` is bytes.
    let rate = quantity(&word.replace("b/s", "bit/s").replace("Bps", "B/s"), "a rate", &units)?;
    Some(rate).filter(|&rate| rate >= 1.0).ok_or_else(|| format!("{word} is under a byte a second"))
}

pub fn probability(word: &str) -> Result<f64, String> {
    let (digits, whole) = word.strip_suffix('%').map_or((word, 1.0), |digits| (digits, 100.0));
    let value = digits.parse().ok().map(|value: f64| value / whole);
    let value = value.filter(|value| (0.0..=1.0).contains(value));
    value.ok_or_else(|| format!("{word:?} is not a probability, from 0 to 1"))
}
