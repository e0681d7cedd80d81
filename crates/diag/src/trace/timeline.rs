//! Turning records into named events on tracks, whatever the format of the file.

use crate::trace::arrows::{self, Arrow};
use crate::trace::record::Record;
use crate::trace::roster::Roster;
use crate::trace::spool::Entry;
use bnxt_re_backend::device_name;
use bnxt_re_emulator::transport::shm::Route;
use bnxt_re_hw::{Decode, DoorbellType, Value, WqeBytes};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{self, Write};
use zerocopy::IntoBytes;

#[derive(Clone, Copy)]
pub struct Track {
    pub process: u32,
    /// Counts from 1 across all processes.
    pub number: u64,
}

#[derive(Default)]
pub struct Event {
    pub category: &'static str,
    pub name: String,
    pub fields: Vec<(&'static str, Field)>,
    /// The numbers of the arrows that start here, and of those that end here.
    pub leaving: Vec<u64>,
    pub arriving: Vec<u64>,
}

pub enum Field {
    Number(u64),
    Text(String),
}

/// A kind of file. Each call appends to `out`.
pub trait Format {
    fn frame(&self) -> (&'static str, &'static str);
    fn process(&mut self, out: &mut Vec<u8>, process: u32, name: &str);
    fn track(&mut self, out: &mut Vec<u8>, track: Track, name: &str);
    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: &Event);
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Queue {
    Send(u32),
    Receive(u32),
    Shared(u32),
    Completion(u32),
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send(qp) => write!(f, "QP {qp:#x} send"),
            Self::Receive(qp) => write!(f, "QP {qp:#x} receive"),
            Self::Shared(srq) => write!(f, "SRQ {srq:#x}"),
            Self::Completion(cq) => write!(f, "CQ {cq:#x}"),
        }
    }
}

impl Event {
    fn new(category: &'static str, name: String) -> Self {
        Self { category, name, ..Self::default() }
    }

    fn decoded(category: &'static str, layout: &impl Decode) -> Self {
        let mut event = Self::new(category, format!("{} {category}", layout.title()));
        layout.fields(&mut |name, value| event.add(name, value));
        event
    }

    fn wqe(words: &[u64], is_datagram: bool) -> Self {
        match WqeBytes::new(words.as_bytes(), is_datagram) {
            Some(wqe) => Self::decoded("WQE", &wqe),
            None => Self::new("WQE", "malformed WQE".into()),
        }
    }

    fn arrival(name: String, route: Route) -> Self {
        let mut event = Self::new("request", name);
        event.add("from_qp", Value::Hex(route.from().into()));
        event.add("psn", Value::Hex(route.psn().into_bits().into()));
        event
    }

    fn add(&mut self, name: &'static str, value: Value<'_>) {
        self.fields.push(match value {
            Value::Number(number) => (name, Field::Number(number)),
            _ => (name, Field::Text(value.to_string())),
        });
    }
}

fn describe(roster: &Roster, writer: u64, record: Record<'_>) -> Option<(Queue, Event)> {
    Some(match record {
        Record::Device { .. } | Record::Qp { .. } => return None,
        Record::Doorbell(doorbell) => {
            let queue = match doorbell.kind() {
                DoorbellType::SQ => Queue::Send,
                DoorbellType::RQ => Queue::Receive,
                DoorbellType::SRQ | DoorbellType::SRQ_ARM => Queue::Shared,
                _ => Queue::Completion,
            };
            (queue(doorbell.id()), Event::decoded("doorbell", &doorbell))
        }
        Record::Send(info, words) => {
            let mut event = Event::wqe(words, roster.is_datagram(writer, info.qp()));
            event.add("at_slot", Value::Number(info.slot().into()));
            event.add("psn", Value::Hex(info.psn().into_bits().into()));
            (Queue::Send(info.qp()), event)
        }
        Record::Receive(info, words) => {
            let queue = if info.is_shared() { Queue::Shared } else { Queue::Receive };
            let mut event = Event::wqe(words, false);
            event.add("at_index", Value::Number(info.index().into()));
            (queue(info.queue()), event)
        }
        Record::Served { route, tag, remaining, payload } => {
            let stage = if tag.last() || tag.datagram() { "served" } else { "begun" };
            let mut event = Event::arrival(format!("{} {stage}", tag.kind()), route);
            if tag.first() || tag.datagram() {
                event.add("length", Value::Number(remaining.into()));
            }
            if !payload.is_empty() {
                event.add("payload", Value::Bytes(payload));
            }
            (Queue::Receive(route.to()), event)
        }
        Record::Refused { route, tag, reason } => {
            let mut event = Event::arrival(format!("{} refused", tag.kind()), route);
            event.add("reason", Value::Name(&String::from_utf8_lossy(reason)));
            (Queue::Receive(route.to()), event)
        }
        Record::Completion { cq, cqe } => {
            let mut event = Event::decoded("CQE", &cqe);
            // The record is made before the CQE has its place in the ring.
            event.fields.retain(|&(name, _)| name != "phase");
            if let Some(owner) = roster.owner(writer, &cqe) {
                event.add("qp", Value::Hex(owner.number().into()));
            }
            if cqe.control.status() != 0 {
                event.name += " (failed)";
            }
            (Queue::Completion(cq), event)
        }
    })
}

/// What was written.
pub struct Written {
    pub events: u64,
    pub bytes: u64,
    /// The time of the first event that is missing.
    pub cut: Option<u64>,
}

/// Room that is kept for the event that marks a cut, and for the end of the file.
const RESERVE: u64 = 512;

/// Writes as many entries as fit in `limit` bytes. `lost` is when the recording itself stopped.
pub fn write(
    entries: &[Entry<'_>],
    lost: Option<u64>,
    format: &mut dyn Format,
    limit: u64,
    file: &mut impl Write,
) -> io::Result<Written> {
    let by_head: Vec<(u64, Arrow)> = (1..).zip(arrows::find(entries)).collect();
    let mut by_tail = by_head.clone();
    by_tail.sort_by_key(|(_, arrow)| arrow.from);
    let (mut by_head, mut by_tail) =
        (by_head.into_iter().peekable(), by_tail.into_iter().peekable());

    let (mut roster, mut processes, mut tracks) =
        (Roster::default(), HashSet::new(), HashMap::new());
    let (start, end) = format.frame();
    let mut written = Written { events: 0, bytes: start.len() as u64, cut: lost };
    let (mut out, mut last_track) = (Vec::new(), None);
    file.write_all(start.as_bytes())?;
    for (place, entry) in entries.iter().enumerate() {
        let Some(record) = Record::parse(entry) else { continue };
        roster.note(entry.writer, record);
        let (device, mut shown_on) = (roster.device(entry.writer), None);
        if let Record::Device { program, .. } = record
            && processes.insert(device.process())
        {
            let rank = device.has_rank().then(|| format!(" (rank {})", device.rank()));
            let name = String::from_utf8_lossy(program).into_owned() + &rank.unwrap_or_default();
            format.process(&mut out, device.process(), &name);
        }
        if let Some((queue, mut event)) = describe(&roster, entry.writer, record) {
            let number = tracks.len() as u64 + 1;
            let track = *tracks.entry((entry.writer, queue)).or_insert_with(|| {
                let track = Track { process: device.process(), number };
                let name = device_name(device.device().into());
                format.track(&mut out, track, &format!("{name} {queue}"));
                track
            });
            while let Some((number, _)) = by_tail.next_if(|(_, arrow)| arrow.from == place) {
                event.leaving.push(number);
            }
            while let Some((number, _)) = by_head.next_if(|(_, arrow)| arrow.to == place) {
                event.arriving.push(number);
            }
            format.event(&mut out, track, entry.time, &event);
            shown_on = Some(track);
        }
        if written.bytes + out.len() as u64 + RESERVE > limit {
            written.cut = Some(entry.time);
            out.clear();
            break;
        }
        file.write_all(&out)?;
        written.bytes += out.len() as u64;
        written.events += u64::from(shown_on.is_some());
        last_track = shown_on.or(last_track);
        out.clear();
    }
    if let (Some(time), Some(track)) = (written.cut, last_track) {
        format.event(&mut out, track, time, &Event::new("trace", "trace cut short".into()));
    }
    out.extend(end.as_bytes());
    written.bytes += out.len() as u64;
    file.write_all(&out).and_then(|()| file.flush()).map(|()| written)
}
