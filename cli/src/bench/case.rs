//! What one benchmark measures.

use bnxt_re::hw::MAX_MESSAGE;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    /// SEND, with a receive posted and polled for each
    Send,
    /// RDMA WRITE
    Write,
    /// RDMA READ
    Read,
    /// Compare-and-swap
    Cas,
    /// Fetch-and-add
    Faa,
}

impl Operation {
    pub fn takes_size(self, size: usize) -> bool {
        size == 8 || !matches!(self, Self::Cas | Self::Faa)
    }

    pub fn takes_memory(self, memory: Memory) -> bool {
        self != Self::Send || memory == Memory::Ordinary
    }

    /// Whether its latency is half of a ping-pong, rather than the time to a completion.
    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::Send | Self::Write)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// The target's own memory, which only it touches
    #[default]
    Ordinary,
    /// Memory that the device allocated, which peers map
    Device,
}

/// The word for a value on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    pub operation: Operation,
    pub size: usize,
    pub memory: Memory,
    pub idle_qps: usize,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, memory) = (name(self.operation), name(self.memory));
        write!(f, "{operation} of {}, {memory} memory", show_size(self.size))
    }
}

/// Reads a size. K, M and G are powers of 1,024, however they are spelt.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    match parse_size::Config::new().with_binary().parse_size(text) {
        Ok(size) if (1..=MAX_MESSAGE.into()).contains(&size) => Ok(size as usize),
        Ok(_) => Err("a message must be from 1 byte to 1 GiB"),
        Err(_) => Err("it must be a size such as 8, 64K or 1MiB"),
    }
}

/// A size in the largest unit that keeps it exact.
pub fn show_size(size: usize) -> String {
    let unit = (size.trailing_zeros() as usize / 10).min(3);
    format!("{} {}", size >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}
