//! Chrome's JSON trace event format, with one event per line. Perfetto opens this format too.

use super::timeline::{Event, Field, Format, Track};
use serde::{Serialize, Serializer};

/// Tracks are shown as threads, so their thread ids must lie above every PID.
const FIRST_THREAD: u64 = 10_000_000;
/// The name and the category of every flow.
const FLOW: &str = "post";

/// An element of `traceEvents`. Times are in microseconds.
#[derive(Serialize)]
#[serde(tag = "ph")]
enum TraceEvent<'a> {
    #[serde(rename = "M")]
    ProcessName { name: &'a str, pid: u32, args: Args<'a> },
    #[serde(rename = "M")]
    ThreadName { name: &'a str, pid: u32, tid: u64, args: Args<'a> },
    #[serde(rename = "X")]
    Complete { cat: &'a str, name: &'a str, pid: u32, tid: u64, ts: f64, dur: f64, args: Args<'a> },
    #[serde(rename = "s")]
    FlowStart { cat: &'a str, name: &'a str, id: u64, pid: u32, tid: u64, ts: f64 },
    #[serde(rename = "f")]
    FlowEnd { bp: char, cat: &'a str, name: &'a str, id: u64, pid: u32, tid: u64, ts: f64 },
}

/// Serializes as an object that keeps the order of the fields.
struct Args<'a>(&'a [(&'a str, Field)]);

impl Serialize for Args<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

#[derive(Default)]
pub struct Json {
    needs_comma: bool,
}

impl Json {
    fn append(&mut self, out: &mut Vec<u8>, event: TraceEvent<'_>) {
        let separator = if std::mem::replace(&mut self.needs_comma, true) { ",\n" } else { "\n" };
        out.extend(separator.as_bytes());
        serde_json::to_writer(out, &event).expect("every key is a string");
    }
}

impl Format for Json {
    const HEADER: &str = r#"{"displayTimeUnit":"ns","traceEvents":["#;
    const TRAILER: &str = "\n]}\n";

    fn process(&mut self, out: &mut Vec<u8>, pid: u32, name: &str) {
        let args = Args(&[("name", Field::Text(name.into()))]);
        self.append(out, TraceEvent::ProcessName { name: "process_name", pid, args });
    }

    fn track(&mut self, out: &mut Vec<u8>, track: Track, name: &str) {
        let (pid, tid) = (track.process, FIRST_THREAD + track.number);
        let args = Args(&[("name", Field::Text(name.into()))]);
        self.append(out, TraceEvent::ThreadName { name: "thread_name", pid, tid, args });
    }

    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: Event) {
        let (pid, tid, ts) = (track.process, FIRST_THREAD + track.number, time as f64 / 1000.0);
        let (cat, name, args) = (event.category, &*event.name, Args(&event.fields));
        // A flow binds to the slice that encloses it, so each event lasts one nanosecond.
        self.append(out, TraceEvent::Complete { cat, name, pid, tid, ts, dur: 0.001, args });
        let (cat, name) = (FLOW, FLOW);
        for id in event.flow_starts {
            self.append(out, TraceEvent::FlowStart { cat, name, id, pid, tid, ts });
        }
        for id in event.flow_ends {
            self.append(out, TraceEvent::FlowEnd { bp: 'e', cat, name, id, pid, tid, ts });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_stays_text() {
        let (name, mut out) = ("a\"b\\c\n\u{1}é", Vec::new());
        Json::default().process(&mut out, 311, name);
        let event: serde_json::Value = serde_json::from_slice(&out).unwrap();
        assert_eq!(event["args"]["name"], name);
    }
}
