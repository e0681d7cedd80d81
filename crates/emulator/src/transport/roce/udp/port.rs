//! An engine's or a connection manager's end of the network.

use super::Interface;
use super::sharing::{NOTE_BYTES, Share, coarse_time};
use super::socket::{COALESCE, FLOW};
use crate::fabric::{BLOCK_SIZE, Fabric};
use crate::transport::roce::{
    Batch, DEFAULT_RECEIVE_BUFFER, Entry, Envelope, Header, Port, UDP_PORT,
};
use bnxt_re_backend::{Error, OsContext, QpNum, Result};
use bnxt_re_os::{Datagrams, Label, uncancelled};
use nix::sys::socket::{getsockopt, sockopt::RcvBuf};
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// The most that the kernel joins into one datagram.
const DATAGRAM_BYTES: usize = 1 << 16;

pub struct UdpPort {
    share: Share,
    /// The blocks of QP numbers whose packets are ours.
    blocks: BTreeSet<u32>,
    arrivals: Datagrams,
    /// When the socket was last read, if it was empty.
    empty_at: Option<Duration>,
}

fn envelope(label: &Label, interface: &Interface) -> Envelope {
    let ((source, source_port), family) = (label.sender(), interface.family());
    let number = |setting| label.get(setting).map_or(0, i32::from_ne_bytes);
    Envelope {
        source_port,
        hop_limit: number(family.hop_limit) as u8,
        traffic_class: number(family.traffic_class) as u8,
        flow_label: label.get(FLOW).map_or(0, u32::from_be_bytes) & 0xf_ffff,
        ..Envelope::between(source, interface.gid())
    }
}

impl UdpPort {
    pub fn open(fabric: &Fabric, interface: &Interface, is_manager: bool) -> Result<Self> {
        let action = format!("listen on UDP port {UDP_PORT} of {}", interface.address);
        let share =
            uncancelled(|| Share::take(fabric, interface, is_manager)).map_err(|error| {
                let action = match error.kind() {
                    ErrorKind::AddrInUse => format!(
                        "{action}, which another fabric, another user or the kernel's Soft-RoCE \
                     holds (join that fabric, or use another address)"
                    ),
                    _ => action,
                };
                Error::Os { action, error }
            })?;
        let blocks = is_manager.then_some(0).into_iter().collect();
        Ok(Self { share, blocks, arrivals: Datagrams::default(), empty_at: None })
    }
}

impl Port for UdpPort {
    fn adopt(&mut self, qp: QpNum) -> Result<()> {
        let block = qp.0 / BLOCK_SIZE;
        if !self.blocks.contains(&block) {
            uncancelled(|| self.share.adopt(block)).in_order_to(
                "have the kernel steer more QPs' packets at this address (its filter takes about \
                 2,000 blocks of 64, or fewer if net.core.optmem_max is small)",
            )?;
            self.blocks.insert(block);
        }
        Ok(())
    }

    fn send(&mut self, batch: &mut Batch) {
        self.share.sender.send(batch);
        self.share.review(coarse_time());
    }

    fn receive(&mut self, Batch { bytes, entries }: &mut Batch) {
        let (room, now) = (DATAGRAM_BYTES.min(bytes.len()), coarse_time());
        // A thread that spins on the socket wants the first datagram, and no look for a second.
        let wanted = if self.empty_at == Some(now) { room } else { bytes.len() };
        self.arrivals.receive(self.share.socket().as_fd(), &mut bytes[..wanted], room);
        self.empty_at = self.arrivals.labels.is_empty().then_some(now);
        for label in &self.arrivals.labels {
            let first = envelope(label, &self.share.sender.interface);
            let size = label.get(COALESCE).map_or(room, |size| i32::from_ne_bytes(size) as usize);
            for (identification, start) in (0..).zip(label.range.clone().step_by(size.max(1))) {
                let range = start..label.range.end.min(start + size);
                let (packet, envelope) =
                    (&bytes[range.clone()], Envelope { identification, ..first });
                if self.share.is_note(packet) {
                    let range = start + NOTE_BYTES..range.end;
                    let passed = self.share.hear(packet);
                    entries.extend(passed.map(|envelope| Entry { range, envelope, damage: None }));
                    continue;
                }
                let block = Header::destination(packet).map(|qp| qp.0 / BLOCK_SIZE);
                let is_passed_on = block.is_some_and(|block| {
                    !self.blocks.contains(&block)
                        && packet.len() <= Batch::LARGEST
                        && self.share.pass_on(block, &envelope, packet, identification == 0)
                });
                // What is nobody's is ours to reject.
                if !is_passed_on {
                    entries.push(Entry { range, envelope, damage: None });
                }
            }
        }
        self.share.review(now);
    }

    fn receive_buffer(&self) -> u32 {
        getsockopt(&self.share.socket().as_fd(), RcvBuf)
            .map_or(DEFAULT_RECEIVE_BUFFER, |it| it as u32)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.share.socket().as_fd())
    }
}
