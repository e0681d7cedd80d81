//! One fault rule: its trigger, the devices and QPs that it applies to, and its effect.

use super::values::{self, Selector, Trigger};
use bnxt_re_backend::{Identity, QpNum, RuleNumber};
use bnxt_re_emulator::hooks::InjectedError;
use bnxt_re_hw::RequesterStatus;
use std::fmt;
use std::time::Duration;

/// A syntax error in a fault rule, or a rule that could never work.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{reason}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct FaultError {
    line: Option<usize>,
    reason: String,
}

impl FaultError {
    pub(super) fn new(line: Option<usize>, reason: impl Into<String>) -> Self {
        Self { line, reason: reason.into() }
    }
}

impl fmt::Debug for FaultError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// On which of the matching events a rule fires.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frequency {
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
    Packet(PacketEffect),
    /// Power, or a partition between hosts.
    Cluster(ClusterAction),
}

/// What a [`ClusterRule`](super::ClusterRule) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterAction {
    /// `port=down`.
    PortDown,
    /// `port=up`.
    PortUp,
    /// `partition=hostA,hostB`. The two hosts differ.
    Partition([usize; 2]),
    /// `power=off`.
    PowerOff,
    /// `power=on`.
    PowerOn,
}

/// An effect on one packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PacketEffect {
    Drop,
    Duplicate,
    Reorder,
    Corrupt,
}

/// An effect on a whole device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// A cap in bytes per second.
    Bandwidth(f64),
    PortDown,
    PortUp,
    Partition([Selector; 2]),
    Fatal,
    /// Latency for each packet that arrives.
    Delay(Duration),
    /// The device is unplugged.
    Removed,
}

impl Condition {
    /// False for a partition between other devices.
    pub fn concerns(self, device: Identity) -> bool {
        match self {
            Self::Partition(sides) => sides.iter().any(|side| side.matches(device)),
            _ => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The rule in the one-line syntax.
    pub text: String,
    /// Its place among the user's rules, which stays when others are split off.
    pub number: RuleNumber,
    /// Without a trigger, the rule fires once, when it is added.
    pub on: Option<Trigger>,
    pub frequency: Frequency,
    /// The host of a cluster that the rule is limited to.
    pub host: Option<usize>,
    /// A device must match all of these selectors.
    pub devices: Vec<Selector>,
    pub qp: Option<QpNum>,
    /// Selects a QP by its creation order on the device, from 1.
    pub nth_qp: Option<u64>,
    pub effect: Effect,
    /// The delay from firing to the start of the condition.
    pub after: Duration,
    /// How long the condition holds.
    pub duration: Option<Duration>,
}

/// A key and its value, with the line number if they come from a file.
pub struct Setting {
    pub key: String,
    pub value: String,
    pub line: Option<usize>,
}

/// The settings of a rule that have been parsed so far.
#[derive(Default)]
struct Builder {
    on: Option<Trigger>,
    frequency: Option<Frequency>,
    host: Option<usize>,
    devices: Vec<Selector>,
    qp: Option<QpNum>,
    nth_qp: Option<u64>,
    effect: Option<Effect>,
    after: Option<Duration>,
    duration: Option<Duration>,
}

type Setter = fn(&mut Builder, &str) -> Result<(), String>;

const KEYS: [(&str, Setter); 26] = [
    ("on", |rule, it| set_once(&mut rule.on, values::trigger(it)?, "`on`")),
    ("nth", |rule, it| rule.frequency(Frequency::Nth(values::count(it)?))),
    ("every", |rule, it| rule.frequency(Frequency::Every(values::count(it)?))),
    ("probability", |rule, it| rule.frequency(Frequency::Probability(values::probability(it)?))),
    ("host", |rule, it| set_once(&mut rule.host, values::host(it)?, "`host`")),
    ("device", |rule, it| values::device(it).map(|it| rule.devices.push(Selector::Device(it)))),
    ("rank", |rule, it| values::number(it).map(|it| rule.devices.push(Selector::Rank(it)))),
    ("pid", |rule, it| values::number(it).map(|it| rule.devices.push(Selector::Process(it)))),
    ("qp", |rule, it| set_once(&mut rule.qp, QpNum(values::number(it)?), "`qp`")),
    ("nth_qp", |rule, it| set_once(&mut rule.nth_qp, values::count(it)?, "`nth_qp`")),
    ("errno", |rule, it| rule.effect(Effect::Errno(values::errno(it)?))),
    ("status", |rule, it| rule.effect(Effect::Status(values::status(it)?))),
    ("delay", |rule, it| rule.effect(Effect::Delay(values::duration(it)?))),
    ("rnr", |rule, it| rule.effect(Effect::Rnr(if is_true(it) { 1 } else { values::count(it)? }))),
    ("bandwidth", |rule, it| rule.effect(Effect::Device(Condition::Bandwidth(values::rate(it)?)))),
    ("port", |rule, it| {
        let states = [("down", Condition::PortDown), ("up", Condition::PortUp)];
        rule.effect(Effect::Device(values::keyword("a port's state", it, states)?))
    }),
    ("partition", |rule, it| rule.effect(partition(it)?)),
    ("power", |rule, it| {
        let states = [("off", ClusterAction::PowerOff), ("on", ClusterAction::PowerOn)];
        rule.effect(Effect::Cluster(values::keyword("a power state", it, states)?))
    }),
    ("fatal", |rule, it| {
        rule.effect(Effect::Device(values::keyword("true", it, [("true", Condition::Fatal)])?))
    }),
    ("remove", |rule, it| {
        rule.effect(Effect::Device(values::keyword("true", it, [("true", Condition::Removed)])?))
    }),
    ("drop", |rule, it| rule.packet_effect(PacketEffect::Drop, it)),
    ("duplicate", |rule, it| rule.packet_effect(PacketEffect::Duplicate, it)),
    ("reorder", |rule, it| rule.packet_effect(PacketEffect::Reorder, it)),
    ("corrupt", |rule, it| rule.packet_effect(PacketEffect::Corrupt, it)),
    ("after", |rule, it| set_once(&mut rule.after, values::duration(it)?, "`after`")),
    ("for", |rule, it| set_once(&mut rule.duration, values::duration(it)?, "`for`")),
];

fn set_once<T>(field: &mut Option<T>, value: T, name: &str) -> Result<(), String> {
    field.replace(value).map_or(Ok(()), |_| Err(format!("a rule has only one {name}")))
}

fn partition(value: &str) -> Result<Effect, String> {
    let (one, other) =
        value.split_once(',').ok_or("a partition is between two devices or hosts")?;
    match [one, other].map(|side| side.to_ascii_lowercase().starts_with("host")) {
        [false, false] => {
            let sides = [values::selector(one)?, values::selector(other)?];
            Ok(Effect::Device(Condition::Partition(sides)))
        }
        [true, true] => match [values::host(one)?, values::host(other)?] {
            [one, other] if one == other => Err("a host cannot be partitioned from itself".into()),
            sides => Ok(Effect::Cluster(ClusterAction::Partition(sides))),
        },
        _ => Err("a host can be partitioned only from another host".into()),
    }
}

fn is_true(value: &str) -> bool {
    value.eq_ignore_ascii_case("true")
}

impl Builder {
    fn frequency(&mut self, frequency: Frequency) -> Result<(), String> {
        set_once(&mut self.frequency, frequency, "of `nth`, `every` and `probability`")
    }

    fn effect(&mut self, effect: Effect) -> Result<(), String> {
        set_once(&mut self.effect, effect, "effect")
    }

    /// `value` is `true` or a probability.
    fn packet_effect(&mut self, effect: PacketEffect, value: &str) -> Result<(), String> {
        let probability = (!is_true(value)).then(|| values::probability(value)).transpose()?;
        self.effect(Effect::Packet(effect))?;
        probability.map_or(Ok(()), |it| self.frequency(Frequency::Probability(it)))
    }
}

impl Rule {
    /// Parses and validates the rule that starts on `line`.
    pub fn new(
        settings: &[Setting],
        number: RuleNumber,
        line: Option<usize>,
    ) -> Result<Self, FaultError> {
        let (mut builder, mut text) = (Builder::default(), Vec::new());
        for Setting { key, value, line } in settings {
            let value: String = value.split_whitespace().collect();
            values::keyword("a key of a rule", key, KEYS)
                .and_then(|set| set(&mut builder, &value))
                .map_err(|reason| FaultError::new(*line, reason))?;
            text.push(format!("{key}={value}"));
        }
        let Builder { on, frequency, host, devices, qp, nth_qp, effect, after, duration } = builder;
        let no_effect = "the rule has no effect: give one of errno, status, delay, rnr, bandwidth, \
                         port, partition, fatal, remove, power, drop, duplicate, reorder and corrupt";
        let effect = match effect.ok_or(FaultError::new(line, no_effect))? {
            Effect::Delay(delay) if on.is_none() => Effect::Device(Condition::Delay(delay)),
            effect => effect,
        };
        let on = on.or(matches!(effect, Effect::Packet(_)).then_some(Trigger::Packet));
        let (text, after) = (text.join(" "), after.unwrap_or_default());
        let (is_counted, frequency) =
            (frequency.is_some(), frequency.unwrap_or(Frequency::Every(1)));
        let rule = Self {
            text,
            number,
            on,
            frequency,
            host,
            devices,
            qp,
            nth_qp,
            effect,
            after,
            duration,
        };
        rule.conflict(is_counted).map_or(Ok(rule), |reason| Err(FaultError::new(line, reason)))
    }

    pub fn applies_to(&self, host: Option<usize>, device: Identity) -> bool {
        self.is_for_host(host) && self.devices.iter().all(|selector| selector.matches(device))
    }

    pub fn is_for_host(&self, host: Option<usize>) -> bool {
        self.host.is_none() || self.host == host
    }

    /// Whether a launcher or `bnxt-re fault` gives the rule to the NIC, and not to its open contexts.
    pub fn is_shared(&self) -> bool {
        matches!(self.effect, Effect::Device(_) | Effect::Packet(_)) && !self.is_narrowed()
    }

    /// Whether the rule is shared, and does harm that no `for` ends.
    pub fn is_open_ended(&self) -> bool {
        let ends = self.duration.is_some() && (self.on.is_none() || self.needs_packets());
        self.is_shared() && !ends && self.effect != Effect::Device(Condition::PortUp)
    }

    /// Whether requests within a fabric must travel as packets, for the rule to act on them.
    pub fn needs_packets(&self) -> bool {
        matches!(self.effect, Effect::Packet(_) | Effect::Device(Condition::Delay(_)))
    }

    /// The times that `after` and `for` give, counted from `time`.
    pub fn window(&self, time: Duration) -> (Duration, Option<Duration>) {
        (time + self.after, self.duration.map(|duration| time + self.after + duration))
    }

    /// Whether the rule is limited to some of a NIC's processes or QPs.
    pub fn is_narrowed(&self) -> bool {
        let names_process = |selector: &Selector| !matches!(selector, Selector::Device(_));
        self.qp.is_some() || self.nth_qp.is_some() || self.devices.iter().any(names_process)
    }

    /// As [`Self::conflict`], for a rule that acts on whole hosts.
    fn cluster_conflict(&self, action: ClusterAction) -> Option<&'static str> {
        let is_power = !matches!(action, ClusterAction::Partition(_));
        Some(match self.host {
            _ if self.on.is_some() || self.is_narrowed() => {
                "power and a partition between hosts take no `on`, `pid` or `rank`"
            }
            None if is_power => "`power` needs `host`",
            _ if is_power && !self.devices.is_empty() => "`power` is for a host, not a `device`",
            Some(_) if !is_power => "a partition between hosts takes no `host`",
            _ if action == ClusterAction::PowerOn && self.duration.is_some() => {
                "`for` suits `power=off`, but not `power=on`"
            }
            _ => return None,
        })
    }

    /// The reason, if any, that the settings do not fit together.
    fn conflict(&self, is_counted: bool) -> Option<&'static str> {
        use {Effect as E, RequesterStatus as S, Trigger as T};
        let has_qps = matches!(self.on, Some(T::Request(_) | T::Receive | T::Packet | T::Ack));
        Some(match (self.on, self.effect) {
            (None, _) if is_counted => "`nth`, `every` and `probability` need `on`, to count",
            _ if !has_qps && (self.qp.is_some() || self.nth_qp.is_some()) => {
                "`qp` and `nth_qp` need `on` to be an opcode"
            }
            (_, E::Cluster(action)) => return self.cluster_conflict(action),
            (Some(T::Call(_) | T::Receive), E::Packet(_)) => "only packets can be harmed",
            (Some(T::Packet | T::Ack), effect) if !matches!(effect, E::Packet(_)) => {
                "a packet takes drop, duplicate, reorder or corrupt"
            }
            (_, E::Device(Condition::PortUp)) if self.duration.is_some() => {
                "`for` suits `port=down`, but not `port=up`"
            }
            (_, E::Device(Condition::Removed)) if self.is_narrowed() => {
                "a device is removed for every process, so `remove` takes no `pid`, `rank` or QP"
            }
            (_, E::Device(_) | E::Packet(_)) => return None,
            _ if self.duration.is_some() || !self.after.is_zero() => {
                "`after` and `for` suit only conditions and the effects on packets"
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
