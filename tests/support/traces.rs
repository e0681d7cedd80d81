//! Reading a JSON trace back.

use serde_json::Value;
use std::collections::HashMap;
use std::path::Path;

pub struct Timeline {
    pub events: Vec<Value>,
    /// Places in `events`.
    pub arrows: Vec<(usize, usize)>,
}

impl Timeline {
    pub fn read(path: &Path) -> Self {
        let file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let (mut events, mut arrows, mut tails) = (Vec::new(), Vec::new(), HashMap::new());
        for object in file["traceEvents"].as_array().unwrap() {
            match object["ph"].as_str().unwrap() {
                "X" => events.push(object.clone()),
                "s" => assert!(tails.insert(&object["id"], events.len() - 1).is_none()),
                "f" => arrows.push((tails[&object["id"]], events.len() - 1)),
                _ => {}
            }
        }
        assert!(events.is_sorted_by_key(|event| event["ts"].as_f64().unwrap()));
        Self { events, arrows }
    }

    /// The fields of each event of that name.
    pub fn named(&self, name: &str) -> Vec<&Value> {
        let events = self.events.iter().filter(|event| event["name"] == name);
        events.map(|event| &event["args"]).collect()
    }

    /// Both ends of each arrow between events of those names.
    pub fn between(&self, from: &str, to: &str) -> Vec<(&Value, &Value)> {
        let ends = self.arrows.iter().map(|&(from, to)| (&self.events[from], &self.events[to]));
        ends.filter(|(tail, head)| tail["name"] == from && head["name"] == to).collect()
    }
}
