//! UD: sending and receiving datagrams.

use super::context::count_traffic;
use super::requester::Stall;
use super::responder::{Outcome, refuse};
use super::{Context, Qp};
use crate::common::{CachedHandle, Common, Destination, GRH_BYTES, HandleCache, PacketPath};
use crate::links::{Links, Outstanding};
use crate::timers::Timer;
use crate::transport::roce::{Header, Operation};
use crate::transport::shm::{Fragment, Tag};
use bnxt_re_backend::{AhId, Cause, Key, Mtu, NakKind, QpNum, Refusal, Transport, WqeFault};
use bnxt_re_hw::{Cqe, CqeType, ReceiveFlags, ReceiveStatus, UdCqe, UdHeader, WqeFlags, WqeType};
use bnxt_re_os::Span;
use std::time::Duration;

const BTH_DETH_AND_ICRC: u32 = 12 + 8 + 4;
const MAX_PAYLOAD: u32 = Mtu::B4096.bytes();
/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;
/// How long a full link may make no progress before datagrams for it are dropped.
const FULL_LINK_TIMEOUT: Duration = Duration::from_millis(250);
const UNREAD_FAILURES_KEPT: usize = 256;

/// Records the drop of a datagram that `qp` sent or should have received.
#[cold]
pub fn record_drop(qp: QpNum, from: QpNum, to: QpNum, refusal: Refusal, cx: &mut Context) {
    cx.counters.datagrams_dropped += 1;
    cx.common.record(qp, Cause::Dropped { from, to, refusal });
}

/// The link for a datagram to this host.
#[inline]
fn find_link(
    at: &Destination,
    to: QpNum,
    links: &mut Links,
    common: &Common,
) -> Result<u32, Refusal> {
    if !at.is_local {
        return Err(Refusal::NoRoute(at.path.gid));
    }
    let index = links.route(to, common)?;
    common.link_fault(|| links.outbound[index as usize].channel.peer).map_or(Ok(index), Err)
}

impl Qp {
    /// Checks a UD WQE, and gives its address handle.
    #[inline]
    fn check_datagram<'a>(
        &self,
        header: UdHeader,
        kind: WqeType,
        handles: &'a mut HandleCache,
        common: &Common,
    ) -> Result<&'a mut CachedHandle, Cause> {
        if !matches!(kind, WqeType::SEND | WqeType::SEND_WITH_IMM) {
            return Err(self.sq.malformed(WqeFault::Type { kind, transport: Transport::Ud }));
        }
        let (length, limit) = (header.length.get(), common.mtu.bytes());
        if length > limit {
            return Err(Cause::TooLong { length, limit });
        }
        let id = AhId(header.av_id.get() & 0xf_ffff);
        match handles.find(id, &common.address_handles) {
            Some(known) if known.handle.pd == self.pd => Ok(known),
            _ => Err(self.sq.malformed(WqeFault::AddressHandle(id))),
        }
    }

    /// Sends the WQE at the cursor. It completes at once, even if the datagram is dropped.
    #[inline(never)]
    pub(super) fn send_datagram(
        &mut self,
        links: &mut Links,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        let wqe = self.sq.next_wqe()?;
        let (header, kind, flags, end) =
            (UdHeader::from_words(wqe.header.0), wqe.kind, wqe.flags, wqe.end);
        let (length, to) = (header.length.get(), QpNum(header.remote_qp.get() & 0xff_ffff));
        let known = self.check_datagram(header, kind, &mut cx.handles, &cx.common)?;
        let (bytes, destination) = (GRH_BYTES + length, &known.handle.destination);
        let qkey = Some(header.qkey.get()).filter(|qkey| qkey & OWN_QKEY == 0);
        let key = Key(qkey.or(self.attributes.qkey).unwrap_or(0));
        let route = find_link(destination, to, links, &cx.common);
        let as_packet = destination.is_remote
            || match route {
                Ok(link) if cx.common.wants_packets() => self.fits_link(link, links)?,
                _ => false,
            };
        let dropped = match route.map(|index| (index, &mut links.outbound[index as usize])) {
            _ if as_packet => {
                let packet = Header {
                    solicited: flags.contains(WqeFlags::SOLICITED),
                    immediate: header.immediate.get(),
                    from: self.number,
                    key,
                    ..Header::only(Operation::Datagram(kind), to, self.sq.next.route.psn())
                };
                let path = PacketPath::new(destination, self.number);
                self.post_gathered((path, &packet, length as usize), links, cx)?;
                None
            }
            Err(refusal) => Some(refusal),
            Ok((index, link)) => match link
                .ring
                .reserve(bytes)
                .filter(|_| !cx.common.wants_packets())
            {
                None if link.stuck_at == Some(link.ring.taken()) => Some(Refusal::Congested),
                None => return Err(self.await_room(index, link.ring.taken(), cx)),
                Some(payload) => {
                    let (front, data) = payload.split(GRH_BYTES as usize);
                    let has_immediate = u32::from(kind == WqeType::SEND_WITH_IMM);
                    let size = BTH_DETH_AND_ICRC + length.next_multiple_of(4) + 4 * has_immediate;
                    let network = known.network;
                    front.copy_from_slice(known.header(size));
                    self.gather(&wqe, 0, data, cx)?;
                    let tag =
                        Tag::new().with_length(bytes as u16).with_kind(kind).with_datagram(true);
                    let fragment = Fragment {
                        // The response is needed only when its room in the ring is.
                        tag: tag
                            .with_solicited(flags.contains(WqeFlags::SOLICITED))
                            .with_quiet(!link.ring.is_half_full()),
                        route: self.sq.next.route.with_to(to.0),
                        immediate: header.immediate.get(),
                        key,
                        remaining: bytes,
                        ..Fragment::default()
                    };
                    link.ring.send(&fragment.sent_by(self.number, network), Outstanding::default());
                    link.notify_responder();
                    None
                }
            },
        };
        if let Some(refusal) = dropped {
            let wqe = self.sq.next_wqe()?;
            // Its lkeys are checked as if it had been sent.
            self.gather(&wqe, 0, Span::from(&mut vec![0; length as usize][..]), cx)?;
            record_drop(self.number, self.number, to, refusal, cx);
        }
        self.sq.next.route = self.sq.next.route.plus(1);
        count_traffic(&mut cx.counters.requested, kind, length, 1);
        self.finish_now(flags, end, cx);
        Ok(())
    }

    /// Waits for room in a full link, but not for ever: this QP has other destinations.
    #[cold]
    fn await_room(&mut self, link: u32, taken: u32, cx: &mut Context) -> Stall {
        self.sq.waiting &= self.sq.link == Some(link);
        self.sq.link = Some(link);
        if self.sq.full_link.is_none() {
            self.sq.full_link = Some((link, taken));
            cx.timers.start(FULL_LINK_TIMEOUT, Timer::Retry(self.sq.id));
        }
        Stall::Wait
    }

    pub(super) fn give_up_on_full_link(&mut self, links: &mut Links, cx: &mut Context) {
        if let Some((index, taken)) = self.sq.full_link.take()
            && let Some(link) = links.outbound.get_mut(index as usize)
            && link.ring.taken() == taken
        {
            link.stuck_at = Some(taken);
        }
        self.transmit(links, cx);
    }

    #[inline(never)]
    pub(super) fn receive_datagram(
        &mut self,
        fragment: Fragment,
        payload: Span<'_>,
        cx: &mut Context,
    ) -> Outcome {
        self.check_open(Transport::Ud)?;
        let (expected, got) = (self.attributes.qkey.unwrap_or(0), fragment.key.0);
        if expected != got {
            return refuse(Refusal::QKey { expected, got });
        }
        let length = payload.len() as u32;
        if !(GRH_BYTES..=GRH_BYTES + MAX_PAYLOAD).contains(&length) {
            return refuse(Refusal::Malformed);
        }
        self.take_receive(cx)?;
        self.fill_receive(0, payload, length, cx)?;
        let ((QpNum(from), network), kind) = (fragment.sender(), fragment.tag.kind());
        let body = UdCqe {
            length: (length as u16).into(),
            immediate: fragment.immediate.into(),
            handle: self.handle.into(),
            source_qp_low: (from as u16).into(),
            ..UdCqe::default()
        };
        let flags = ReceiveFlags::new()
            .with_immediate(kind == WqeType::SEND_WITH_IMM)
            .with_network(network);
        let control = self
            .release_receive(CqeType::UD_RECEIVE, flags)
            .with_source_qp_high((from >> 16) as u8);
        cx.stage(self.recv_cq, Cqe { body: body.to_words(), control }, fragment.tag.solicited());
        count_traffic(&mut cx.counters.served, WqeType::SEND, length - GRH_BYTES, 1);
        Ok(())
    }

    /// Drops a datagram that it has refused. Only a bad receive stops the QP.
    #[cold]
    pub(super) fn on_datagram_refused(
        &mut self,
        fragment: Fragment,
        refusal: Refusal,
        cx: &mut Context,
    ) {
        let (from, to) = (fragment.sender().0, self.number);
        if refusal.is_length_error() {
            cx.counters.datagrams_dropped += 1;
            if self.receive_failures.len() == UNREAD_FAILURES_KEPT {
                self.receive_failures.pop_front();
            }
            let cause = cx.common.record(to, Cause::Dropped { from, to, refusal });
            self.explain_receive(ReceiveStatus::LOCAL_LENGTH.into(), &cause, &cx.common);
            self.receive_failures.push_back(cause);
            let cqe = self.fail_receive(ReceiveStatus::LOCAL_LENGTH);
            cx.stage(self.recv_cq, cqe, true);
        } else if refusal != Refusal::Malformed
            && matches!(NakKind::from(&refusal), NakKind::Fatal(_))
        {
            self.on_nak_sent(fragment, refusal, cx);
        } else {
            record_drop(to, from, to, refusal, cx);
        }
    }
}
