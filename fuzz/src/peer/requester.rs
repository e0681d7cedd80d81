//! The peer as a requester, on a link to the device.

use super::{IDENTITY, Socket, scribble};
use crate::input::Input;
use crate::program::{FIRST_PSN, Program, TRANSPORTS};
use crate::wqe::{QKEY, REMOTE_KINDS};
use bnxt_re::hw::Psn;
use bnxt_re::{Key, Transport};
use bnxt_re_emulator::transport::shm::*;
use bnxt_re_os::Barrier;
use nix::poll::PollFlags;
use std::os::fd::AsFd;

pub struct Requester {
    socket: Socket,
    ring: RequesterRing<()>,
    sent: u32,
    /// For each QP, the next PSN, and the next fragment of an unfinished message.
    streams: [(Psn, Option<Fragment>); 4],
}

impl Requester {
    /// Opens a link to the engine of the program's first QP.
    pub fn connect(program: &Program) -> Self {
        let member = &IDENTITY.member;
        let place = member.find(program.qps[0].number).unwrap().unwrap();
        let connection = member.fabric().call(place.member).unwrap().into();
        let link = LinkId { requester: 0, responder: place.engine };
        let socket = Socket(Channel::new(connection, link, None));
        let (memory, file) = ShmRing::create().unwrap();
        let hello = Message::Hello { member: member.id(), identity: Default::default() };
        socket.0.send(&hello, &[file.as_fd()]).unwrap();
        socket.0.send(&Message::Welcome, &[IDENTITY.waker.as_fd()]).unwrap();
        socket.wait_for(PollFlags::POLLIN);
        assert!(matches!(socket.0.connection.receive(), Received::Message(_, Message::Welcome, _)));
        let streams = [(Psn::from_bits(FIRST_PSN), None); 4];
        Self { socket, ring: RequesterRing::new(memory), sent: 0, streams }
    }

    pub fn step(&mut self, program: &mut Program, input: &mut Input) {
        match input.below(16) {
            0..11 => self.send(program, input),
            11 | 12 => scribble(self.ring.memory(), self.sent, input),
            13 => self.use_mapping(input),
            14 => self.socket.0.wake(1 << input.below(64)),
            _ if input.rarely() => self.socket.send_noise(input),
            _ => self.streams.fill((Psn::from_bits(FIRST_PSN), None)),
        }
        if !input.any::<bool>() {
            program.poll();
            self.ring.refresh();
            while self.ring.take().is_some() {}
        }
    }

    fn begin(index: usize, program: &Program, input: &mut Input) -> Fragment {
        let kind = input.pick(&REMOTE_KINDS);
        let remaining = if kind.is_atomic() { input.mostly(8) } else { input.length() };
        let (key, address) = program.memory.remote(remaining, input);
        let (qp, datagram) = (&program.qps[index], TRANSPORTS[index] == Transport::Ud);
        let tag = Tag::new().with_kind(kind).with_first(true).with_datagram(datagram);
        Fragment {
            tag: tag.with_mtu(program.mtu as u8).with_solicited(input.any()),
            route: Route::new().with_to(qp.number.0).with_from(qp.peer.0),
            immediate: program.memory.windows[1].key.0,
            key: if datagram { Key(QKEY) } else { key },
            address,
            remaining,
        }
    }

    /// Sends the next fragment of a message that is cut at any length.
    fn send(&mut self, program: &mut Program, input: &mut Input) {
        let index = input.pick(&[0, 0, 0, 1, 2, 3]);
        program.stock(index, input);
        let (psn, rest) = &mut self.streams[index];
        let mut fragment = rest.take().unwrap_or_else(|| Self::begin(index, program, input));
        let most = if input.any() {
            SLOT_PAYLOAD + input.length() % FRAGMENT_BYTES
        } else {
            FRAGMENT_BYTES
        };
        let bytes = fragment.remaining.min(most);
        fragment.tag =
            fragment.tag.with_length(bytes as u16).with_last(bytes == fragment.remaining);
        fragment.route.set_psn(*psn);
        *psn = psn.plus(Psn::packets(bytes, program.mtu.bytes().ilog2() as u8));
        *rest = (!fragment.tag.last()).then(|| Fragment {
            tag: fragment.tag.with_first(false),
            address: fragment.address.wrapping_add(bytes.into()),
            remaining: fragment.remaining - bytes,
            ..fragment
        });
        while input.rarely() {
            fragment.tag = Tag::from_bits(fragment.tag.into_bits() ^ 1 << input.below(32));
        }
        // The peer's own `RequesterRing` relies on this. `scribble` can still break it for the
        // device.
        fragment.remaining = fragment.remaining.max(fragment.tag.length().into());
        if u32::from(fragment.tag.length()) <= SLOT_PAYLOAD {
            fragment.remaining = fragment.tag.length().into();
        }
        fragment.route = Route::from_bits(input.mostly(fragment.route.into_bits()));
        if let Some(payload) = self.ring.reserve(fragment.tag.length().into()) {
            let front = payload.split(16).0;
            front.copy_from_slice(&[1; 16][..front.len()]);
            self.ring.send(&fragment, ());
            self.sent += 1;
        }
    }

    /// Claims any number of packets under a direct mapping, or never finishes the access.
    fn use_mapping(&mut self, input: &mut Input) {
        if let Received::Message(_, Message::DirectMapping(offer), _) =
            self.socket.0.connection.receive()
            && let Some(access) =
                offer.handle.enter(self.ring.memory(), Barrier::new(), 0, offer.length)
        {
            if input.any() {
                std::mem::forget(access);
            } else {
                access.finish(input.any());
            }
        }
    }
}
