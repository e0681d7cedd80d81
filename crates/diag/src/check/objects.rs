//! The live objects, each with the backtrace of its creation and its unacknowledged events.

use bnxt_re_backend::Key;
use bnxt_re_emulator::hooks::Object;
use bnxt_re_os::CallStack;
use std::collections::BTreeMap;

type EventCounter = Box<dyn Fn() -> u32 + Send>;

struct LiveObject {
    object: Object,
    created_at: CallStack,
    event_counters: Vec<EventCounter>,
}

#[derive(Default)]
pub struct Objects(BTreeMap<Object, LiveObject>);

/// A window's rkey changes at each bind, so only the rkey's index identifies the window.
fn stable_id(object: Object) -> Object {
    match object {
        Object::Window(key) => Object::Window(Key(key.index() as u32)),
        other => other,
    }
}

impl Objects {
    pub fn add(&mut self, object: Object, created_at: CallStack) {
        self.0.insert(stable_id(object), LiveObject { object, created_at, event_counters: vec![] });
    }

    pub fn remove(&mut self, object: Object) {
        self.0.remove(&stable_id(object));
    }

    /// All objects, sorted by type.
    pub fn all(&self) -> Vec<Object> {
        self.0.values().map(|live| live.object).collect()
    }

    pub fn created_at(&self, object: Object) -> Option<&CallStack> {
        self.0.get(&stable_id(object)).map(|live| &live.created_at)
    }

    pub fn add_event_counter(&mut self, object: Object, counter: EventCounter) {
        self.0.entry(object).and_modify(|live| live.event_counters.push(counter));
    }

    pub fn unacknowledged_events(&self, object: Object) -> u32 {
        let counters = self.0.get(&object).into_iter().flat_map(|live| &live.event_counters);
        counters.fold(0, |sum, counter| sum.saturating_add(counter()))
    }
}
