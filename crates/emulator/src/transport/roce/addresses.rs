//! Which address each of a host's NICs has, and so how many NICs there are.

use super::Interface;
use bnxt_re_backend::{Error, Result, device_name};
use std::fmt;
use std::net::IpAddr;

const MAX_DEVICES: usize = 32;

/// The addresses of a host's NICs: none, one that they all share, or one for each.
#[derive(Clone, Debug, Default)]
pub struct Addresses(Vec<IpAddr>);

fn variable(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

impl Addresses {
    /// The environment variable that lists the addresses, with commas between.
    pub const VARIABLE: &str = "BNXT_RE_ADDRESS";
    /// The environment variable that gives the number of NICs.
    pub const DEVICES_VARIABLE: &str = "BNXT_RE_DEVICES";

    /// Gives the first address to `bnxt_re0`, and so on.
    pub fn new(list: Vec<IpAddr>) -> Result<Self> {
        let count = list.len();
        let reason = match (0..count).find(|&at| list[..at].contains(&list[at])) {
            Some(at) => format!("{} is given twice, and each NIC needs its own address", list[at]),
            None if count > MAX_DEVICES => {
                format!("there are {count} addresses, and at most {MAX_DEVICES} NICs")
            }
            None => return Ok(Self(list)),
        };
        Err(Error::Invalid(reason))
    }

    /// The addresses in [`Self::VARIABLE`].
    pub fn from_env() -> Result<Self> {
        let Some(text) = variable(Self::VARIABLE) else { return Ok(Self::default()) };
        let list = text.split(',').map(Interface::parse).collect::<Result<_>>();
        list.and_then(Self::new)
            .map_err(|error| Error::Invalid(format!("{}: {error}", Self::VARIABLE)))
    }

    /// The number in [`Self::DEVICES_VARIABLE`], if that is set.
    pub fn devices_from_env() -> Result<Option<usize>> {
        let Some(text) = variable(Self::DEVICES_VARIABLE) else { return Ok(None) };
        let count = text.parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count));
        count.map(Some).ok_or_else(|| {
            let name = Self::DEVICES_VARIABLE;
            Error::Invalid(format!("{name} is {text:?}, and must be 1 to {MAX_DEVICES} devices"))
        })
    }

    /// Every address, in the order of the NICs.
    pub fn all(&self) -> &[IpAddr] {
        &self.0
    }

    /// How many NICs there are, if the user has `asked` for a number or not.
    pub fn device_count(&self, asked: Option<usize>) -> Result<usize> {
        match (self.0.len(), asked) {
            (count @ 2.., Some(asked)) if asked != count => Err(Error::Invalid(format!(
                "there are {count} addresses, but the number of devices is {asked}. Give one \
                 address for each NIC, or one for all to share"
            ))),
            (count, _) => Ok(asked.unwrap_or(count.max(1))),
        }
    }

    /// The address of the NIC with this number.
    pub fn of_device(&self, device: usize) -> Result<Option<IpAddr>> {
        match self.0[..] {
            [] => Ok(None),
            [shared] => Ok(Some(shared)),
            _ => self.0.get(device).copied().map(Some).ok_or_else(|| {
                let (name, count) = (device_name(device), self.0.len());
                Error::Invalid(format!("{name} has no address: {} lists {count}", Self::VARIABLE))
            }),
        }
    }
}

/// The value for [`Addresses::VARIABLE`].
impl fmt::Display for Addresses {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(","))
    }
}
