//! Responding to READs. A long one, which only other software asks for, is sent a slice at a time,
//! so that it holds up neither the engine's lock nor its other QPs.

use crate::common::PacketPath;
use crate::links::{Links, Wake};
use crate::qp::responder::Outcome;
use crate::qp::{Context, Qp};
use crate::transport::roce::{Header, Operation, Syndrome};
use crate::transport::shm::Fragment;
use bnxt_re_backend::Transport;
use bnxt_re_hw::{Psn, WqeType};
use std::collections::VecDeque;

/// The response packets that are sent in one turn.
const SLICE: u32 = 64;
/// The requests that may wait behind a response. Any more are dropped, and the peer retransmits
/// them.
const MOST_WAITING: usize = 256;

/// A READ response that has been begun.
pub struct ReadResponse {
    request: Header,
    is_duplicate: bool,
    path: PacketPath,
    sent: u32,
    waiting: VecDeque<(WqeType, Header, Vec<u8>)>,
}

impl ReadResponse {
    pub fn new(request: &Header, is_duplicate: bool, path: PacketPath) -> Self {
        Self { request: *request, is_duplicate, path, sent: 0, waiting: VecDeque::new() }
    }

    /// Keeps a later request until the response has been sent.
    pub fn keep(&mut self, kind: WqeType, header: &Header, payload: &[u8]) {
        if self.waiting.len() < MOST_WAITING {
            self.waiting.push_back((kind, *header, payload.to_vec()));
        }
    }
}

impl Qp {
    /// Sends the next slice of a response. After the last, it takes the requests that have waited.
    pub(super) fn respond_to_read(
        &mut self,
        mut response: ReadResponse,
        links: &mut Links,
        cx: &mut Context,
    ) {
        let ReadResponse { request, is_duplicate, path, sent, .. } = response;
        let packets = Psn::packets(request.length, self.rq.mtu.shift());
        response.sent = packets.min(sent + SLICE);
        match (sent..response.sent)
            .try_for_each(|number| self.send_response(&response, number, links, cx))
        {
            Ok(()) if response.sent < packets => {
                let packets = self.packets();
                // READ responses already sent acknowledge the earlier requests, and an ACK now
                // would name a PSN within this READ.
                packets.ack_pending &= is_duplicate;
                packets.response = Some(response);
                links.wire().reading.push(self.slot);
                if sent == 0 {
                    // The program may not poll again, and no packet need arrive to wake the
                    // progress thread.
                    links.waker.wake(Wake::REQUEST);
                }
                return;
            }
            // The memory of a duplicate READ may have been deregistered. The requester then gets no
            // response, as from a card.
            _ if is_duplicate => {}
            Ok(()) => self.on_taken(WqeType::RDMA_READ, &request, 0, path, links, cx),
            Err(refusal) => {
                return self.refuse_packet(WqeType::RDMA_READ, *refusal, path, links, cx);
            }
        }
        for (kind, header, mut payload) in response.waiting {
            if self.check_open(Transport::Rc).is_ok() {
                self.on_request(kind, &header, &mut payload, path, links, cx);
            }
        }
    }

    /// Sends the next slice of a READ response that it has begun, unless it has stopped since.
    pub fn resume_read(&mut self, links: &mut Links, cx: &mut Context) {
        if let Some(response) = self.rq.packets.as_mut().and_then(|it| it.response.take())
            && self.check_open(Transport::Rc).is_ok()
        {
            self.respond_to_read(response, links, cx);
        }
    }

    fn send_response(
        &mut self,
        response: &ReadResponse,
        number: u32,
        links: &mut Links,
        cx: &mut Context,
    ) -> Outcome {
        links.make_room(&cx.common, &mut cx.counters);
        let &ReadResponse { ref request, is_duplicate, path, .. } = response;
        let (mtu, offset) = (self.rq.mtu.bytes(), number << self.rq.mtu.shift());
        let remaining = request.length - offset;
        let (bytes, first, last) = (remaining.min(mtu) as usize, number == 0, remaining <= mtu);
        let fragment = Fragment {
            key: request.key,
            address: request.address.wrapping_add(offset.into()),
            remaining,
            ..self.fragment(WqeType::RDMA_READ, (first, last), bytes)
        };
        let header =
            self.response(Operation::ReadResponse, request.psn.plus(number), Syndrome::ACK);
        let msn = header.msn.wrapping_add((last && !is_duplicate).into());
        let header = Header { first, last, msn, ..header };
        let (outbox, none) = (&mut links.wire().outbox, &Default::default());
        self.post_packet((path, &header, bytes), outbox, cx, |qp, room, cx| match is_duplicate {
            true => qp.accept_one_sided(&fragment, room, none, cx),
            false => qp.on_fragment(&fragment, room, none, None, cx),
        })
    }
}
