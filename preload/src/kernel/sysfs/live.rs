//! The files of a port that change: its counters and its state.

use crate::device::identity;
use crate::device::settings::{fabric, interface_state, settings};
use bnxt_re::{Counters, Identity};
use bnxt_re_diag::{Diagnostics, is_port_down};
use bnxt_re_emulator::sum_counters;
use nix::errno::Errno;

pub type Reading = fn(&Counters) -> u64;

/// Each counter's path, relative to the port's directory.
pub const COUNTERS: [(&str, Reading); 15] = [
    // These two count words of four bytes.
    ("counters/port_xmit_data", |c| c.requested.bytes / 4),
    ("counters/port_rcv_data", |c| c.served.bytes / 4),
    ("counters/port_xmit_packets", |c| messages(c.requested)),
    ("counters/port_rcv_packets", |c| messages(c.served)),
    ("hw_counters/tx_send_req", |c| c.requested.sends),
    ("hw_counters/tx_write_req", |c| c.requested.writes),
    ("hw_counters/tx_read_req", |c| c.requested.reads),
    ("hw_counters/tx_atomic_req", |c| c.requested.atomics),
    ("hw_counters/rx_send_req", |c| c.served.sends),
    ("hw_counters/rx_write_requests", |c| c.served.writes),
    ("hw_counters/rx_read_requests", |c| c.served.reads),
    ("hw_counters/rx_atomic_requests", |c| c.served.atomics),
    ("hw_counters/rnr_naks_rcvd", |c| c.rnr_naks_received),
    ("hw_counters/to_retransmits", |c| c.retries),
    ("hw_counters/rx_roce_discards", |c| c.datagrams_dropped),
];

fn messages(traffic: bnxt_re::Traffic) -> u64 {
    traffic.sends + traffic.writes + traffic.reads + traffic.atomics
}

pub fn counters(device: usize) -> Result<Counters, Errno> {
    let Some(dir) = &settings().counters else { return Ok(Counters::default()) };
    sum_counters(&dir.join(identity::name(device))).map_err(|_| Errno::EIO)
}

pub fn is_port_up(device: usize) -> bool {
    interface_state(device).is_up() && !is_down_by_rule(device as u8)
}

fn is_down_by_rule(device: u8) -> bool {
    let (Ok(diagnostics), Ok(fabric)) = (Diagnostics::from_env(), fabric()) else { return false };
    is_port_down(&diagnostics.faults, &fabric, Identity::here(device))
}

/// A file of the port whose text is computed when it is opened.
#[derive(Clone, Copy, Hash)]
pub enum DynamicFile {
    State,
    PhysicalState,
    /// An index into [`COUNTERS`].
    Counter(usize),
}

impl DynamicFile {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::State, Self::PhysicalState].into_iter().chain((0..COUNTERS.len()).map(Self::Counter))
    }

    /// The path, relative to the port's directory.
    pub fn path(self) -> &'static str {
        match self {
            Self::State => "state",
            Self::PhysicalState => "phys_state",
            Self::Counter(index) => COUNTERS[index].0,
        }
    }

    pub fn may_have_name(name: &[u8]) -> bool {
        Self::all()
            .filter_map(|file| file.path().as_bytes().strip_suffix(name))
            .any(|dir| dir.is_empty() || dir.ends_with(b"/"))
    }

    fn line(self, is_up: bool, counters: &Counters) -> String {
        let (state, physical) = identity::port_states(is_up);
        match self {
            Self::State => format!("{state}: {}\n", if is_up { "ACTIVE" } else { "DOWN" }),
            Self::PhysicalState => {
                format!("{physical}: {}\n", if is_up { "LinkUp" } else { "Disabled" })
            }
            Self::Counter(index) => format!("{}\n", COUNTERS[index].1(counters)),
        }
    }

    /// The text for a port that is up and has carried no traffic.
    pub fn initial_text(self) -> String {
        self.line(true, &Counters::default())
    }

    pub fn now(self, device: usize) -> Result<String, Errno> {
        Ok(match self {
            Self::Counter(_) => self.line(true, &counters(device)?),
            _ => self.line(is_port_up(device), &Counters::default()),
        })
    }
}
