//! What RDMA should do: each request takes effect whole, in order, until one fails.

use crate::script::{Kind, Operation, REGION_BYTES};
use crate::support::pattern;
use bnxt_re::{CompletionOpcode, Status};

/// The bytes of one end's regions.
pub struct Model(pub [Vec<u8>; 2]);

/// A completion that is due.
pub struct Expected {
    pub id: u64,
    pub status: Status,
    /// On success, its opcode and immediate.
    pub opcode: CompletionOpcode,
    pub immediate: Option<u32>,
    pub byte_len: usize,
    /// What its buffers hold, and those of the unsignalled requests before it.
    pub bytes: Vec<u8>,
    pub unsignalled: Vec<u8>,
}

/// What a round should bring about.
#[derive(Default)]
pub struct Forecast {
    pub sends: Vec<Expected>,
    pub receives: Vec<Expected>,
    /// For each request, the value that it should compare with if it is a compare-and-swap.
    pub comparands: Vec<u64>,
    /// The PSNs used.
    pub packets: u32,
    pub fails: bool,
}

impl Model {
    pub fn new() -> Self {
        Self([(); 2].map(|()| vec![0; REGION_BYTES]))
    }

    pub fn apply(&mut self, operations: &[Operation], mtu: usize) -> Forecast {
        let (mut forecast, mut unsignalled) = (Forecast::default(), Vec::new());
        for (id, operation) in (0..).zip(operations) {
            let &Operation { kind, seed, len, offset, .. } = operation;
            let status = match (forecast.fails, operation.bad_key) {
                (true, _) => Status::Flushed,
                (_, true) => Status::RemoteAccess,
                _ => Status::Success,
            };
            forecast.fails = status != Status::Success;
            forecast.packets += len.div_ceil(mtu).max(1) as u32;

            let remote = &mut self.0[operation.memory as usize][offset..][..len];
            let word = <[u8; 8]>::try_from(&*remote).map_or(0, u64::from_ne_bytes);
            let mismatch = kind == Kind::CompareSwap { matches: false };
            forecast.comparands.push(word ^ u64::from(mismatch) << (seed % 64));
            let (mut local, mut received) =
                (pattern(seed, len), vec![0; operation.receive_pieces.iter().sum()]);
            if !forecast.fails {
                match kind {
                    Kind::Send { .. } => received[..len].copy_from_slice(&local),
                    Kind::Write { .. } => remote.copy_from_slice(&local),
                    _ => local.copy_from_slice(remote),
                }
                match kind {
                    Kind::CompareSwap { matches: true } => {
                        remote.copy_from_slice(&seed.to_ne_bytes())
                    }
                    Kind::FetchAdd => {
                        remote.copy_from_slice(&word.wrapping_add(seed).to_ne_bytes())
                    }
                    _ => {}
                }
            }

            let expected = |opcode, immediate, bytes, unsignalled| Expected {
                id,
                status,
                opcode,
                immediate,
                byte_len: len,
                bytes,
                unsignalled,
            };
            let (opcode, arrival) = match kind {
                Kind::Send { immediate } => {
                    (CompletionOpcode::Send, Some((CompletionOpcode::Receive, immediate)))
                }
                Kind::Write { immediate } => (
                    CompletionOpcode::Write,
                    immediate.then_some((CompletionOpcode::ReceiveWrite, true)),
                ),
                Kind::Read => (CompletionOpcode::Read, None),
                Kind::CompareSwap { .. } => (CompletionOpcode::CompareSwap, None),
                Kind::FetchAdd => (CompletionOpcode::FetchAdd, None),
            };
            if let Some((opcode, immediate)) = arrival {
                forecast.receives.push(expected(
                    opcode,
                    immediate.then_some(seed as u32),
                    received,
                    Vec::new(),
                ));
            }
            if operation.pieces.is_empty() {
                local.clear();
            }
            if operation.signalled || forecast.fails {
                forecast.sends.push(expected(
                    opcode,
                    None,
                    local,
                    std::mem::take(&mut unsignalled),
                ));
            } else {
                unsignalled.extend(local);
            }
        }
        forecast
    }
}
