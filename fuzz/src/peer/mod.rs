//! A fabric member that breaks the link's rules, as requester and as responder to a real device.

mod requester;
mod responder;

use crate::input::Input;
use crate::program::{Device, FABRIC, Program, TRANSPORTS};
use crate::rings::damage;
use bnxt_re::QpNum;
use bnxt_re_emulator::fabric::Member;
use bnxt_re_emulator::transport::shm::{Channel, ShmRing};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{MsgFlags, Shutdown, send, shutdown};
use requester::Requester;
use responder::Responder;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

/// How long the device's thread may take to answer on a socket.
const PATIENCE_MS: u16 = 20_000;

struct Identity {
    member: Member,
    /// The numbers that the device's QPs are connected to.
    numbers: [QpNum; 4],
    waker: EventFd,
}

static IDENTITY: LazyLock<Identity> = LazyLock::new(|| {
    let member = Member::join(FABRIC.clone()).unwrap();
    let numbers = TRANSPORTS.map(|transport| member.lease(transport, 0).unwrap().next().unwrap());
    Identity { member, numbers, waker: EventFd::from_flags(EfdFlags::EFD_NONBLOCK).unwrap() }
});

/// Interleaves the peer's operations with those of the program on the device.
pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let mut program = Program::start(Device::pick(input), Some(IDENTITY.numbers), input);
    let mut requester = None;
    let mut responders = Vec::new();
    while input.goes_on() {
        responders.extend(std::iter::from_fn(Responder::accept));
        match input.below(16) {
            0..6 => requester
                .get_or_insert_with(|| Requester::connect(&program))
                .step(&mut program, input),
            6..10 if !responders.is_empty() => {
                let index = input.below(responders.len());
                responders[index].step(&mut program, input);
            }
            6..10 => program.send(0, input),
            15 if input.any() => requester = None,
            15 => drop(responders.pop()),
            _ => program.step(input),
        }
    }
    program.finish();
    // Close the remaining links, so that the next run starts with none.
    responders.extend(std::iter::from_fn(Responder::accept));
}

/// A link's socket. Dropping it checks that the progress thread is alive and closes its end too.
struct Socket(Channel);

impl Socket {
    fn wait_for(&self, event: PollFlags) {
        let ready = loop {
            match poll(&mut [PollFd::new(self.0.connection.as_fd(), event)], PATIENCE_MS) {
                Err(nix::Error::EINTR) => {}
                ready => break ready,
            }
        };
        assert_eq!(ready, Ok(1), "the device's thread does not answer");
    }

    fn send_noise(&self, input: &mut Input) {
        let bytes: Vec<u8> = (0..input.below(48)).map(|_| input.any()).collect();
        // The device may have hung up already.
        let _ = send(self.0.connection.as_fd().as_raw_fd(), &bytes, MsgFlags::MSG_NOSIGNAL);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        shutdown(self.0.connection.as_fd().as_raw_fd(), Shutdown::Write).unwrap();
        self.wait_for(PollFlags::POLLHUP);
    }
}

/// Corrupts a word of a ring: in its header, in a slot near number `sequence`, or anywhere.
fn scribble(memory: &ShmRing, sequence: u32, input: &mut Input) {
    let words = memory.words();
    let at = match input.below(4) {
        0 | 1 => ShmRing::slot_at(sequence.wrapping_sub(input.below(4) as u32)) + input.below(8),
        2 => 16 * input.below(ShmRing::slot_at(0) / 16),
        _ => input.any::<u32>() as usize % words.len(),
    };
    words[at].store(damage(words[at].load(Relaxed), input), Relaxed);
}
