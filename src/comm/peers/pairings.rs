//! Which local device talks to which remote one.

use super::{Record, Route, Unreachable, variable};
use crate::Gid;
use serde::Deserialize;
use std::cmp::Ordering;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use toml::Spanned;

const MAX_FILE_BYTES: usize = 1 << 20;

/// Which local device talks to which remote host and device. The default is automatic.
///
/// All ranks read the same text, and each pair holds in both directions. The first that fits
/// wins, and an end with no host fits every host.
///
/// ```
/// bnxt_re::comm::Pairings::parse(r#"
///     [[pair]]
///     local = { host = "alpha", device = "bnxt_re0" }
///     remote = { host = "beta", device = "bnxt_re1" }
/// "#)?;
/// # Ok::<(), bnxt_re::comm::PairingsError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pairings {
    /// Empty for the automatic choice.
    pairs: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    pair: Vec<Pair>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `local` and `remote`")]
struct Pair {
    local: End,
    remote: End,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { host = \"a\", device = \"bnxt_re0\" }")]
struct End {
    host: Option<Spanned<String>>,
    device: Spanned<String>,
}

/// Why pairings were refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PairingsError {
    /// The file, if they came from one.
    pub path: Option<PathBuf>,
    /// The line, counted from 1, if one is at fault.
    pub line: Option<usize>,
    /// What is wrong.
    pub cause: String,
}

impl PairingsError {
    fn new(cause: impl fmt::Display) -> Self {
        Self { path: None, line: None, cause: cause.to_string() }
    }

    fn at(self, text: &[u8], offset: usize) -> Self {
        let line = 1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count();
        Self { line: Some(line), ..self }
    }
}

impl fmt::Display for PairingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot use the pairings")?;
        if let Some(path) = &self.path {
            write!(f, " in {}", path.display())?;
        }
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl std::error::Error for PairingsError {}

impl Pairings {
    /// The environment variable that names a file of pairings.
    pub const VARIABLE: &str = "BNXT_RE_PAIRINGS";

    /// Reads TOML that has one `[[pair]]` or more.
    pub fn parse(text: &str) -> Result<Self, PairingsError> {
        let Document { pair: pairs } = toml::from_str(text).map_err(|error| {
            let refusal = PairingsError::new(error.message());
            let Some(span) = error.span() else { return refusal };
            refusal.at(text.as_bytes(), span.start)
        })?;
        if pairs.is_empty() {
            return Err(PairingsError::new("there is no [[pair]], so no peer could be reached"));
        }
        let ends = pairs.iter().flat_map(|pair| [&pair.local, &pair.remote]);
        for name in ends.flat_map(|end| end.host.iter().chain([&end.device])) {
            let written = name.get_ref();
            if written.is_empty() || written.contains(|c: char| c.is_whitespace() || c == '*') {
                let cause = format!("{written:?} is no name: it is empty, or has a space or a *");
                return Err(PairingsError::new(cause).at(text.as_bytes(), name.span().start));
            }
        }
        Ok(Self { pairs })
    }

    /// Reads a file of at most 1 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PairingsError> {
        let path = path.as_ref();
        let pairings = read_text(path).and_then(|text| Self::parse(&text));
        pairings.map_err(|error| PairingsError { path: Some(path.to_owned()), ..error })
    }

    /// Those in the file that [`Self::VARIABLE`] names, or else the automatic ones.
    pub(crate) fn from_env() -> Result<Self, PairingsError> {
        variable(Self::VARIABLE).map_or_else(|| Ok(Self::default()), Self::load)
    }

    /// `order` compares this rank with the peer. Both sides choose from the lower rank's point of
    /// view, so they agree.
    pub(super) fn route(
        &self,
        own: &[Record],
        theirs: &[Record],
        order: Ordering,
    ) -> Result<Route, Unreachable> {
        let chosen = match order {
            Ordering::Less => self.choose(own, theirs),
            Ordering::Equal => own.first().map(|_| (0, 0)),
            Ordering::Greater => self.choose(theirs, own).map(|(remote, local)| (local, remote)),
        };
        let route = chosen.map(|(local, remote)| Route { local, remote: theirs[remote].clone() });
        route.ok_or_else(|| Unreachable::NoMatchingDevice {
            host: theirs[0].host.clone(),
            devices: theirs.iter().map(|record| record.device.clone()).collect(),
            why: match (own, &*self.pairs) {
                ([], _) => "this rank has no device",
                (_, []) => {
                    "between hosts, or an emulated device and a real one, both need routable \
                     addresses of one IP version, or ports on one InfiniBand subnet"
                }
                _ => "no [[pair]] of the pairings joins them",
            },
        })
    }

    fn choose(&self, lower: &[Record], higher: &[Record]) -> Option<(usize, usize)> {
        if self.pairs.is_empty() {
            let all = (0..lower.len()).flat_map(|a| (0..higher.len()).map(move |b| (a, b)));
            let usable = all.filter(|&(a, b)| can_talk(&lower[a], &higher[b]));
            return usable.min_by_key(|&(a, b)| lower[a].device != higher[b].device);
        }
        let both_ways =
            self.pairs.iter().map(|Pair { local, remote }| [(local, remote), (remote, local)]);
        both_ways.flatten().find_map(|(a, b)| a.find(lower).zip(b.find(higher)))
    }
}

impl End {
    fn find(&self, records: &[Record]) -> Option<usize> {
        records.iter().position(|record| {
            record.device.eq_ignore_ascii_case(self.device.get_ref())
                && self.host.as_ref().is_none_or(|host| record.is_on(host.get_ref()))
        })
    }
}

fn can_talk(a: &Record, b: &Record) -> bool {
    if a.lid != 0 || b.lid != 0 {
        let subnet = |record: &Record| record.gid.to_bits() >> 64;
        return a.lid != 0 && b.lid != 0 && subnet(a) == subnet(b);
    }
    let is_loopback = |gid: Gid| gid.to_canonical().is_loopback();
    // Another host's loopback address would lead to some unrelated QP on this one.
    let leaves_host = |gid: Gid| !is_loopback(gid) && !gid.is_unicast_link_local();
    // An emulated device with no address has the loopback GID, and no real device can reach it.
    let is_local = a.is_on(&b.host)
        && (a.is_emulated == b.is_emulated || !is_loopback(a.gid) && !is_loopback(b.gid));
    a.gid.to_canonical().is_ipv4() == b.gid.to_canonical().is_ipv4()
        && (is_local || a.gid != b.gid && leaves_host(a.gid) && leaves_host(b.gid))
}

fn read_text(path: &Path) -> Result<String, PairingsError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(PairingsError::new)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(PairingsError::new("the file passes the limit of 1 MiB"));
    }
    if bytes.contains(&0) {
        return Err(PairingsError::new("the file is UTF-16 or binary; save it as UTF-8"));
    }
    String::from_utf8(bytes).map_err(|error| {
        PairingsError::new("the text is in another encoding; save it as UTF-8")
            .at(error.as_bytes(), error.utf8_error().valid_up_to())
    })
}
