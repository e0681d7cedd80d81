//! A set of rules, from a file or from one line.

use crate::faults::rule::{Mistake, Rule, Setting};
use crate::faults::words;
use std::fmt;
use std::str::FromStr;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub const MOST_RULES: usize = 256;
/// The rules must fit in an environment variable.
const MOST_RULE_BYTES: usize = 256;

/// Faults for a device to inject. `docs/faults.md` has the rules.
///
/// It parses from, and prints as, one line in which `;` ends each rule:
///
/// ```
/// use bnxt_re::{Device, Request, Status};
///
/// let device = Device::private()?;
/// device.inject(&"on=send nth=1 status=retry_exc_err".parse()?)?;
/// let (mut a, _b) = device.alloc_pd()?.connected_pair()?;
/// a.post_send(Request::send(b"lost"))?;
/// let sent = a.send_cq().wait(std::time::Duration::from_secs(5))?;
/// assert_eq!(sent.status(), Status::RetriesExceeded);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Faults {
    /// What decides each `probability`. With none, it is 0.
    pub seed: Option<u64>,
    /// With this seed, the device is as awkward as the specification allows.
    pub chaos: Option<u64>,
    pub(super) rules: Vec<Rule>,
}

/// A mistake in a rule.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{reason}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct FaultError {
    line: Option<usize>,
    reason: String,
}

impl fmt::Debug for FaultError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Mistake> for FaultError {
    fn from((line, reason): Mistake) -> Self {
        Self { line, reason }
    }
}

/// What a file has at its top.
#[derive(Clone, Copy)]
enum Top {
    Seed,
    Chaos,
    Fault,
}

const TOP: [(&str, Top); 3] = [("seed", Top::Seed), ("chaos", Top::Chaos), ("fault", Top::Fault)];

/// A value as it would be typed on one line.
fn plain(value: &Spanned<DeValue<'_>>, file: &str) -> String {
    match value.get_ref() {
        DeValue::String(text) => text.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| plain(item, file)).collect::<Vec<_>>().join(",")
        }
        _ => file[value.span()].to_owned(),
    }
}

impl Faults {
    /// The most bytes of text that are read.
    pub const MOST_BYTES: usize = 256 << 10;

    /// Reads the text of a TOML file.
    pub fn from_toml(file: &str) -> Result<Self, FaultError> {
        check_size(file)?;
        let breaks: Vec<_> = file.match_indices('\n').map(|(at, _)| at).collect();
        let line_at = |at: usize| Some(1 + breaks.partition_point(|&end| end < at));
        let table = DeTable::parse(file).map_err(|error| {
            let line = error.span().and_then(|span| line_at(span.start));
            (line, format!("this is not TOML: {}", error.message()))
        })?;
        let mut faults = Self::default();
        for (key, value) in table.get_ref() {
            let line = line_at(key.span().start);
            let top = words::choose("a key of a fault file", key.get_ref(), TOP);
            let rules = match (top.map_err(|reason| (line, reason))?, value.get_ref()) {
                (Top::Fault, DeValue::Array(rules)) => &rules[..],
                (Top::Fault, _) => std::slice::from_ref(value),
                (top, _) => faults.set_seed(top, &plain(value, file), line).map(|()| &[])?,
            };
            for rule in rules {
                let line = line_at(rule.span().start);
                let lack = (line, "a fault is a table, under `[[fault]]`".to_owned());
                let mut settings: Vec<_> = rule.get_ref().as_table().ok_or(lack)?.iter().collect();
                settings.sort_by_key(|(key, _)| key.span().start);
                let settings = settings.into_iter().map(|(key, value)| Setting {
                    key: key.get_ref().to_string(),
                    value: plain(value, file),
                    line: line_at(key.span().start),
                });
                faults.add(Rule::new(&settings.collect::<Vec<_>>(), line)?, line)?;
            }
        }
        Ok(faults)
    }

    fn set_seed(&mut self, top: Top, value: &str, line: Option<usize>) -> Result<(), Mistake> {
        let seed = if matches!(top, Top::Seed) { &mut self.seed } else { &mut self.chaos };
        *seed = Some(words::number(value).map_err(|reason| (line, reason))?);
        Ok(())
    }

    fn add(&mut self, rule: Rule, line: Option<usize>) -> Result<(), Mistake> {
        if self.rules.len() == MOST_RULES || rule.text.len() > MOST_RULE_BYTES {
            let limit = format!("the limit is {MOST_RULES} rules of {MOST_RULE_BYTES} bytes");
            return Err((line, limit));
        }
        self.rules.push(rule);
        Ok(())
    }

    /// Adds another set's rules after these. Its seeds, if it has any, replace these.
    pub fn extend(&mut self, more: Self) -> Result<(), FaultError> {
        (self.seed, self.chaos) = (more.seed.or(self.seed), more.chaos.or(self.chaos));
        Ok(more.rules.into_iter().try_for_each(|rule| self.add(rule, None))?)
    }

    /// Each rule, as one line. Messages number them from 1.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &str> {
        self.rules.iter().map(|rule| rule.text.as_str())
    }

    /// Whether it would do nothing.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.chaos.is_none()
    }
}

fn check_size(text: &str) -> Result<(), Mistake> {
    match text.len() <= Faults::MOST_BYTES {
        true => Ok(()),
        false => Err((None, format!("the limit is {} KiB", Faults::MOST_BYTES >> 10))),
    }
}

/// The settings of one rule. A value runs on to the word before the next `=`.
fn settings_of(rule: &str) -> Result<Vec<Setting>, Mistake> {
    let is_gap = |it: char| it.is_whitespace() || it == ',';
    let mut pieces = rule.split('=').map(str::trim).peekable();
    let (mut key, mut settings) = (pieces.next().unwrap_or_default(), Vec::new());
    while let Some(piece) = pieces.next() {
        let split = pieces.peek().and_then(|_| piece.rsplit_once(is_gap));
        let (value, next) = split.unwrap_or((piece, ""));
        let value = value.trim_matches(is_gap).replace(['"', '\'', '[', ']'], "");
        settings.push(Setting { key: std::mem::replace(&mut key, next).into(), value, line: None });
    }
    match key {
        "" => Ok(settings),
        _ => Err((None, format!("{key:?} is not like \"on=send nth=3 status=rem_op_err\""))),
    }
}

impl FromStr for Faults {
    type Err = FaultError;

    fn from_str(line: &str) -> Result<Self, FaultError> {
        check_size(line)?;
        let mut faults = Self::default();
        for rule in line.split(';') {
            let mut settings = Vec::new();
            for setting in settings_of(rule)? {
                match words::choose("", &setting.key, TOP) {
                    Ok(top @ (Top::Seed | Top::Chaos)) => {
                        faults.set_seed(top, &setting.value, None)?;
                    }
                    _ => settings.push(setting),
                }
            }
            if !settings.is_empty() {
                faults.add(Rule::new(&settings, None)?, None)?;
            }
        }
        Ok(faults)
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seeds = [("seed", self.seed), ("chaos", self.chaos)];
        let seeds = seeds.into_iter().filter_map(|(key, seed)| Some(format!("{key}={}", seed?)));
        f.write_str(&seeds.chain(self.rules().map(Into::into)).collect::<Vec<_>>().join("; "))
    }
}
