//! A set of fault rules, parsed from a TOML file or from one line.

use super::rule::{FaultError, Frequency, Rule, Setting};
use super::values;
use bnxt_re_backend::RuleNumber;
use std::fmt;
use std::str::FromStr;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub const MAX_RULES: usize = 256;
/// The rules must fit in an environment variable.
const MAX_RULE_BYTES: usize = 256;

/// Faults for a device to inject. `docs/guide/faults.md` describes the rules.
///
/// `FromStr` and `Display` use a one-line syntax, in which `;` separates the rules:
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
    /// The seed for every `probability`. The default is 0.
    pub seed: Option<u64>,
    /// The seed for chaos mode, which makes timing as adverse as the specification allows.
    pub chaos: Option<u64>,
    pub(super) rules: Vec<Rule>,
}

/// A top-level key of a fault file.
enum TopKey {
    Seed,
    Chaos,
    Fault,
}

const TOP_KEYS: [(&str, TopKey); 3] =
    [("seed", TopKey::Seed), ("chaos", TopKey::Chaos), ("fault", TopKey::Fault)];

/// Converts a TOML value to the one-line syntax.
fn to_text(value: &Spanned<DeValue<'_>>, file: &str) -> String {
    match value.get_ref() {
        DeValue::String(text) => text.to_string(),
        DeValue::Array(items) => {
            items.iter().map(|item| to_text(item, file)).collect::<Vec<_>>().join(",")
        }
        _ => file[value.span()].to_owned(),
    }
}

impl Faults {
    /// The size limit of a fault file or line, in bytes.
    pub const MOST_BYTES: usize = 256 << 10;

    /// Parses the text of a TOML file.
    pub fn from_toml(file: &str) -> Result<Self, FaultError> {
        check_size(file)?;
        let breaks: Vec<_> = file.match_indices('\n').map(|(at, _)| at).collect();
        let line_at = |at: usize| Some(1 + breaks.partition_point(|&end| end < at));
        let table = DeTable::parse(file).map_err(|error| {
            let line = error.span().and_then(|span| line_at(span.start));
            FaultError::new(line, format!("this is not TOML: {}", error.message()))
        })?;
        let mut faults = Self::default();
        for (key, value) in table.get_ref() {
            let line = line_at(key.span().start);
            let error = |reason| FaultError::new(line, reason);
            let seed = || values::number(&to_text(value, file)).map(Some).map_err(error);
            let key = values::keyword("a key of a fault file", key.get_ref(), TOP_KEYS);
            let mut rules: &[_] = &[];
            match (key.map_err(error)?, value.get_ref()) {
                (TopKey::Seed, _) => faults.seed = seed()?,
                (TopKey::Chaos, _) => faults.chaos = seed()?,
                (TopKey::Fault, DeValue::Array(array)) => rules = array,
                (TopKey::Fault, _) => rules = std::slice::from_ref(value),
            }
            for rule in rules {
                let line = line_at(rule.span().start);
                let error = FaultError::new(line, "a fault is a table, under `[[fault]]`");
                let mut settings: Vec<_> = rule.get_ref().as_table().ok_or(error)?.iter().collect();
                settings.sort_by_key(|(key, _)| key.span().start);
                let settings = settings.into_iter().map(|(key, value)| Setting {
                    key: key.get_ref().to_string(),
                    value: to_text(value, file),
                    line: line_at(key.span().start),
                });
                let settings: Vec<_> = settings.collect();
                faults.add(Rule::new(&settings, faults.next_number(), line)?, line)?;
            }
        }
        Ok(faults)
    }

    fn next_number(&self) -> RuleNumber {
        RuleNumber(self.rules.last().map_or(0, |rule| rule.number.0) + 1)
    }

    fn add(&mut self, rule: Rule, line: Option<usize>) -> Result<(), FaultError> {
        if self.rules.len() == MAX_RULES || rule.text.len() > MAX_RULE_BYTES {
            let limit = format!("the limit is {MAX_RULES} rules of {MAX_RULE_BYTES} bytes");
            return Err(FaultError::new(line, limit));
        }
        self.rules.push(rule);
        Ok(())
    }

    /// Appends the rules of `more`. Any seeds in `more` replace the current seeds.
    pub fn extend(&mut self, more: Self) -> Result<(), FaultError> {
        (self.seed, self.chaos) = (more.seed.or(self.seed), more.chaos.or(self.chaos));
        more.rules
            .into_iter()
            .try_for_each(|rule| self.add(Rule { number: self.next_number(), ..rule }, None))
    }

    /// Each rule in the one-line syntax. Messages number the rules from 1.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &str> {
        self.rules.iter().map(|rule| rule.text.as_str())
    }

    /// As [`Self::rules`], with the numbers.
    #[doc(hidden)]
    pub fn numbered_rules(&self) -> impl Iterator<Item = (RuleNumber, &str)> {
        self.rules.iter().map(|rule| (rule.number, rule.text.as_str()))
    }

    /// Whether any rule has a probability, and so depends on the seed.
    pub fn has_random_rule(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.frequency, Frequency::Probability(_)))
    }

    /// Whether there are no rules and chaos mode is off.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.chaos.is_none()
    }
}

fn check_size(text: &str) -> Result<(), FaultError> {
    match text.len() <= Faults::MOST_BYTES {
        true => Ok(()),
        false => {
            Err(FaultError::new(None, format!("the limit is {} KiB", Faults::MOST_BYTES >> 10)))
        }
    }
}

/// Splits one rule into settings. A value extends up to the key before the next `=`.
fn split_settings(rule: &str) -> Result<Vec<Setting>, FaultError> {
    let is_separator = |it: char| it.is_whitespace() || it == ',';
    let mut pieces = rule.split('=').map(str::trim).peekable();
    let (mut key, mut settings) = (pieces.next().unwrap_or_default(), Vec::new());
    while let Some(piece) = pieces.next() {
        let split = pieces.peek().and_then(|_| piece.rsplit_once(is_separator));
        let (value, next) = split.unwrap_or((piece, ""));
        let value = value.trim_matches(is_separator).replace(['"', '\'', '[', ']'], "");
        settings.push(Setting { key: std::mem::replace(&mut key, next).into(), value, line: None });
    }
    let error = || format!("{key:?} is not like \"on=send nth=3 status=rem_op_err\"");
    if key.is_empty() { Ok(settings) } else { Err(FaultError::new(None, error())) }
}

impl FromStr for Faults {
    type Err = FaultError;

    fn from_str(line: &str) -> Result<Self, FaultError> {
        check_size(line)?;
        let mut faults = Self::default();
        for rule in line.split(';') {
            let mut settings = Vec::new();
            for setting in split_settings(rule)? {
                let seed =
                    || values::number(&setting.value).map_err(|it| FaultError::new(None, it));
                match values::keyword("", &setting.key, TOP_KEYS) {
                    Ok(TopKey::Seed) => faults.seed = Some(seed()?),
                    Ok(TopKey::Chaos) => faults.chaos = Some(seed()?),
                    _ => settings.push(setting),
                }
            }
            if !settings.is_empty() {
                faults.add(Rule::new(&settings, faults.next_number(), None)?, None)?;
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
