//! Decodes records into named events on one track per queue, and writes them in a [`Format`].

use super::qp_table::QpTable;
use super::record::{Arrival, DeviceInfo, Record};
use super::recording::Recording;
use super::{TraceSummary, flows};
use bnxt_re_backend::device_name;
use bnxt_re_hw::{Decode, DoorbellType, Value, WqeBytes};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;
use zerocopy::IntoBytes;

#[derive(Clone, Copy)]
pub struct Track {
    pub process: u32,
    /// Unique across all processes, from 1.
    pub number: u64,
}

#[derive(Default)]
pub struct Event {
    pub category: &'static str,
    pub name: String,
    pub fields: Vec<(&'static str, Field)>,
    /// The ids of the flows that start at this event, and of those that end at it.
    pub flow_starts: Vec<u64>,
    pub flow_ends: Vec<u64>,
}

#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum Field {
    Number(u64),
    Text(String),
}

/// A trace file format. Each method appends to `out`.
pub trait Format {
    const HEADER: &str = "";
    const TRAILER: &str = "";

    fn process(&mut self, out: &mut Vec<u8>, process: u32, name: &str);
    fn track(&mut self, out: &mut Vec<u8>, track: Track, name: &str);
    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: Event);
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

    fn arrival(Arrival { route, tag, is_refused, remaining, bytes }: Arrival<'_>) -> Self {
        let stage = if tag.last() || tag.datagram() { "served" } else { "begun" };
        let outcome = if is_refused { "refused" } else { stage };
        let mut event = Self::new("request", format!("{} {outcome}", tag.kind()));
        event.add("from_qp", Value::Hex(route.from().into()));
        event.add("psn", Value::Hex(route.psn().into_bits().into()));
        if is_refused {
            event.add("reason", Value::Name(&String::from_utf8_lossy(bytes)));
            return event;
        }
        if tag.first() || tag.datagram() {
            event.add("length", Value::Number(remaining.into()));
        }
        if !bytes.is_empty() {
            event.add("payload", Value::Bytes(bytes));
        }
        event
    }

    fn add(&mut self, name: &'static str, value: Value<'_>) {
        self.fields.push(match value {
            Value::Number(number) => (name, Field::Number(number)),
            _ => (name, Field::Text(value.to_string())),
        });
    }
}

/// The event for a record, and the queue on whose track the event belongs.
fn decode(qps: &QpTable, writer: u64, record: Record<'_>) -> Option<(Queue, Event)> {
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
            let mut event = Event::wqe(words, qps.is_datagram(writer, info.qp()));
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
        Record::Arrival(arrival) => (Queue::Receive(arrival.route.to()), Event::arrival(arrival)),
        Record::Completion { cq, cqe } => {
            let mut event = Event::decoded("CQE", &cqe);
            // A CQE is recorded before its phase bit is set.
            event.fields.retain(|&(name, _)| name != "phase");
            if let Some(owner) = qps.owner(writer, &cqe) {
                event.add("qp", Value::Hex(owner.number().into()));
            }
            if cqe.control.status() != 0 {
                event.name += " (failed)";
            }
            (Queue::Completion(cq), event)
        }
    })
}

/// Bytes kept free for the event that marks a cut, and for the trailer.
const RESERVE: u64 = 512;

/// Writes as many of a recording's events as fit in `limit` bytes.
pub fn write<F: Format>(
    recording: &Recording,
    mut format: F,
    limit: u64,
    file: &mut impl Write,
) -> io::Result<TraceSummary> {
    let records = recording.records();
    let mut flow_points = flows::find(&records).into_iter().peekable();
    let (mut qps, mut devices) = (QpTable::default(), HashMap::<u64, DeviceInfo>::new());
    let (mut processes, mut tracks) = (HashSet::new(), HashMap::new());
    let (lost_at, error) = recording.stopped().unzip();
    let (mut events, mut bytes, mut cut) = (0, F::HEADER.len() as u64, lost_at);
    let (mut out, mut last_track) = (Vec::new(), None);
    file.write_all(F::HEADER.as_bytes())?;
    for (index, raw) in records.iter().enumerate() {
        let Some(record) = Record::parse(raw) else { continue };
        if let Record::Qp { info, handle } = record {
            qps.add(raw.writer, info, handle);
        } else if let Record::Device { info, program, .. } = record {
            devices.insert(raw.writer, info);
            if processes.insert(info.process()) {
                let rank = info.has_rank().then(|| format!(" (rank {})", info.rank()));
                let name = String::from_utf8_lossy(program) + rank.as_deref().unwrap_or("");
                format.process(&mut out, info.process(), &name);
            }
        }
        let track = decode(&qps, raw.writer, record).map(|(queue, mut event)| {
            let number = tracks.len() as u64 + 1;
            let track = *tracks.entry((raw.writer, queue)).or_insert_with(|| {
                let device = devices.get(&raw.writer).copied().unwrap_or_default();
                let track = Track { process: device.process(), number };
                let name = device_name(device.device().into());
                format.track(&mut out, track, &format!("{name} {queue}"));
                track
            });
            while let Some(point) = flow_points.next_if(|point| point.record == index) {
                match point.is_start {
                    true => event.flow_starts.push(point.flow),
                    false => event.flow_ends.push(point.flow),
                }
            }
            format.event(&mut out, track, raw.time, event);
            track
        });
        if bytes + out.len() as u64 + RESERVE > limit {
            cut = Some(raw.time);
            out.clear();
            break;
        }
        file.write_all(&out)?;
        bytes += out.len() as u64;
        events += u64::from(track.is_some());
        last_track = track.or(last_track);
        out.clear();
    }
    if let (Some(time), Some(track)) = (cut, last_track) {
        format.event(&mut out, track, time, Event::new("trace", "trace cut short".into()));
    }
    out.extend(F::TRAILER.as_bytes());
    file.write_all(&out).and_then(|()| file.flush())?;
    bytes += out.len() as u64;
    let error = error.flatten().filter(|_| cut == lost_at);
    Ok(TraceSummary { events, bytes, cut_after: cut.map(Duration::from_nanos), error })
}
