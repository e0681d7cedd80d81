//! `bnxt-re decode`: the fields of a WQE, CQE or doorbell, from bytes as some tool printed them.

mod dump;
mod entries;
mod row;

use anyhow::{Context, Result, bail, ensure};
use bnxt_re::Profile;
use clap::{Args, ValueEnum};
use dump::Dump;
use entries::Entries;
use row::Order;
use std::io::{self, IsTerminal, Read, Write};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    /// A send or receive work queue entry: 32 bytes or more
    Wqe,
    /// A completion queue entry: 32 bytes
    Cqe,
    /// A doorbell: 8 bytes, or one number
    Doorbell,
}

#[derive(Args)]
pub struct Options {
    /// What the bytes are
    #[arg(ignore_case = true)]
    layout: Layout,
    /// Plain hex, or lines from a kernel log, gdb, xxd or hexdump -C [default: standard input]
    #[arg(value_name = "HEX")]
    text: Vec<String>,
    /// The sends are on a UD QP, which their bytes do not say
    #[arg(long)]
    ud: bool,
    /// The chip, thor or thor2, which says where each further WQE starts
    #[arg(long, value_parser = crate::arguments::profile)]
    profile: Option<Profile>,
    /// How to read groups of several bytes [default: as the tool that printed them means]
    #[arg(long, ignore_case = true)]
    order: Option<Order>,
}

impl Options {
    fn input(&self) -> Result<String> {
        if !self.text.is_empty() && self.text != ["-"] {
            let are_lines = self.text.iter().all(|argument| argument.contains(' '));
            return Ok(self.text.join(if are_lines { "\n" } else { " " }));
        }
        if io::stdin().is_terminal() {
            writeln!(io::stderr(), "Paste the bytes, then press Ctrl-D.")?;
        }
        let mut text = Vec::new();
        let mut input = io::stdin().take(dump::LIMIT as u64 + 1);
        input.read_to_end(&mut text).context("cannot read standard input")?;
        ensure!(text.len() <= dump::LIMIT, "the input is over {} MiB", dump::LIMIT >> 20);
        ensure!(!text.contains(&0), "the input is binary, not hex. Pass it through xxd");
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    fn entries(&self, bytes: &[u8]) -> Result<Entries> {
        match self.layout {
            Layout::Wqe => entries::wqes(bytes, self.profile, self.ud),
            Layout::Cqe => entries::cqes(bytes),
            Layout::Doorbell => entries::doorbells(bytes),
        }
    }

    /// The entries, and what the user should know of how the text was read.
    fn decode(&self, text: &str) -> Result<(Entries, Vec<String>)> {
        if let Some(word) = dump::lone_number(text)
            && self.layout == Layout::Doorbell
            && self.order != Some(Order::Bytes)
        {
            return Ok((self.entries(&word.to_le_bytes())?, Vec::new()));
        }
        let Dump { bytes, assumed, ignored, .. } = Dump::read(text, self.order)?;
        let (mut entries, mut notes) = (self.entries(&bytes)?, Vec::new());
        if let Some(mut order) = assumed {
            let other = if order == Order::Bytes { Order::Words } else { Order::Bytes };
            if !entries.are_valid()
                && let Ok(better) = self.entries(&Dump::read(text, Some(other))?.bytes)
                && better.are_valid()
            {
                (entries, order) = (better, other);
            }
            notes.push(String::from(match order {
                Order::Bytes => "Groups were read in memory order (see --order).",
                Order::Words => "Groups were read as little-endian words (see --order).",
            }));
        }
        if let [first, rest @ ..] = &ignored[..] {
            notes.push(match rest.len() {
                0 => format!("Line {first} is not part of the dump, and was left out."),
                more => format!(
                    "Line {first} and {more} more are not part of the dump, and were left out."
                ),
            });
        }
        Ok((entries, notes))
    }
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (Entries { list, note }, notes) = options.decode(&options.input()?)?;
    let mut out = io::BufWriter::new(out);
    for entry in &list {
        let gap = if entry.at == 0 { "" } else { "\n" };
        let place = if list.len() > 1 { format!(" at byte {}", entry.at) } else { String::new() };
        writeln!(out, "{gap}{}{place}", entry.title)?;
        let width = entry.fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        for (name, value) in &entry.fields {
            writeln!(out, "  {name:width$}  {value}")?;
        }
    }
    for (index, note) in note.iter().chain(&notes).enumerate() {
        writeln!(out, "{}{note}", if index == 0 { "\n" } else { "" })?;
    }
    out.flush()?;
    match list.iter().find_map(|entry| Some((entry, entry.defect.as_ref()?))) {
        Some((entry, defect)) => {
            bail!("the {} at byte {} is not valid: {defect}", entry.title, entry.at)
        }
        None => Ok(()),
    }
}
