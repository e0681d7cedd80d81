//! The [`Port`] of an engine or a connection manager, on UDP sockets.

use super::reuseport::{GroupMember, PROBE_BYTES, coarse_time};
use super::socket::{FLOW_INFO, GRO};
use crate::fabric::{BLOCK_SIZE, Fabric};
use crate::transport::roce::{
    Batch, DEFAULT_RECEIVE_BUFFER, Entry, Header, Interface, IpUdpFields, Port, UDP_PORT,
};
use bnxt_re_backend::{OsContext, QpNum, Result};
use bnxt_re_os::{Datagrams, Label, uncancelled};
use nix::sys::socket::{getsockopt, sockopt::RcvBuf};
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// The largest datagram that UDP GRO produces.
const DATAGRAM_BYTES: usize = 1 << 16;
const IN_USE_ADVICE: &str = ", which another fabric, another user or the kernel's Soft-RoCE holds \
    (join that fabric, or use another address)";

pub struct UdpPort {
    member: GroupMember,
    /// The blocks of QP numbers that this port owns.
    blocks: BTreeSet<u32>,
    arrivals: Datagrams,
    /// The time of the last read, if that found the socket empty.
    empty_at: Option<Duration>,
}

fn envelope(label: &Label, interface: &Interface) -> IpUdpFields {
    let ((source, source_port), family) = (label.sender(), interface.family());
    let number = |setting| label.get(setting).map_or(0, i32::from_ne_bytes);
    IpUdpFields {
        source_port,
        hop_limit: number(family.hop_limit) as u8,
        traffic_class: number(family.traffic_class) as u8,
        flow_label: label.get(FLOW_INFO).map_or(0, u32::from_be_bytes) & 0xf_ffff,
        ..IpUdpFields::between(source, interface.gid())
    }
}

impl UdpPort {
    pub fn open(fabric: &Fabric, interface: &Interface, is_cm: bool) -> Result<Self> {
        let action = format!("listen on UDP port {UDP_PORT} of {}", interface.address);
        let member = uncancelled(|| GroupMember::join(fabric, interface, is_cm));
        let is_in_use = member.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        let member = member.in_order_to(action + if is_in_use { IN_USE_ADVICE } else { "" })?;
        // Block 0 holds QP 1.
        let blocks = is_cm.then_some(0).into_iter().collect();
        Ok(Self { member, blocks, arrivals: Datagrams::default(), empty_at: None })
    }
}

impl Port for UdpPort {
    fn adopt(&mut self, qp: QpNum) -> Result<()> {
        let block = qp.0 / BLOCK_SIZE;
        if !self.blocks.contains(&block) {
            uncancelled(|| self.member.adopt(block)).in_order_to(
                "have the kernel steer more QPs' packets at this address (its filter takes about \
                 2,000 blocks of 64, or fewer if net.core.optmem_max is small)",
            )?;
            self.blocks.insert(block);
        }
        Ok(())
    }

    fn send(&mut self, batch: &mut Batch) {
        self.member.sender.send(batch);
        self.member.check_for_deaths(coarse_time());
    }

    fn receive(&mut self, Batch { bytes, entries }: &mut Batch) {
        let (room, now) = (DATAGRAM_BYTES.min(bytes.len()), coarse_time());
        // A thread that busy-polls the socket gets the first datagram without a search for more.
        let wanted = if self.empty_at == Some(now) { room } else { bytes.len() };
        self.arrivals.receive(self.member.socket().as_fd(), &mut bytes[..wanted], room);
        self.empty_at = self.arrivals.labels.is_empty().then_some(now);
        for label in &self.arrivals.labels {
            let first = envelope(label, &self.member.sender.interface);
            let size = label.get(GRO).map_or(room, |size| i32::from_ne_bytes(size) as usize);
            for (identification, start) in (0..).zip(label.range.clone().step_by(size.max(1))) {
                let range = start..label.range.end.min(start + size);
                let (packet, envelope) =
                    (&bytes[range.clone()], IpUdpFields { identification, ..first });
                if self.member.is_probe(packet) {
                    let range = start + PROBE_BYTES..range.end;
                    let forwarded = self.member.receive_probe(packet);
                    entries.extend(forwarded.map(|envelope| Entry {
                        range,
                        envelope,
                        damage: None,
                    }));
                    continue;
                }
                let block = Header::destination(packet).map(|qp| qp.0 / BLOCK_SIZE);
                let is_forwarded = block.is_some_and(|block| {
                    !self.blocks.contains(&block)
                        && packet.len() <= Batch::LARGEST
                        && self.member.forward(block, &envelope, packet, identification == 0)
                });
                // A packet that no socket owns stays here, for the engine to reject.
                if !is_forwarded {
                    entries.push(Entry { range, envelope, damage: None });
                }
            }
        }
        self.member.check_for_deaths(now);
    }

    fn receive_buffer(&self) -> u32 {
        getsockopt(&self.member.socket().as_fd(), RcvBuf)
            .map_or(DEFAULT_RECEIVE_BUFFER, |it| it as u32)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.member.socket().as_fd())
    }
}
