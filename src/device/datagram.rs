//! UD: address handles, and the sending and receiving of datagrams.

use super::context::{Context, count};
use super::lanes::{Lanes, Note};
use super::port::Destination;
use super::qp::Qp;
use super::requester::Stop;
use super::responder::{Verdict, refuse};
use super::retries::Reply;
use crate::control::{AhId, Cause, Key, Mtu, PdId, QpNum, Refusal, Transport, WqeFault};
use crate::link::{Fragment, Tag};
use crate::memory::Span;
use crate::memory::sync::lock;
use bnxt_re_hw::{
    Cqe, CqeType, NetworkType, ReceiveFlags, ReceiveStatus, UdCqe, UdHeader, WqeFlags, WqeType,
};
use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header};
use std::time::Duration;

/// Bytes at the start of every UD receive, for the network header.
pub const HEADER_BYTES: u32 = 40;
const MAX_PAYLOAD: u32 = Mtu::B4096.bytes();
/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;
/// How long a full lane may stand still before datagrams for it are dropped.
const PATIENCE: Duration = Duration::from_millis(250);
const UNREAD_FAILURES_KEPT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct AddressHandle {
    pub pd: PdId,
    pub destination: Destination,
}

/// The header that a datagram would have come under. An IPv4 one fills only the second half.
fn network_header(
    to: &Destination,
    payload: u32,
    has_immediate: bool,
) -> [u8; HEADER_BYTES as usize] {
    const UDP: u16 = 8;
    const BTH_DETH_AND_ICRC: u16 = 12 + 8 + 4;
    const IB_TRANSPORT: IpNumber = IpNumber(0x1b);
    let (path, network) = (to.path, to.source.network());
    let transport =
        payload.next_multiple_of(4) as u16 + BTH_DETH_AND_ICRC + 4 * u16::from(has_immediate);
    let mut bytes = [0; HEADER_BYTES as usize];
    match (network, to.source.gid.to_ipv4_mapped(), path.gid.to_ipv4_mapped()) {
        (NetworkType::IPV4, Some(source), Some(destination)) => {
            let mut header = Ipv4Header {
                dscp: IpDscp::try_new(path.traffic_class >> 2).unwrap_or_default(),
                ecn: IpEcn::try_new(path.traffic_class & 3).unwrap_or_default(),
                total_len: Ipv4Header::MIN_LEN_U16 + UDP + transport,
                time_to_live: path.hop_limit,
                protocol: IpNumber::UDP,
                source: source.octets(),
                destination: destination.octets(),
                ..Ipv4Header::default()
            };
            header.header_checksum = header.calc_header_checksum();
            bytes[20..].copy_from_slice(&header.to_bytes());
        }
        _ => {
            let is_v1 = network == NetworkType::ROCE_V1;
            let header = Ipv6Header {
                traffic_class: path.traffic_class,
                flow_label: Ipv6FlowLabel::try_new(path.flow_label).unwrap_or_default(),
                payload_length: if is_v1 { transport } else { UDP + transport },
                next_header: if is_v1 { IB_TRANSPORT } else { IpNumber::UDP },
                hop_limit: path.hop_limit,
                source: to.source.gid.octets(),
                destination: path.gid.octets(),
            };
            bytes = header.to_bytes();
        }
    }
    bytes
}

/// Records a datagram that `qp` sent or was sent, and that went nowhere.
#[cold]
pub fn record_drop(qp: QpNum, from: QpNum, to: QpNum, refusal: Refusal, cx: &mut Context) {
    cx.counters.datagrams_dropped += 1;
    cx.common.record(qp, Cause::Dropped { from, to, refusal });
}

impl Qp {
    /// Sends the WQE at the cursor. It completes at once, whatever becomes of it.
    #[inline(never)]
    pub fn send_datagram(&mut self, lanes: &mut Lanes, cx: &mut Context) -> Result<(), Stop> {
        let wqe =
            self.sq.wqe_at(self.sq.next.wqe.slot()).map_err(|fault| self.sq.malformed(fault))?;
        let (header, kind, flags, end) =
            (UdHeader::from_words(wqe.header.0), wqe.kind, wqe.flags, wqe.end);
        let (length, to) = (header.length.get(), QpNum(header.remote_qp.get() & 0xff_ffff));
        if !matches!(kind, WqeType::SEND | WqeType::SEND_WITH_IMM) {
            return Err(self
                .sq
                .malformed(WqeFault::Type { kind, transport: Transport::Ud })
                .into());
        }
        if length > MAX_PAYLOAD {
            return Err(Cause::TooLong { length, limit: MAX_PAYLOAD }.into());
        }
        let id = AhId(header.av_id.get() & 0xf_ffff);
        let handle = lock(&cx.common.address_handles).get(id.0 as usize).copied();
        let Some(AddressHandle { destination, .. }) = handle.filter(|handle| handle.pd == self.pd)
        else {
            return Err(self.sq.malformed(WqeFault::AddressHandle(id)).into());
        };
        let bytes = HEADER_BYTES + length;
        let route = match destination.is_local {
            true => lanes.route(to, &cx.common),
            false => Err(Refusal::NoRoute(destination.path.gid)),
        };
        let route = route.and_then(|index| match cx.common.injector.is_used() {
            true => {
                let peer = lanes.outbound[index as usize].channel.peer();
                cx.common.injector.lock().obstacle(cx.common.identity, peer).map_or(Ok(index), Err)
            }
            false => Ok(index),
        });
        let dropped = match route.map(|index| (index, &mut lanes.outbound[index as usize])) {
            Err(refusal) => Some(refusal),
            Ok((index, lane)) => match lane.ring.reserve(bytes) {
                None if lane.stuck_at == Some(lane.ring.taken()) => Some(Refusal::Congested),
                None => return Err(self.await_room(index, lane.ring.taken(), cx)),
                Some(payload) => {
                    let (front, data) = payload.split(HEADER_BYTES as usize);
                    self.gather(&wqe, 0, data, cx)?;
                    front.copy_from_slice(&network_header(
                        &destination,
                        length,
                        kind == WqeType::SEND_WITH_IMM,
                    ));
                    let tag =
                        Tag::new().with_length(bytes as u16).with_kind(kind).with_datagram(true);
                    let qkey = header.qkey.get();
                    let fragment = Fragment {
                        // Answers matter only when their room is needed.
                        tag: tag
                            .with_solicited(flags.contains(WqeFlags::SOLICITED))
                            .with_quiet(!lane.ring.is_half_full()),
                        route: self.sq.next.route.with_to(to.0),
                        immediate: header.immediate.get(),
                        key: Key(if qkey & OWN_QKEY == 0 {
                            qkey
                        } else {
                            self.attributes.qkey.unwrap_or(0)
                        }),
                        address: destination.source.network().0.into(),
                        remaining: bytes,
                    };
                    lane.ring.send(&fragment, Note::default());
                    lane.announce();
                    None
                }
            },
        };
        if let Some(refusal) = dropped {
            // Its keys are checked as if it had left.
            self.gather(
                &wqe,
                0,
                Span::from(&mut [0; MAX_PAYLOAD as usize][..length as usize]),
                cx,
            )?;
            record_drop(self.number, self.number, to, refusal, cx);
        }
        self.sq.next.route = self.sq.next.route.plus(1);
        count(&mut cx.counters.requested, kind, length, 1);
        self.finish_now(flags, end, cx);
        Ok(())
    }

    /// Waits for a full lane, but not for ever: this QP has other destinations.
    #[cold]
    fn await_room(&mut self, lane: u32, taken: u32, cx: &mut Context) -> Stop {
        self.sq.waiting &= self.sq.lane == Some(lane);
        self.sq.lane = Some(lane);
        if self.sq.watched_lane.is_none() {
            self.sq.watched_lane = Some((lane, taken));
            cx.timers.start(PATIENCE, self.sq.sender);
        }
        Stop::Wait
    }

    pub fn on_datagram_alarm(&mut self, lanes: &mut Lanes, cx: &mut Context) {
        if let Some((index, taken)) = self.sq.watched_lane.take()
            && let Some(lane) = lanes.outbound.get_mut(index as usize)
            && lane.ring.taken() == taken
        {
            lane.stuck_at = Some(taken);
        }
        self.transmit(lanes, cx);
    }

    #[inline(never)]
    pub fn receive_datagram(
        &mut self,
        fragment: Fragment,
        payload: Span<'_>,
        cx: &mut Context,
    ) -> Verdict {
        self.check_open(Transport::Ud)?;
        let (expected, got) = (self.attributes.qkey.unwrap_or(0), fragment.key.0);
        if expected != got {
            return refuse(Refusal::QKey { expected, got });
        }
        let length = payload.len() as u32;
        if !(HEADER_BYTES..=HEADER_BYTES + MAX_PAYLOAD).contains(&length) {
            return refuse(Refusal::Malformed);
        }
        self.take_receive(cx)?;
        self.fill_receive(0, payload, length, cx)?;
        let (from, kind) = (fragment.route.from(), fragment.tag.kind());
        let body = UdCqe {
            length: (length as u16).into(),
            immediate: fragment.immediate.into(),
            handle: self.handle.into(),
            source_qp_low: (from as u16).into(),
            ..UdCqe::default()
        };
        let network = NetworkType(fragment.address as u8 & 3);
        let flags = ReceiveFlags::new()
            .with_immediate(kind == WqeType::SEND_WITH_IMM)
            .with_network(network);
        let control = self
            .release_receive(CqeType::UD_RECEIVE, flags)
            .with_source_qp_high((from >> 16) as u8);
        cx.stage(self.recv_cq, Cqe { body: body.to_words(), control }, fragment.tag.solicited());
        count(&mut cx.counters.served, WqeType::SEND, length - HEADER_BYTES, 1);
        Ok(())
    }

    /// Takes the consequences of having refused a datagram. Only a bad receive stops the QP.
    #[cold]
    pub fn on_datagram_refused(&mut self, fragment: Fragment, refusal: Refusal, cx: &mut Context) {
        let (from, to) = (QpNum(fragment.route.from()), self.number);
        if refusal.is_about_length() {
            cx.counters.datagrams_dropped += 1;
            if self.receive_failures.len() == UNREAD_FAILURES_KEPT {
                self.receive_failures.pop_front();
            }
            let cause = cx.common.record(to, Cause::Dropped { from, to, refusal });
            self.explain_receive(ReceiveStatus::LOCAL_LENGTH.into(), &cause, &cx.common);
            self.receive_failures.push_back(cause);
            let cqe = self.fail_receive(ReceiveStatus::LOCAL_LENGTH);
            cx.stage(self.recv_cq, cqe, true);
        } else if refusal != Refusal::Malformed && matches!(Reply::from(&refusal), Reply::Fatal(_))
        {
            self.on_refused(fragment, refusal, cx);
        } else {
            record_drop(to, from, to, refusal, cx);
        }
    }
}
