//! Answering READs. A long one, which only other software asks for, is answered a slice at a time,
//! so that it keeps neither the engine's lock nor its other QPs.

use super::Way;
use crate::engine::Engine;
use crate::polling_mode::Wake;
use crate::responder::Verdict;
use crate::transport::roce::{Header, Operation, Syndrome};
use crate::transport::shm::Fragment;
use bnxt_re_backend::Transport;
use bnxt_re_hw::{Psn, WqeType};
use std::collections::VecDeque;

/// The packets of an answer that leave in one turn.
const SLICE: u32 = 64;
/// The requests that may wait behind an answer. Any more are lost, and sent again.
const MOST_WAITING: usize = 256;

/// A READ whose answer has been begun.
pub struct Answer {
    request: Header,
    is_again: bool,
    way: Way,
    sent: u32,
    waiting: VecDeque<(WqeType, Header, Vec<u8>)>,
}

impl Answer {
    pub fn new(request: &Header, is_again: bool, way: Way) -> Self {
        Self { request: *request, is_again, way, sent: 0, waiting: VecDeque::new() }
    }

    /// Keeps a later request until the answer has left.
    pub fn keep(&mut self, kind: WqeType, header: &Header, payload: &[u8]) {
        if self.waiting.len() < MOST_WAITING {
            self.waiting.push_back((kind, *header, payload.to_vec()));
        }
    }
}

impl Engine {
    /// Sends the next slice of an answer. After the last, it takes the requests that have waited.
    pub(super) fn answer_read(&mut self, slot: usize, mut answer: Answer) {
        let Answer { request, is_again, way, sent, .. } = answer;
        let packets = Psn::packets(request.length, self.qps[slot].rq.mtu.shift());
        answer.sent = packets.min(sent + SLICE);
        match (sent..answer.sent).try_for_each(|number| self.send_response(slot, &answer, number)) {
            Ok(()) if answer.sent < packets => {
                let arrivals = self.qps[slot].arrivals();
                // What has left stands for it, and it would name a PSN within this READ.
                arrivals.owes_ack &= is_again;
                arrivals.answer = Some(answer);
                self.links.wire().answerers.push(slot as u32);
                if sent == 0 {
                    // The program may not poll again, and no packet need come to wake anyone.
                    self.links.watch.wake(Wake::REQUEST);
                }
                return;
            }
            // A duplicate's memory may have gone. The requester then hears nothing, as from a card.
            _ if is_again => {}
            Ok(()) => self.on_taken(slot, WqeType::RDMA_READ, &request, 0, way),
            Err(refusal) => return self.refuse_packet(slot, WqeType::RDMA_READ, *refusal, way),
        }
        for (kind, header, mut payload) in answer.waiting {
            if self.qps[slot].check_open(Transport::Rc).is_ok() {
                self.on_request(slot, kind, &header, &mut payload, way);
            }
        }
    }

    /// Goes on with each answer that has been begun, unless its QP has stopped.
    #[cold]
    pub(super) fn resume_answers(&mut self) {
        for slot in std::mem::take(&mut self.links.wire().answerers) {
            if let Some(qp) = self.qps.get_mut(slot as usize)
                && let Some(answer) = qp.rq.arrivals.as_mut().and_then(|it| it.answer.take())
                && qp.check_open(Transport::Rc).is_ok()
            {
                self.answer_read(slot as usize, answer);
            }
        }
    }

    fn send_response(&mut self, slot: usize, answer: &Answer, number: u32) -> Verdict {
        self.make_room();
        let (qp, &Answer { ref request, is_again, way, .. }) = (&mut self.qps[slot], answer);
        let (mtu, offset) = (qp.rq.mtu.bytes(), number << qp.rq.mtu.shift());
        let remaining = request.length - offset;
        let (bytes, first, last) = (remaining.min(mtu) as usize, number == 0, remaining <= mtu);
        let fragment = Fragment {
            key: request.key,
            address: request.address.wrapping_add(offset.into()),
            remaining,
            ..qp.fragment(WqeType::RDMA_READ, (first, last), bytes)
        };
        let header = qp.answer(Operation::ReadResponse, request.psn.plus(number), Syndrome::ACK);
        let msn = header.msn.wrapping_add((last && !is_again).into());
        let header = Header { first, last, msn, ..header };
        let (outbox, none) = (&mut self.links.wire().outbox, &Default::default());
        qp.post_packet((way, &header, bytes), outbox, &mut self.cx, |qp, room, cx| match is_again {
            true => qp.accept_one_sided(&fragment, room, none, cx),
            false => qp.offer(&fragment, room, none, None, cx),
        })
    }
}
