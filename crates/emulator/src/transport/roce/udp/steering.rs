//! The classic BPF program by which the kernel picks one of a port's sockets for a packet.
//!
//! The program returns an index into the `SO_REUSEPORT` group. If the index is out of range, the
//! kernel picks a socket by a hash of the packet's addresses.

use crate::fabric::BLOCK_SIZE;
use crate::fabric::member::BLOCKS;
use bnxt_re_os::valgrind;
use nix::libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD,
    BPF_MOD, BPF_RET, BPF_RSH, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM, sock_filter, sock_fprog,
};
use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
use std::os::fd::AsFd;

/// The first byte of a probe between the sockets. A probe's second word is the index to deliver it
/// to. As a BTH opcode, this value is reserved for manufacturers.
pub const PROBE: u8 = 0xff;

/// The fields of a `sock_filter`: `code`, `jt`, `jf` and `k`.
type Instruction = (u32, u8, u8, u32);

#[derive(PartialEq, Eq)]
pub struct Program(Vec<Instruction>);

/// A binary search for the last route whose key is not above the accumulator.
fn search(routes: &[(u32, u16)]) -> Vec<Instruction> {
    if routes.len() <= 1 {
        return vec![(BPF_RET, 0, 0, routes.first().map_or(u32::MAX, |route| route.1.into()))];
    }
    let (low, high) = routes.split_at(routes.len() / 2);
    let (low, key) = (search(low), high[0].0);
    let branch = match u8::try_from(low.len()) {
        Ok(skip) => vec![(BPF_JMP | BPF_JGE, skip, 0, key)],
        Err(_) => vec![(BPF_JMP | BPF_JGE, 0, 1, key), (BPF_JMP | BPF_JA, 0, 0, low.len() as u32)],
    };
    [branch, low, search(high)].concat()
}

impl Program {
    /// Steers each block of QP numbers to its index, and QP 1 to any connection manager's. That
    /// choice is random, so that a retransmission gets past a process that is stopped.
    pub fn new(mut routes: Vec<(u32, u16)>, cm_indices: &[u16]) -> Self {
        routes.extend((BLOCKS..).zip(cm_indices.iter().copied()));
        routes.dedup_by_key(|route| route.1);
        let front = [
            // A probe names its index.
            (BPF_LD | BPF_B | BPF_ABS, 0, 0, 0),
            (BPF_JMP | BPF_JEQ, 0, 2, PROBE.into()),
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, 4),
            (BPF_RET | BPF_A, 0, 0, 0),
            // The search key is the block of the BTH's destination QP.
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, 4),
            (BPF_ALU | BPF_AND, 0, 0, 0xff_ffff),
            (BPF_ALU | BPF_RSH, 0, 0, BLOCK_SIZE.ilog2()),
            // For block 0 it is a random connection manager's key, past the last block.
            (BPF_JMP | BPF_JEQ, 0, 3, 0),
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, (SKF_AD_OFF + SKF_AD_RANDOM) as u32),
            (BPF_ALU | BPF_MOD, 0, 0, cm_indices.len().max(1) as u32),
            (BPF_ALU | BPF_ADD, 0, 0, BLOCKS),
        ];
        Self([&front[..], &search(&routes)].concat())
    }

    /// Attaches the program to the socket's whole `SO_REUSEPORT` group.
    pub fn attach(&self, socket: &impl AsFd) -> nix::Result<()> {
        let encode =
            |&(code, jt, jf, k): &Instruction| sock_filter { code: code as u16, jt, jf, k };
        attach(socket, &mut self.0.iter().map(encode).collect::<Vec<_>>())
    }

    /// Attaches a program that steers nothing, without allocating. A socket that has a program
    /// before it is bound joins no other sockets on the port.
    pub fn attach_placeholder(socket: &impl AsFd) -> nix::Result<()> {
        attach(socket, &mut [sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: u32::MAX }])
    }
}

fn attach(socket: &impl AsFd, code: &mut [sock_filter]) -> nix::Result<()> {
    let len = code.len().try_into().map_err(|_| nix::Error::E2BIG)?;
    let program = sock_fprog { len, filter: code.as_mut_ptr() };
    // valgrind wrongly reports that the kernel reads the structure's padding.
    valgrind::unreported(|| setsockopt(socket, AttachReusePortCbpf, &program))
}
