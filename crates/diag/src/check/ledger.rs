//! The objects that exist, where each was made, and the events that each is owed for.

use crate::check::findings::{Findings, Mistake, Severity};
use crate::check::stack::Stack;
use bnxt_re_backend::Key;
use bnxt_re_emulator::hooks::Object;
use std::collections::BTreeMap;

type EventCount = Box<dyn Fn() -> u32 + Send>;

struct Entry {
    object: Object,
    made: Stack,
    event_counts: Vec<EventCount>,
}

impl Entry {
    fn unacknowledged(&self) -> u32 {
        self.event_counts.iter().fold(0, |sum, count| sum.saturating_add(count()))
    }
}

#[derive(Default)]
pub struct Ledger(BTreeMap<Object, Entry>);

/// A window's key changes with each bind, but for its index.
fn lasting(object: Object) -> Object {
    match object {
        Object::Window(key) => Object::Window(Key(key.index() as u32)),
        other => other,
    }
}

fn events(count: u32) -> String {
    format!("{count} event{}", if count == 1 { "" } else { "s" })
}

impl Ledger {
    pub fn add(&mut self, object: Object, made: Stack) {
        self.0.insert(lasting(object), Entry { object, made, event_counts: Vec::new() });
    }

    pub fn remove(&mut self, object: Object) {
        self.0.remove(&lasting(object));
    }

    pub fn count_events(&mut self, object: Object, count: EventCount) {
        if let Some(entry) = self.0.get_mut(&object) {
            entry.event_counts.push(count);
        }
    }

    /// A message, and where the object that it is about was made.
    pub fn with_origin(&self, message: String, object: Object) -> (String, Vec<String>) {
        match self.0.get(&lasting(object)).map(|entry| entry.made.frames()) {
            Some(frames) if !frames.is_empty() => {
                (format!("{message}. The {} was made at:", object.noun_and_number().0), frames)
            }
            _ => (message, Vec::new()),
        }
    }

    pub fn report_stuck(&self, object: Object, findings: &mut Findings) {
        let owed = self.0.get(&object).map_or(0, Entry::unacknowledged);
        findings.add(Severity::Warning, Mistake::UnacknowledgedEvents, object, || {
            let message = format!(
                "destroying {object} waits for the acknowledgement of {}; acknowledge each event \
                 that is taken",
                events(owed)
            );
            (message, Stack::capture().frames())
        });
    }

    /// Reports all that is left, and forgets it.
    pub fn close(&mut self, when: &str, findings: &mut Findings) {
        let left: Vec<&Entry> = self.0.values().collect();
        for entry in &left {
            let (object, owed) = (entry.object, entry.unacknowledged());
            if owed != 0 {
                findings.add(Severity::Warning, Mistake::UnacknowledgedEvents, object, || {
                    let message = format!(
                        "{when} with {} of {object} taken and not acknowledged; destroying it \
                         would have hung",
                        events(owed)
                    );
                    self.with_origin(message, object)
                });
            }
        }
        let noun = |entry: &Entry| entry.object.noun_and_number().0;
        for alike in left.chunk_by(|a, b| noun(a) == noun(b)) {
            let object = alike[0].object;
            let others = match alike.len() - 1 {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            findings.add(Severity::Warning, Mistake::Leak, object, || {
                self.with_origin(format!("{when} with {object}{others} not destroyed"), object)
            });
        }
        self.0.clear();
    }
}
