//! The commands on CQs, SRQs and QPs. The provider gives only the address of each ring, so its
//! size is worked out again here.

use super::abi::{
    CreateCq, CreateQp, CreateQpReply, CreateSrq, ModifyQp, ModifySrq, ProviderQp, QpSizes,
    QueryQpReply,
};
use super::command::{Command, ring};
use super::context::{Context, Queue, Queues};
use super::events::Channel;
use super::handles::Kind;
use crate::device::codes::{self, RawAttributes};
use crate::device::failure::{Result, invalid, require};
use bnxt_re::hw::{Cqe, ReceiveGeometry, SendGeometry};
use bnxt_re::{Capabilities, Error, QpNum};
use bnxt_re_backend::{
    Attempt, Backend, CqSpec, Limits, QpSpec, ReceiveRing, ReceiveSource, SrqSpec, Subject,
    check_completion_vector, check_cq_size, check_srq_mask, check_srq_size, within,
};
use bnxt_re_emulator::Object;
use bnxt_re_os::Words;
use bnxt_re_verbs::abi::objects as raw;
use nix::errno::Errno;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The phase bit of the CQEs on the first pass through a ring.
const FIRST_PHASE: u32 = 1;
/// The range of a CQE's 16-bit send queue index.
const MAX_SEND_SLOTS: u32 = 1 << 16;

fn receive_ring(address: u64, geometry: ReceiveGeometry) -> Result<ReceiveRing> {
    Ok(ReceiveRing { ring: ring(address, geometry.words())?, geometry, registers: Arc::default() })
}

fn find_qp(queues: &Queues, qp: QpNum) -> Result<&Queue> {
    Ok(queues.get(&qp.into()).ok_or(Error::NotFound { what: "QP", handle: qp.0 })?)
}

fn remove(queues: &mut Queues, queue: impl Into<Subject>) -> Result<Queue> {
    Ok(queues.remove(&queue.into()).ok_or(Errno::EINVAL)?)
}

impl Context {
    /// The ring that a command passes for `capacity` completions, and its actual capacity.
    fn cq_ring(&self, command: &Command<'_>, capacity: u32) -> Result<(Words, u32)> {
        check_cq_size(capacity, Limits::of(self.nic.profile()).max_cqe)?;
        let entries = self.depths()?.entries(capacity);
        Ok((ring(command.provider_part(), entries as usize * Cqe::WORDS)?, entries - 1))
    }

    pub fn create_cq(self: &Arc<Self>, command: &mut Command<'_>) -> Result {
        let request: CreateCq = command.take()?;
        check_completion_vector(request.comp_vector)?;
        let (ring, capacity) = self.cq_ring(command, request.cqe)?;
        let channel = (request.comp_channel >= 0)
            .then(|| Channel::find(request.comp_channel, self))
            .transpose()?;
        let mut queues = self.queues()?;
        let cq = self.nic.create_cq(CqSpec { ring, registers: Arc::default() })?;
        channel.map(|channel| self.nic.attach_channel(cq, channel)).transpose()?;
        let queue = Queue { user_handle: request.user_handle, ..Queue::default() };
        let check = |events, acks| queue.check_acks(events, acks, &self.nic, Object::Cq(cq));
        check(&queue.completion_events, offset_of!(raw::Cq, comp_events_completed));
        check(&queue.async_events, offset_of!(raw::Cq, async_events_completed));
        queues.insert(cq.into(), queue);
        command.reply([self.handles.add(Kind::Cq, cq.0), capacity], [cq.0, 0, FIRST_PHASE])
    }

    pub fn resize_cq(&self, command: &mut Command<'_>) -> Result {
        let [cq, capacity] = command.take()?;
        let (ring, capacity) = self.cq_ring(command, capacity)?;
        self.nic.resize_cq(self.cq(cq)?, ring)?;
        command.reply(capacity, ())
    }

    /// `POLL_CQ`. The provider sends it only so that the kernel can unpin a resized CQ's old ring.
    pub fn finish_resize(&self, command: &mut Command<'_>) -> Result {
        self.cq(command.take()?)?;
        command.reply(0_u32, ())
    }

    pub fn destroy_cq(&self, command: &mut Command<'_>) -> Result {
        let (handle, mut queues) = (command.take()?, self.queues()?);
        let cq = self.cq(handle)?;
        self.handles.remove(Kind::Cq, handle, |_| self.nic.destroy_cq(cq))?;
        let Queue { completion_events, async_events, .. } = remove(&mut queues, cq)?;
        command.reply([completion_events, async_events].map(|read| read.load(Relaxed)), ())
    }

    pub fn create_srq(&self, command: &mut Command<'_>) -> Result {
        let CreateSrq { user_handle, pd, max_wr, max_sge, srq_limit: limit } = command.take()?;
        check_srq_size(max_wr, max_sge, &Limits::of(self.nic.profile()))?;
        let geometry = ReceiveGeometry::shared(self.depths()?, max_wr);
        let receives = receive_ring(command.provider_part(), geometry)?;
        let mut queues = self.queues()?;
        let srq = self.nic.create_srq(SrqSpec { pd: self.pd(pd)?, receives, limit })?;
        let sizes = QpSizes { max_recv_wr: max_wr, max_recv_sge: max_sge, ..QpSizes::default() };
        let queue = Queue { user_handle, sizes, ..Queue::default() };
        let acks = offset_of!(raw::Srq, events_completed);
        queue.check_acks(&queue.async_events, acks, &self.nic, Object::Srq(srq));
        queues.insert(srq.into(), queue);
        command.reply([self.handles.add(Kind::Srq, srq.0), max_wr, max_sge, srq.0], srq.0)
    }

    pub fn modify_srq(&self, command: &mut Command<'_>) -> Result {
        let request: ModifySrq = command.take()?;
        check_srq_mask(request.attr_mask)?;
        Ok(self.nic.set_srq_limit(self.srq(request.srq)?, request.srq_limit)?)
    }

    pub fn query_srq(&self, command: &mut Command<'_>) -> Result {
        let (srq, queues) = (self.srq(command.take()?)?, self.queues()?);
        let missing = Error::NotFound { what: "SRQ", handle: srq.0 };
        let sizes = queues.get(&srq.into()).ok_or(missing)?.sizes;
        command.reply([sizes.max_recv_wr, sizes.max_recv_sge, self.nic.srq_limit(srq)?], ())
    }

    pub fn destroy_srq(&self, command: &mut Command<'_>) -> Result {
        let (handle, mut queues) = (command.take()?, self.queues()?);
        let srq = self.srq(handle)?;
        self.handles.remove(Kind::Srq, handle, |_| self.nic.destroy_srq(srq))?;
        command.reply(remove(&mut queues, srq)?.async_events.load(Relaxed), ())
    }

    pub fn create_qp(&self, command: &mut Command<'_>) -> Result {
        let request: CreateQp = command.take()?;
        let rings: ProviderQp = command.provider_part();
        let (profile, depths, on_srq) = (self.nic.profile(), self.depths()?, request.is_srq != 0);
        let transport = codes::transport(request.qp_type.into())?;
        let asked = copy_fields!(request.sizes => Capabilities {}
            max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline);
        let Capabilities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline } =
            asked.granted(profile, on_srq)?;
        let sizes = QpSizes { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline };

        let mut geometry =
            SendGeometry::new(profile, depths, max_send_wr, max_send_sge, max_inline);
        if geometry.variable {
            let too_small = invalid("the send ring is too small for its sizes");
            require(rings.send_slots >= geometry.slots, too_small)?;
            within("the send ring's slots", rings.send_slots, MAX_SEND_SLOTS)?;
            geometry.slots = rings.send_slots;
        }
        let receives = if on_srq {
            ReceiveSource::Shared(self.srq(request.srq)?)
        } else {
            let geometry = ReceiveGeometry::own(profile, depths, max_recv_wr, max_recv_sge);
            ReceiveSource::Own(receive_ring(rings.receive_ring, geometry)?)
        };
        let mut queues = self.queues()?;
        let qp = self.nic.create_qp(QpSpec {
            pd: self.pd(request.pd)?,
            transport,
            handle: rings.handle,
            send_ring: ring(rings.send_ring, geometry.words())?,
            send_geometry: geometry,
            receives,
            send_cq: self.cq(request.send_cq)?,
            recv_cq: self.cq(request.recv_cq)?,
        })?;
        let CreateQp { user_handle, qp_type, sq_sig_all, .. } = request;
        let queue = Queue { user_handle, sizes, qp_type, sq_sig_all, ..Queue::default() };
        let acks = offset_of!(raw::Qp, events_completed);
        queue.check_acks(&queue.async_events, acks, &self.nic, Object::Qp(qp));
        queues.insert(qp.into(), queue);
        let handle = self.handles.add(Kind::Qp, qp.0);
        command.reply(CreateQpReply { handle, number: qp.0, sizes, _reserved: 0 }, qp.0)
    }

    pub fn modify_qp(&self, command: &mut Command<'_>) -> Result {
        let request: ModifyQp = command.take()?;
        let qp = self.qp(request.qp)?;
        let transport = codes::transport(find_qp(&*self.queues()?, qp)?.qp_type.into())?;
        let describe = || Ok((transport, self.nic.query_qp(qp)?));
        let change = request.attributes().decode_change(&self.nic, describe);
        let refused = |error| Attempt::of("modify_qp").on(qp).refused(error, &*self.nic);
        self.nic.modify_qp(qp, &change.map_err(refused)?)?;
        // The extended form's reply holds a mask of its optional fields, and its own length.
        command.reply([0_u32, 8], ())
    }

    pub fn query_qp(&self, command: &mut Command<'_>) -> Result {
        let (qp, queues) = (self.qp(command.take()?)?, self.queues()?);
        let &Queue { sizes, sq_sig_all, .. } = find_qp(&queues, qp)?;
        let attributes = RawAttributes::encode(&self.nic.query_qp(qp)?);
        command.reply(QueryQpReply::new(&attributes, sizes, sq_sig_all), ())
    }

    pub fn destroy_qp(&self, command: &mut Command<'_>) -> Result {
        let (handle, mut queues) = (command.take()?, self.queues()?);
        let qp = self.qp(handle)?;
        self.handles.remove(Kind::Qp, handle, |_| self.nic.destroy_qp(qp))?;
        command.reply(remove(&mut queues, qp)?.async_events.load(Relaxed), ())
    }
}
