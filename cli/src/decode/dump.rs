//! Getting the bytes back from what a log, a debugger or a dump tool printed.

use super::row::{self, Order, Row};
use anyhow::{Result, anyhow, bail, ensure};

/// The most text that is read, and the most bytes that it may stand for.
pub const LIMIT: usize = 16 << 20;

#[derive(Default)]
pub struct Dump {
    pub bytes: Vec<u8>,
    /// The order that was assumed, where the text allows either.
    pub assumed: Option<Order>,
    /// The numbers of the lines that were taken for other messages in a log.
    pub ignored: Vec<usize>,
    /// The offset of the next byte, where rows have offsets.
    next: Option<u64>,
    last_row: usize,
    /// Whether a `*` has said that the last row repeats up to the next offset.
    repeats: bool,
}

fn is_command(line: &str) -> bool {
    ["(gdb)", "(lldb)", "$ ", "#"].iter().any(|prompt| line.starts_with(prompt))
}

/// The lines that should hold bytes, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let all = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    all.filter(|(_, line)| !line.is_empty() && !is_command(line))
}

/// The value of a text that is one `0x` number, with or without its leading zeros.
pub fn lone_number(text: &str) -> Option<u64> {
    let [(_, line)] = lines(text).collect::<Vec<_>>()[..] else { return None };
    match Row::parse(line).ok().filter(|row| row.offset.is_none())?.groups[..] {
        [group] if group.to_lowercase().starts_with("0x") => row::number(group),
        _ => None,
    }
}

impl Dump {
    pub fn read(text: &str, order: Option<Order>) -> Result<Self> {
        let mut dump = Self::default();
        let has_addresses =
            lines(text).any(|(_, line)| line.contains(':') && row::has_address(line));
        for (number, line) in lines(text) {
            if has_addresses && line != "*" && !row::has_address(line) && Row::parse(line).is_err()
            {
                dump.ignored.push(number);
            } else {
                dump.add(line, order).map_err(|error| anyhow!("line {number}: {error}"))?;
            }
        }
        ensure!(!dump.repeats, "the dump ends with `*`, so its length is unknown");
        ensure!(!dump.bytes.is_empty(), "there are no bytes in the input");
        Ok(dump)
    }

    fn add(&mut self, line: &str, order: Option<Order>) -> Result<()> {
        if line == "*" {
            self.repeats = true;
            return Ok(());
        }
        // `hexdump -C` ends with an offset alone.
        if let Some(end) = row::number(line).filter(|_| line.len() == 8 && self.next.is_some()) {
            return self.move_to(end);
        }
        let row = Row::parse(line).map_err(anyhow::Error::msg)?;
        let (usual, is_open) = row.order();
        if is_open && order.is_none() {
            self.assumed = Some(usual);
        }
        let bytes = row.bytes(order.unwrap_or(usual)).map_err(anyhow::Error::msg)?;
        if let Some(offset) = row.offset {
            self.move_to(offset)?;
        }
        self.next = row.offset.map(|offset| offset.wrapping_add(bytes.len() as u64));
        self.last_row = bytes.len();
        self.bytes.extend(bytes);
        Ok(())
    }

    fn move_to(&mut self, offset: u64) -> Result<()> {
        let repeats = std::mem::take(&mut self.repeats);
        // Offset zero begins another dump.
        let Some(next) = self.next.filter(|&next| next != offset && offset != 0) else {
            return Ok(());
        };
        let gap = offset.wrapping_sub(next) as usize;
        if !repeats || offset < next || !gap.is_multiple_of(self.last_row) {
            bail!(
                "it is at {offset:#x}, but the line before ends at {next:#x}. Is a line missing?"
            );
        }
        ensure!(
            gap <= LIMIT.saturating_sub(self.bytes.len()),
            "the dump is over {} MiB",
            LIMIT >> 20
        );
        let row = self.bytes[self.bytes.len() - self.last_row..].repeat(gap / self.last_row);
        self.bytes.extend(row);
        Ok(())
    }
}
