//! Perfetto's protobuf format. The messages are the subset of `perfetto_trace.proto` that is used.

use super::timeline::{Event, Field, Format, Track};
use prost::Message;

/// `TrackEvent.Type.TYPE_INSTANT`.
const TYPE_INSTANT: u32 = 3;

/// Concatenated `Trace` messages decode as one, so each packet is written as a `Trace` of its own.
#[derive(Message)]
struct Trace {
    #[prost(message, required, tag = 1)]
    packet: TracePacket,
}

#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = 8)]
    timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = 11)]
    track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = 60)]
    track_descriptor: Option<TrackDescriptor>,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, required, tag = 1)]
    uuid: u64,
    #[prost(string, optional, tag = 2)]
    name: Option<String>,
    #[prost(message, optional, tag = 3)]
    process: Option<ProcessDescriptor>,
    #[prost(uint64, optional, tag = 5)]
    parent_uuid: Option<u64>,
}

#[derive(Message)]
struct ProcessDescriptor {
    #[prost(uint32, required, tag = 1)]
    pid: u32,
    #[prost(string, required, tag = 6)]
    process_name: String,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(message, repeated, tag = 4)]
    debug_annotations: Vec<DebugAnnotation>,
    #[prost(uint32, tag = 9)]
    r#type: u32,
    #[prost(uint64, tag = 11)]
    track_uuid: u64,
    #[prost(string, tag = 22)]
    category: String,
    #[prost(string, tag = 23)]
    name: String,
    #[prost(fixed64, repeated, packed = "false", tag = 47)]
    flow_ids: Vec<u64>,
    #[prost(fixed64, repeated, packed = "false", tag = 48)]
    terminating_flow_ids: Vec<u64>,
}

#[derive(Message)]
struct DebugAnnotation {
    #[prost(uint64, optional, tag = 3)]
    uint_value: Option<u64>,
    #[prost(string, optional, tag = 6)]
    string_value: Option<String>,
    #[prost(string, tag = 10)]
    name: String,
}

fn append(out: &mut Vec<u8>, packet: TracePacket) {
    let packet = TracePacket { trusted_packet_sequence_id: 1, ..packet };
    Trace { packet }.encode(out).expect("a vector grows as needed");
}

fn append_descriptor(out: &mut Vec<u8>, descriptor: TrackDescriptor) {
    append(out, TracePacket { track_descriptor: Some(descriptor), ..Default::default() });
}

/// A queue's track has its number as its UUID, so the UUIDs of processes lie above those numbers.
fn process_uuid(pid: u32) -> u64 {
    u64::from(pid) << 32
}

pub struct Perfetto;

impl Format for Perfetto {
    fn process(&mut self, out: &mut Vec<u8>, pid: u32, name: &str) {
        let process = Some(ProcessDescriptor { pid, process_name: name.into() });
        let uuid = process_uuid(pid);
        append_descriptor(out, TrackDescriptor { uuid, process, ..Default::default() });
    }

    fn track(&mut self, out: &mut Vec<u8>, Track { process, number: uuid }: Track, name: &str) {
        let (name, parent_uuid) = (Some(name.into()), Some(process_uuid(process)));
        append_descriptor(out, TrackDescriptor { uuid, name, parent_uuid, process: None });
    }

    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: Event) {
        let annotation = |(name, value): (&str, Field)| {
            let (uint_value, string_value) = match value {
                Field::Number(number) => (Some(number), None),
                Field::Text(text) => (None, Some(text)),
            };
            DebugAnnotation { uint_value, string_value, name: name.into() }
        };
        let track_event = Some(TrackEvent {
            debug_annotations: event.fields.into_iter().map(annotation).collect(),
            r#type: TYPE_INSTANT,
            track_uuid: track.number,
            category: event.category.into(),
            name: event.name,
            flow_ids: event.flow_starts,
            terminating_flow_ids: event.flow_ends,
        });
        append(out, TracePacket { timestamp: Some(time), track_event, ..Default::default() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes come from Google's protobuf library.
    #[test]
    fn packets_follow_the_schema() {
        let (mut out, track) = (Vec::new(), Track { process: 311, number: 2 });
        Perfetto.process(&mut out, 311, "a");
        Perfetto.track(&mut out, track, "CQ");
        let fields = vec![("n", Field::Number(300)), ("t", Field::Text("x".repeat(200)))];
        let event = Event {
            category: "c",
            name: "e".into(),
            fields,
            flow_starts: vec![1],
            flow_ends: vec![2],
        };
        Perfetto.event(&mut out, track, 1000, event);
        assert_eq!(
            hex::encode(out).replace(&"78".repeat(200), "."),
            concat!(
                "0a145001e2030f0880808080f0261a0608b7023201610a125001e2030d0802120243512880808080f026",
                "0a810240e80750015af901220618ac0252016e22ce0132c801.52017448035802b2010163ba010165",
                "f902010000000000000081030200000000000000"
            )
        );
    }
}
