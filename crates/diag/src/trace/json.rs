//! Chrome's JSON trace events, one to a line. Perfetto opens these too, and so do scripts.

use crate::trace::timeline::{Event, Field, Format, Track};
use std::fmt;

#[derive(Default)]
pub struct Json {
    has_begun: bool,
}

/// Tracks pose as threads, so their numbers must be above those of all processes.
const FIRST_THREAD: u64 = 10_000_000;

struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("\"")?;
        self.0.chars().try_for_each(|letter| match letter {
            '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", u32::from(letter)),
            _ => fmt::Write::write_char(f, letter),
        })?;
        f.write_str("\"")
    }
}

impl Json {
    fn object(&mut self, out: &mut Vec<u8>, members: fmt::Arguments<'_>) {
        let comma = if std::mem::replace(&mut self.has_begun, true) { "," } else { "" };
        out.extend(format!("{comma}\n{{{members}}}").as_bytes());
    }

    fn name(&mut self, out: &mut Vec<u8>, what: &str, place: &str, name: &str) {
        let name = Quoted(name);
        self.object(
            out,
            format_args!(r#""ph":"M","name":"{what}_name",{place},"args":{{"name":{name}}}"#),
        );
    }
}

fn place(track: Track) -> String {
    format!(r#""pid":{},"tid":{}"#, track.process, FIRST_THREAD + track.number)
}

impl Format for Json {
    fn frame(&self) -> (&'static str, &'static str) {
        (r#"{"displayTimeUnit":"ns","traceEvents":["#, "\n]}\n")
    }

    fn process(&mut self, out: &mut Vec<u8>, process: u32, name: &str) {
        self.name(out, "process", &format!(r#""pid":{process}"#), name);
    }

    fn track(&mut self, out: &mut Vec<u8>, track: Track, name: &str) {
        self.name(out, "thread", &place(track), name);
    }

    fn event(&mut self, out: &mut Vec<u8>, track: Track, time: u64, event: &Event) {
        let at = format!(r#"{},"ts":{}.{:03}"#, place(track), time / 1000, time % 1000);
        let member = |(name, value): &(_, Field)| match value {
            Field::Number(number) => format!(r#""{name}":{number}"#),
            Field::Text(text) => format!(r#""{name}":{}"#, Quoted(text)),
        };
        let fields = event.fields.iter().map(member).collect::<Vec<_>>().join(",");
        let title = format_args!(r#""cat":"{}","name":{}"#, event.category, Quoted(&event.name));
        // An arrow binds to the slice that encloses it, so each event lasts a nanosecond.
        self.object(out, format_args!(r#""ph":"X",{title},{at},"dur":0.001,"args":{{{fields}}}"#));
        for (phase, arrows) in [(r#""s""#, &event.leaving), (r#""f","bp":"e""#, &event.arriving)] {
            for id in arrows {
                self.object(
                    out,
                    format_args!(r#""ph":{phase},"cat":"post","name":"post","id":{id},{at}"#),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_programs_name_stays_text() {
        let name = "a\"b\\c\n\u{1}é";
        assert_eq!(super::Quoted(name).to_string(), r#""a\u0022b\u005cc\u000a\u0001é""#);
    }
}
