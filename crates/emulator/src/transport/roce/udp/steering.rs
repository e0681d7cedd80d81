//! The classic BPF program by which the kernel picks one of a port's sockets for a packet.
//!
//! It gives an index into the kernel's list of them. For one past the end, the kernel picks a
//! socket by the packet's addresses.

use crate::fabric::BLOCK_SIZE;
use crate::fabric::member::BLOCKS;
use bnxt_re_os::valgrind;
use nix::libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD,
    BPF_MOD, BPF_RET, BPF_RSH, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM, sock_filter, sock_fprog,
};
use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};
use std::os::fd::AsFd;

/// The first byte of a note between the sockets, whose second word is the index that it is for.
/// As an opcode, it is one that is left to manufacturers.
pub const NOTE: u8 = 0xff;

/// An instruction: its code, how many to skip if its test holds and if not, and its constant.
type Step = (u32, u8, u8, u32);

#[derive(PartialEq, Eq)]
pub struct Program(Vec<Step>);

/// A binary search for the last route whose key is not above the accumulator.
fn search(routes: &[(u32, u16)]) -> Vec<Step> {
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
    /// Sends each block of QP numbers to its index, and QP 1 to any of the managers'. The pick is
    /// random so that a repeated message gets past a manager that is stopped.
    pub fn new(mut routes: Vec<(u32, u16)>, managers: &[u16]) -> Self {
        routes.extend((BLOCKS..).zip(managers.iter().copied()));
        routes.dedup_by_key(|route| route.1);
        let front = [
            (BPF_LD | BPF_B | BPF_ABS, 0, 0, 0),
            (BPF_JMP | BPF_JEQ, 0, 2, NOTE.into()),
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, 4),
            (BPF_RET | BPF_A, 0, 0, 0),
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, 4),
            (BPF_ALU | BPF_AND, 0, 0, 0xff_ffff),
            (BPF_ALU | BPF_RSH, 0, 0, BLOCK_SIZE.ilog2()),
            (BPF_JMP | BPF_JEQ, 0, 3, 0),
            (BPF_LD | BPF_W | BPF_ABS, 0, 0, (SKF_AD_OFF + SKF_AD_RANDOM) as u32),
            (BPF_ALU | BPF_MOD, 0, 0, managers.len().max(1) as u32),
            (BPF_ALU | BPF_ADD, 0, 0, BLOCKS),
        ];
        Self([&front[..], &search(&routes)].concat())
    }

    /// Makes it the program of all the sockets that share this one's port.
    pub fn attach(&self, socket: &impl AsFd) -> nix::Result<()> {
        let encode = |&(code, jt, jf, k): &Step| sock_filter { code: code as u16, jt, jf, k };
        attach(socket, &mut self.0.iter().map(encode).collect::<Vec<_>>())
    }

    /// Attaches a program that steers nothing, without allocating. A socket that has a program
    /// before it is bound joins no other sockets on the port.
    pub fn attach_placeholder(socket: &impl AsFd) -> nix::Result<()> {
        attach(socket, &mut [sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: u32::MAX }])
    }
}

fn attach(socket: &impl AsFd, steps: &mut [sock_filter]) -> nix::Result<()> {
    let len = steps.len().try_into().map_err(|_| nix::Error::E2BIG)?;
    let program = sock_fprog { len, filter: steps.as_mut_ptr() };
    // valgrind takes the kernel to read the structure's padding.
    valgrind::unreported(|| setsockopt(socket, AttachReusePortCbpf, &program))
}
