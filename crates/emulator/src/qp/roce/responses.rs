//! What a requester does on ACKs, NAKs, READ responses and timeouts.

use super::send_window::Sent;
use crate::links::Links;
use crate::qp::{Context, Qp};
use crate::transport::roce::{Header, Operation, Syndrome};
use bnxt_re_backend::Refusal;
use bnxt_re_hw::{RequesterStatus, WqeType};
use bnxt_re_os::Span;

impl Qp {
    /// Takes a packet from the responder. One that names no outstanding PSN is stale.
    pub(super) fn on_response(&mut self, header: &Header, payload: &mut [u8], cx: &mut Context) {
        let Some(send_window) = self.sq.send_window.as_deref_mut() else { return };
        cx.congestion.on_packet(&mut send_window.share);
        let Some((before, oldest)) = send_window.before(header.psn).zip(send_window.oldest())
        else {
            // The QP has timed out, and is queued to retransmit that PSN. The epoch of the first
            // try is not known, so the earliest is assumed.
            if send_window.share.is_queued()
                && send_window.oldest().is_none()
                && send_window.will_resend(self.sq.next.route.psn(), header.psn)
            {
                cx.congestion.on_response(&mut send_window.share, 0);
                self.sq.retries.timeouts = 0;
                self.keep_early_ack(header);
            }
            return;
        };
        cx.congestion.on_response(&mut send_window.share, oldest.epoch);
        let is_ack = header.operation == Operation::Ack && header.syndrome.is_ack();
        // Any response acknowledges all earlier packets.
        for _ in 0..before + u32::from(is_ack) {
            match self.send_window().oldest() {
                None => return self.keep_early_ack(header),
                Some(sent) if sent.tag.kind().fetches() => return self.on_loss(cx),
                Some(Sent { tag, at, .. }) => {
                    self.send_window().advance(0, &mut cx.congestion);
                    self.on_accepted(tag, at, 1, cx);
                }
            }
        }
        if is_ack {
            return;
        }
        let Some(sent) = self.send_window().oldest() else { return self.keep_early_ack(header) };
        let status = match header.syndrome {
            syndrome if syndrome.is_ack() => {
                return self.on_read_or_atomic_response(sent, header, payload, cx);
            }
            Syndrome::SEQUENCE => return self.on_loss(cx),
            Syndrome::INVALID_REQUEST => RequesterStatus::REMOTE_INVALID_REQUEST,
            Syndrome::ACCESS => RequesterStatus::REMOTE_ACCESS,
            Syndrome::OPERATION => RequesterStatus::REMOTE_OPERATION,
            _ => RequesterStatus::BAD_RESPONSE,
        };
        // The responder has discarded all later packets.
        self.send_window().last_begun = None;
        let not_ready = header.syndrome.rnr_timer().map(|timer| Refusal::NotReady { timer });
        if not_ready.is_some() {
            cx.congestion.resend(&mut self.send_window().share);
        }
        self.on_nak(sent.at, not_ready.unwrap_or(Refusal::Nak { status }), cx);
    }

    /// Keeps an ACK for packets that have yet to be retransmitted. The responder may have gone or
    /// failed since, and would not send it again.
    fn keep_early_ack(&mut self, header: &Header) {
        self.send_window().early_ack = Some(*header).filter(|it| it.operation == Operation::Ack);
    }

    /// Sends what it can, and applies an early ACK to the packets that this retransmits.
    pub fn resume_packets(&mut self, links: &mut Links, cx: &mut Context) {
        self.transmit(links, cx);
        while let Some(send_window) =
            self.sq.send_window.as_mut().filter(|send_window| send_window.oldest().is_some())
            && let Some(response) = send_window.early_ack.take()
        {
            self.on_response(&response, &mut [], cx);
            self.transmit(links, cx);
        }
    }

    fn on_read_or_atomic_response(
        &mut self,
        sent: Sent,
        header: &Header,
        payload: &mut [u8],
        cx: &mut Context,
    ) {
        let (Sent { tag, at, packets, .. }, mut atomic_result) =
            (sent, header.operand.to_ne_bytes());
        let expected = usize::from(tag.length()).min(1 << self.sq.mtu_shift);
        let fetched = match header.operation {
            Operation::AtomicAck if tag.kind().is_atomic() => &mut atomic_result[..],
            Operation::ReadResponse
                if tag.kind() == WqeType::RDMA_READ && payload.len() == expected =>
            {
                payload
            }
            _ => {
                return self.on_nak(at, Refusal::Nak { status: RequesterStatus::BAD_RESPONSE }, cx);
            }
        };
        let bytes = fetched.len() as u16;
        if let Err(cause) = self.scatter_response(at, Span::from(fetched), cx) {
            return self.fail_send(at, *cause, cx);
        }
        self.send_window().advance(bytes, &mut cx.congestion);
        let is_whole = packets == 1;
        self.sq.fetches = self.sq.fetches.saturating_sub((is_whole && tag.last()).into());
        // Each packet counts as a fragment of its own.
        self.sq.in_flight += u32::from(!is_whole);
        self.on_accepted(tag.with_length(bytes).with_last(is_whole && tag.last()), at, 1, cx);
    }

    /// A response shows that the oldest packet, or the response to that, has been lost.
    fn on_loss(&mut self, cx: &mut Context) {
        if !self.send_window().has_retransmitted {
            self.retransmit(Refusal::Lost, cx);
        }
    }

    /// The ACK timer has fired.
    pub(in crate::qp) fn on_ack_timeout(&mut self, links: &mut Links, cx: &mut Context) {
        let send_window = self.send_window();
        send_window.is_timed = false;
        let (unread, address) = (send_window.unread.take(), send_window.path.envelope.destination);
        match (send_window.oldest(), send_window.has_progressed) {
            (None, _) => {}
            (Some(_), true) => self.start_timer(cx),
            (Some(_), false) => match self.still_unread(unread, links, cx) {
                None => {
                    cx.congestion.on_timeout(&mut self.send_window().share);
                    self.retransmit(Refusal::Unanswered(address), cx);
                }
                unread => {
                    self.send_window().unread = unread;
                    self.start_timer(cx);
                }
            },
        }
        self.transmit(links, cx);
    }

    /// Packets that wait in a link are not lost, so a stopped peer on this fabric costs no retries.
    /// Gives the ring position that the peer has yet to reach, which stays `known` if there is one.
    fn still_unread(&mut self, known: Option<u32>, links: &mut Links, cx: &Context) -> Option<u32> {
        let is_local = !self.send_window().path.is_remote;
        let link = is_local.then(|| links.route(self.peer(), &cx.common))?.ok()?;
        let ring = &mut links.outbound[link as usize].ring;
        Some(known.unwrap_or(ring.sent())).filter(|&mark| ring.is_behind(mark))
    }

    /// Goes back to the oldest unacknowledged packet.
    fn retransmit(&mut self, why: Refusal, cx: &mut Context) {
        let Some(Sent { at, .. }) = self.send_window().oldest() else { return };
        self.sq.retries.timeouts = self.sq.retries.timeouts.saturating_add(1);
        let excused = cx.congestion.excused_timeouts(&self.send_window().share);
        if !self.may_retry(at, why, excused, cx) {
            return;
        }
        self.send_window().on_loss();
        self.sq.discard_outstanding(cx);
        self.sq.next = at;
        self.sq.configure(&self.attributes, self.state);
        let send_window = self.send_window();
        // The retransmission gets a whole timeout.
        (send_window.has_retransmitted, send_window.has_progressed) = (true, true);
    }
}
