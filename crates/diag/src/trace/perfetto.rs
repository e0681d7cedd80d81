//! Perfetto's own format: `TracePacket`s in protobuf, with the field numbers of its schema.

use crate::trace::timeline::{Event, Field, Format, Track};

pub struct Perfetto;

struct Message<'a>(&'a mut Vec<u8>);

impl Message<'_> {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn number(&mut self, field: u64, value: u64) {
        self.varint(field << 3);
        self.varint(value);
    }

    fn fixed(&mut self, field: u64, value: u64) {
        self.varint(field << 3 | 1);
        self.0.extend(value.to_le_bytes());
    }

    fn text(&mut self, field: u64, text: &str) {
        self.nested(field, |inner| inner.0.extend(text.as_bytes()));
    }

    fn nested(&mut self, field: u64, fill: impl FnOnce(&mut Self)) {
        self.varint(field << 3 | 2);
        let start = self.0.len();
        fill(self);
        let end = self.0.len();
        // The length goes in front, and its own size is known only now.
        self.varint((end - start) as u64);
        let digits = self.0.len() - end;
        self.0[start..].rotate_right(digits);
    }
}

fn packet(out: &mut Vec<u8>, time: Option<u64>, fill: impl FnOnce(&mut Message<'_>)) {
    const PACKET: u64 = 1;
    const TIMESTAMP: u64 = 8;
    const SEQUENCE: u64 = 10;
    Message(out).nested(PACKET, |packet| {
        time.into_iter().for_each(|time| packet.number(TIMESTAMP, time));
        packet.number(SEQUENCE, 1);
        fill(packet);
    });
}

fn descriptor(out: &mut Vec<u8>, uuid: u64, fill: impl FnOnce(&mut Message<'_>)) {
    const TRACK_DESCRIPTOR: u64 = 60;
    const UUID: u64 = 1;
    packet(out, None, |packet| {
        packet.nested(TRACK_DESCRIPTOR, |track| {
            track.number(UUID, uuid);
            fill(track);
        });
    });
}

fn process_uuid(process: u32) -> u64 {
    u64::from(process) << 32
}

impl Format for Perfetto {
    fn frame(&self) -> (&'static str, &'static str) {
        ("", "")
    }

    fn process(&mut self, out: &mut Vec<u8>, process: u32, name: &str) {
        const PROCESS: u64 = 3;
        const PID: u64 = 1;
        const PROCESS_NAME: u64 = 6;
        descriptor(out, process_uuid(process), |track| {
            track.nested(PROCESS, |inner| {
                inner.number(PID, process.into());
                inner.text(PROCESS_NAME, name);
            });
        });
    }

    fn track(&mut self, out: &mut Vec<u8>, track: Track, name: &str) {
        const NAME: u64 = 2;
        const PARENT: u64 = 5;
        descriptor(out, track.number, |inner| {
            inner.text(NAME, name);
            inner.number(PARENT, process_uuid(track.process));
        });
    }

    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: &Event) {
        const TRACK_EVENT: u64 = 11;
        packet(out, Some(time), |packet| {
            packet.nested(TRACK_EVENT, |inner| track_event(inner, track, event));
        });
    }
}

fn track_event(message: &mut Message<'_>, track: Track, event: &Event) {
    const ANNOTATION: u64 = 4;
    const TYPE: u64 = 9;
    const INSTANT: u64 = 3;
    const TRACK: u64 = 11;
    const CATEGORY: u64 = 22;
    const NAME: u64 = 23;
    const FLOW: u64 = 47;
    const TERMINATING_FLOW: u64 = 48;
    for (name, value) in &event.fields {
        message.nested(ANNOTATION, |inner| annotation(inner, name, value));
    }
    message.number(TYPE, INSTANT);
    message.number(TRACK, track.number);
    message.text(CATEGORY, event.category);
    message.text(NAME, &event.name);
    event.leaving.iter().for_each(|&arrow| message.fixed(FLOW, arrow));
    event.arriving.iter().for_each(|&arrow| message.fixed(TERMINATING_FLOW, arrow));
}

fn annotation(message: &mut Message<'_>, name: &str, value: &Field) {
    const UNSIGNED: u64 = 3;
    const STRING: u64 = 6;
    const NAME: u64 = 10;
    match value {
        Field::Number(number) => message.number(UNSIGNED, *number),
        Field::Text(text) => message.text(STRING, text),
    }
    message.text(NAME, name);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes are what Google's protobuf library makes of the same packets.
    #[test]
    fn packets_follow_the_schema() {
        let (mut out, track) = (Vec::new(), Track { process: 311, number: 2 });
        Perfetto.process(&mut out, 311, "a");
        Perfetto.track(&mut out, track, "CQ");
        let fields = vec![("n", Field::Number(300)), ("t", Field::Text("x".repeat(200)))];
        let event =
            Event { category: "c", name: "e".into(), fields, leaving: vec![1], arriving: vec![2] };
        Perfetto.event(&mut out, track, 1000, &event);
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
