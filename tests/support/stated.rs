//! The table of `docs/reference/limits.md`.
#![allow(dead_code)] // No test binary uses all of it.

use bnxt_re::Profile;

pub struct Row {
    pub what: &'static str,
    thor: &'static str,
    thor2: &'static str,
    /// The names of its fields, or nothing.
    pub rust: &'static str,
    pub verbs: &'static str,
}

impl Row {
    pub fn limit(&self, profile: Profile) -> u64 {
        let is_special = profile == Profile::Thor2 && !self.thor2.is_empty();
        let text = if is_special { self.thor2 } else { self.thor };
        let (number, unit) = text.split_once(' ').unwrap_or((text, ""));
        let power = ["", "KiB", "MiB", "GiB", "TiB"].iter().position(|&it| it == unit).unwrap();
        number.replace(',', "").parse::<u64>().unwrap() << (10 * power)
    }
}

pub fn rows() -> impl Iterator<Item = Row> {
    let lines = include_str!("../../docs/reference/limits.md").lines();
    let table = lines.skip_while(|line| !line.starts_with('|')).take_while(|line| !line.is_empty());
    table.skip(2).map(|line| {
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim().trim_matches('`')).collect();
        Row { what: cells[2], thor: cells[3], thor2: cells[4], rust: cells[5], verbs: cells[6] }
    })
}

/// The limit in the row whose description starts so, or that has this name in Rust.
#[track_caller]
pub fn stated(what: &str) -> usize {
    let row = rows().find(|row| row.what.starts_with(what) || row.rust == what);
    row.expect("the table has it").limit(Profile::Thor) as usize
}
