//! Choosing, from the journals of a whole run, the few explanations that say why it failed.

use super::storage::{Explanation, read_journals, template_hash};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

/// More would bury the failures.
const MOST_INCIDENTAL: usize = 6;

/// What a launcher prints after a run that went wrong.
#[derive(Debug)]
pub struct Summary {
    /// In the order in which they began, so a cause comes before its results.
    pub failures: Vec<Explanation>,
    /// Those that are [incidental](Explanation::is_incidental), and waits if anything has failed.
    pub incidental: Vec<Explanation>,
    /// How many others there are.
    pub left_out: usize,
}

impl Summary {
    /// At most `most` of the explanations that NICs, live or gone, have kept in `reports`.
    pub fn read(reports: &Path, most: usize) -> io::Result<Self> {
        Ok(Self::of(read_journals(reports)?, most))
    }

    fn of(mut all: Vec<Explanation>, most: usize) -> Self {
        let count = all.len();
        all.sort_by_key(|explanation| explanation.first);
        let has_failed = all.iter().any(|it| !(it.is_incidental || it.is_wait));
        let (mut incidental, failures): (Vec<_>, _) =
            all.into_iter().partition(|it| it.is_incidental || it.is_wait && has_failed);

        // The root cause is usually first, unless the program survived its early failures. So the
        // first and the last are kept.
        let mut failures = first_and_last_of_each_form(failures);
        if failures.len() > most {
            failures.drain(most.div_ceil(2)..failures.len() - most / 2);
        }

        let mut forms = HashSet::new();
        incidental.sort_by_key(|explanation| Reverse(explanation.last));
        incidental.retain(|explanation| forms.insert(template_hash(&explanation.sentence)));
        incidental.truncate(MOST_INCIDENTAL.min(most - failures.len()));
        incidental.sort_by_key(|explanation| explanation.first);
        Self { left_out: count - failures.len() - incidental.len(), failures, incidental }
    }
}

fn first_and_last_of_each_form(all: Vec<Explanation>) -> Vec<Explanation> {
    let mut ends = HashMap::new();
    for (at, explanation) in all.iter().enumerate() {
        ends.entry(template_hash(&explanation.sentence)).or_insert([at; 2])[1] = at;
    }
    let kept: HashSet<usize> = ends.into_values().flatten().collect();
    all.into_iter().enumerate().filter_map(|(at, it)| kept.contains(&at).then_some(it)).collect()
}
