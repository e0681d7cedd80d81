//! One rule: when it fires, for whom, and what it does.

use crate::faults::words::{self, Party, Trigger};
use bnxt_re_backend::{Identity, QpNum};
use bnxt_re_emulator::hooks::InjectedError;
use bnxt_re_hw::RequesterStatus;
use std::time::Duration;

/// On which of its occasions a rule fires.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    Nth(u64),
    Every(u64),
    Probability(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Errno(i32),
    Status(RequesterStatus),
    Delay(Duration),
    /// This many RNR NAKs in a row.
    Rnr(u64),
    Device(Condition),
    Packet(Harm),
}

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    Drop,
    Duplicate,
    Reorder,
    Corrupt,
}

/// An effect on a whole device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// Bytes a second.
    Bandwidth(f64),
    PortDown,
    PortUp,
    Partition([Party; 2]),
    Fatal,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// As one line, which gives the same rule again.
    pub text: String,
    /// With none, it fires once, when it is given to the device.
    pub on: Option<Trigger>,
    pub when: When,
    /// All of these must be the device.
    pub parties: Vec<Party>,
    pub qp: Option<QpNum>,
    /// The QP's place among those that its device has made, from 1.
    pub nth_qp: Option<u64>,
    pub effect: Effect,
    /// How long after firing a condition begins, and how long it lasts.
    pub after: Duration,
    pub lasts: Option<Duration>,
}

/// A key and its value, and the line that they are on, if they came from a file.
pub struct Setting {
    pub key: String,
    pub value: String,
    pub line: Option<usize>,
}

/// A setting, understood.
enum Clause {
    On(Trigger),
    When(When),
    Party(Party),
    Qp(u32),
    NthQp(u64),
    Effect(Effect),
    /// With a probability, if one was given in place of `true`.
    Harm(Harm, Option<f64>),
    After(Duration),
    For(Duration),
}

type Reader = fn(&str) -> Result<Clause, String>;

const KEYS: [(&str, Reader); 23] = [
    ("on", |it| words::trigger(it).map(Clause::On)),
    ("nth", |it| words::count(it).map(When::Nth).map(Clause::When)),
    ("every", |it| words::count(it).map(When::Every).map(Clause::When)),
    ("probability", |it| words::probability(it).map(When::Probability).map(Clause::When)),
    ("device", |it| words::device(it).map(Party::Device).map(Clause::Party)),
    ("rank", |it| words::number(it).map(Party::Rank).map(Clause::Party)),
    ("pid", |it| words::number(it).map(Party::Process).map(Clause::Party)),
    ("qp", |it| words::number(it).map(Clause::Qp)),
    ("nth_qp", |it| words::count(it).map(Clause::NthQp)),
    ("errno", |it| words::errno(it).map(Effect::Errno).map(Clause::Effect)),
    ("status", |it| words::status(it).map(Effect::Status).map(Clause::Effect)),
    ("delay", |it| words::duration(it).map(Effect::Delay).map(Clause::Effect)),
    ("rnr", |it| {
        let times = if it.eq_ignore_ascii_case("true") { Ok(1) } else { words::count(it) };
        times.map(Effect::Rnr).map(Clause::Effect)
    }),
    ("bandwidth", |it| words::rate(it).map(Condition::Bandwidth).map(condition)),
    ("port", |it| {
        let states = [("down", Condition::PortDown), ("up", Condition::PortUp)];
        words::choose("a port's state", it, states).map(condition)
    }),
    ("partition", |it| {
        let (one, other) = it.split_once(',').ok_or("a partition is between two devices")?;
        Ok(condition(Condition::Partition([words::party(one)?, words::party(other)?])))
    }),
    ("fatal", |it| words::choose("true", it, [("true", Condition::Fatal)]).map(condition)),
    ("drop", |it| harm(Harm::Drop, it)),
    ("duplicate", |it| harm(Harm::Duplicate, it)),
    ("reorder", |it| harm(Harm::Reorder, it)),
    ("corrupt", |it| harm(Harm::Corrupt, it)),
    ("after", |it| words::duration(it).map(Clause::After)),
    ("for", |it| words::duration(it).map(Clause::For)),
];

fn harm(harm: Harm, word: &str) -> Result<Clause, String> {
    let probability = (!word.eq_ignore_ascii_case("true")).then(|| words::probability(word));
    Ok(Clause::Harm(harm, probability.transpose()?))
}

fn condition(condition: Condition) -> Clause {
    Clause::Effect(Effect::Device(condition))
}

/// What is wrong, and on which line.
pub type Mistake = (Option<usize>, String);

impl Party {
    pub fn includes(self, device: Identity) -> bool {
        match self {
            Self::Device(index) => device.device == index,
            Self::Rank(rank) => device.rank == Some(rank),
            Self::Process(process) => device.process == process,
        }
    }
}

impl Rule {
    /// The rule that starts on `line`.
    pub fn new(settings: &[Setting], line: Option<usize>) -> Result<Self, Mistake> {
        const ONE_WAY: &str = "of `nth`, `every` and `probability`";
        fn set<T>(place: &mut Option<T>, value: T, twice: &str) -> Result<(), String> {
            place.replace(value).map_or(Ok(()), |_| Err(format!("a rule has only one {twice}")))
        }
        let (mut on, mut when, mut qp, mut nth_qp, mut effect, mut after, mut lasts) =
            Default::default();
        let (mut parties, mut text) = (Vec::new(), Vec::new());
        for Setting { key, value, line } in settings {
            let value: String = value.split_whitespace().collect();
            let read = words::choose("a key of a rule", key, KEYS).and_then(|read| read(&value));
            let taken = read.and_then(|clause| match clause {
                Clause::On(it) => set(&mut on, it, "`on`"),
                Clause::When(it) => set(&mut when, it, ONE_WAY),
                Clause::Qp(it) => set(&mut qp, QpNum(it), "`qp`"),
                Clause::NthQp(it) => set(&mut nth_qp, it, "`nth_qp`"),
                Clause::Effect(it) => set(&mut effect, it, "effect"),
                Clause::Harm(harm, probability) => {
                    set(&mut effect, Effect::Packet(harm), "effect")?;
                    probability.map_or(Ok(()), |it| set(&mut when, When::Probability(it), ONE_WAY))
                }
                Clause::After(it) => set(&mut after, it, "`after`"),
                Clause::For(it) => set(&mut lasts, it, "`for`"),
                Clause::Party(it) => {
                    parties.push(it);
                    Ok(())
                }
            });
            taken.map_err(|reason| (*line, reason))?;
            text.push(format!("{key}={value}"));
        }
        let lack = "the rule has no effect: give one of errno, status, delay, rnr, bandwidth, port, \
                    partition, fatal, drop, duplicate, reorder and corrupt";
        let rule = Self {
            text: text.join(" "),
            on: on.or(matches!(effect, Some(Effect::Packet(_))).then_some(Trigger::Packet)),
            when: when.unwrap_or(When::Every(1)),
            parties,
            qp,
            nth_qp,
            effect: effect.ok_or((line, lack.into()))?,
            after: after.unwrap_or_default(),
            lasts,
        };
        rule.contradiction(when.is_some()).map_or(Ok(rule), |reason| Err((line, reason.into())))
    }

    fn contradiction(&self, is_counted: bool) -> Option<&'static str> {
        use {Effect as E, RequesterStatus as S, Trigger as T};
        let has_qps = matches!(self.on, Some(T::Request(_) | T::Receive | T::Packet | T::Answer));
        Some(match (self.on, self.effect) {
            (None, _) if is_counted => "`nth`, `every` and `probability` need `on`, to count",
            _ if !has_qps && (self.qp.is_some() || self.nth_qp.is_some()) => {
                "`qp` and `nth_qp` need `on` to be an opcode"
            }
            (Some(T::Call(_) | T::Receive), E::Packet(_)) => "only packets can be harmed",
            (Some(T::Packet | T::Answer), effect) if !matches!(effect, E::Packet(_)) => {
                "a packet takes drop, duplicate, reorder or corrupt"
            }
            (_, E::Device(Condition::Fatal | Condition::PortUp)) if self.lasts.is_some() => {
                "`for` suits only a bandwidth cap, a partition or a port that goes down"
            }
            (_, E::Device(_)) => return None,
            _ if self.lasts.is_some() || !self.after.is_zero() => {
                "`after` and `for` suit only bandwidth, port, partition and fatal"
            }
            (None, _) => "the rule needs `on`: a control call or an opcode",
            (Some(T::Call(_)), E::Errno(_) | E::Delay(_)) => return None,
            (Some(T::Call(_)), _) => "a control call fails with an `errno`",
            (_, E::Errno(_)) => "a request fails with a `status`, and not an `errno`",
            (Some(T::Receive), E::Rnr(_) | E::Status(S::LOCAL_LENGTH | S::LOCAL_PROTECTION)) => {
                return None;
            }
            (Some(T::Receive), _) => "a receive takes `rnr`, or status loc_len_err or loc_prot_err",
            (Some(T::Request(kinds @ [_, ..])), E::Rnr(_) | E::Status(S::RNR_RETRIES_EXCEEDED))
                if !kinds.iter().copied().any(InjectedError::can_hit_receive) =>
            {
                "only a request that takes a receive can meet RNR"
            }
            _ => return None,
        })
    }
}
