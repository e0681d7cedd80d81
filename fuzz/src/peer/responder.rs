//! The peer as a responder, on a link from the device.

use super::{IDENTITY, Socket, scribble};
use crate::input::Input;
use crate::program::Program;
use bnxt_re::{Access, Refusal};
use bnxt_re_emulator::transport::shm::*;
use nix::poll::PollFlags;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

/// Where a direct mapping starts in its memory. The words before it must stay zero.
const MAPPING_OFFSET: usize = 256;
const MORE_THAN_A_RING: u32 = 600;

pub struct Responder {
    socket: Socket,
    ring: ResponderRing,
    served: u32,
    issuer: MappingTable,
    handles: Vec<MappingHandle>,
    offered: Vec<ShmRing>,
}

impl Responder {
    /// Accepts the next link that the device has opened.
    pub fn accept() -> Option<Self> {
        let connection = IDENTITY.member.accept(drop).ok()?.into();
        let mut socket = Socket(Channel::new(connection, LinkId::default(), None));
        socket.wait_for(PollFlags::POLLIN);
        let Received::Message(Some(link), Message::Hello { .. }, file) =
            socket.0.connection.receive()
        else {
            panic!("the device did not begin with a greeting");
        };
        socket.0.link = link;
        let memory = ShmRing::attach(&file.unwrap().into()).unwrap();
        socket.0.send(&Message::Welcome, &[IDENTITY.waker.as_fd()]).unwrap();
        let (issuer, ring) = (MappingTable::new(memory.clone()), ResponderRing::new(memory));
        Some(Self { socket, ring, served: 0, issuer, handles: Vec::new(), offered: Vec::new() })
    }

    pub fn step(&mut self, program: &mut Program, input: &mut Input) {
        match input.below(16) {
            0..6 => (0..input.pick(&[1, 2, MORE_THAN_A_RING])).for_each(|_| self.respond(None)),
            6..8 => self.respond(Some(refusal(input))),
            8..11 => self.offer_mapping(program, input),
            11..14 => scribble(self.ring.memory(), self.served + 1, input),
            14 => {
                self.handles.drain(..).for_each(|handle| self.issuer.revoke(handle));
                let _ = self.socket.0.send(&Message::Revoked, &[]);
            }
            _ if input.any() => self.socket.send_noise(input),
            _ => self.socket.0.wake(1 << input.below(64)),
        }
        if !input.any::<bool>() {
            program.poll();
        }
    }

    fn respond(&mut self, refusal: Option<Refusal>) {
        if self.ring.has_work() {
            match refusal {
                Some(refusal) => self.ring.refuse(&refusal),
                None => self.ring.accept(),
            }
            self.served += 1;
            self.ring.acknowledge();
        }
    }

    /// Accepts every waiting fragment, and offers a direct mapping for the first request or a later
    /// one.
    fn offer_mapping(&mut self, program: &mut Program, input: &mut Input) {
        let (key, start, index) = match self.ring.peek() {
            Some((Fragment { key, address, route, .. }, _)) => {
                (key, address, program.qps.iter().position(|qp| qp.number.0 == route.from()))
            }
            None => {
                let (key, address) = program.memory.remote(0, input);
                (key, address, None)
            }
        };
        (0..MORE_THAN_A_RING).for_each(|_| self.respond(None));
        program.poll();
        let Some(handle) = self.issuer.issue(key) else { return };
        // A ring is a convenient piece of sealed memory.
        let (memory, file) = ShmRing::create().unwrap();
        let qp = &program.qps[index.unwrap_or(0)];
        let offer = MappingOffer {
            handle,
            requester: bnxt_re::QpNum(input.mostly(qp.number.0)),
            responder: qp.peer,
            access: Access::from_bits_retain(input.mostly(Access::all().bits())),
            start,
            length: input.mostly(72 << 10),
            offset: input.mostly(0_u64).saturating_add(MAPPING_OFFSET as u64),
            asymmetric: input.any(),
        };
        let descriptors = [file.as_fd(), IDENTITY.waker.as_fd()];
        let count = if input.rarely() { input.below(3) } else { 1 };
        let _ = self.socket.0.send(&Message::DirectMapping(offer), &descriptors[..count]);
        self.handles.push(handle);
        self.offered.push(memory);
        program.nap();
        program.send(index.unwrap_or(0), input);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        for memory in &self.offered {
            let margin = &memory.words()[..MAPPING_OFFSET / 8];
            assert!(
                margin.iter().all(|word| word.load(Relaxed) == 0),
                "a write outside a direct mapping"
            );
        }
    }
}

fn refusal(input: &mut Input) -> Refusal {
    match input.below(3) {
        0 => Refusal::NotReady { timer: input.mostly(1) },
        _ => postcard::from_bytes(&input.any::<[u8; 12]>()).unwrap_or(Refusal::PeerGone),
    }
}
