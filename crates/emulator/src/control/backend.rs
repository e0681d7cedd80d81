//! The NIC's implementation of the driver's [`Backend`] trait.

use super::Nic;
use super::objects::{Objects, QpUses, Queue};
use super::registration::Rights;
use crate::common::{AddressHandle, Destination, bits};
use crate::cq::CqWriter;
use crate::engine::Engine;
use crate::hooks::Object;
use crate::memory::Region;
use crate::port::{MAX_AH, MAX_CQ, MAX_QP};
use crate::progress::SendPage;
use crate::qp::{Placed, Placements, ReceiveReader};
use bnxt_re_backend::{
    AhId, Attempt, Backend, Call, Cause, CqId, CqSpec, CqUsage, DoorbellPage, DriverDiagnostic,
    Error, EventQueue, Key, Path, PdId, Progress, QpAttributes, QpNum, QpSpec, QpState,
    ReceiveSource, RegionFlags, RegionMemory, Result, Side, SrqId, SrqSpec, WindowType, within,
};
use bnxt_re_hw::Profile;
use bnxt_re_os::Words;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

/// Selects an engine's CQs or its SRQs.
type QueueTable<T> = fn(&mut Engine) -> &mut Placements<T>;
const CQS: QueueTable<CqWriter> = |engine| &mut engine.cx.cqs;
const SRQS: QueueTable<ReceiveReader> = |engine| &mut engine.cx.srqs;

fn missing(what: &'static str, handle: u32) -> Error {
    Error::NotFound { what, handle }
}

impl Nic {
    /// Runs `act` on a QP's engine and slot.
    pub(crate) fn with_qp<R>(
        &self,
        qp: QpNum,
        act: impl FnOnce(&mut Engine, usize) -> R,
    ) -> Result<R> {
        self.check_owner()?;
        let location = self.common.location(qp.0).ok_or_else(|| missing("QP", qp.0))?;
        let mut engine = self.engines.cells[location.engine].engine.lock();
        // The QP may have been destroyed since the look-up.
        if engine.qps.get(location.slot).is_none_or(|found| found.number() != qp) {
            return Err(missing("QP", qp.0));
        }
        Ok(act(&mut engine, location.slot))
    }

    pub(crate) fn with_cq<R>(&self, cq: CqId, act: impl FnOnce(&mut CqWriter) -> R) -> Result<R> {
        self.check_owner()?;
        // Arming calls this, so a CQ that is in an engine is found without the object table's lock.
        match self.engines.engines_of(cq).next().filter(|_| (cq.0 as usize) < MAX_CQ) {
            Some(cell) => cell.engine.lock().cx.cqs.with(cq.0, act),
            None => self.with_queue(self.objects()?.cqs.get(cq.0)?, CQS, cq.0, act),
        }
        .ok_or_else(|| missing("CQ", cq.0))
    }

    pub(crate) fn with_srq<R>(
        &self,
        srq: SrqId,
        act: impl FnOnce(&mut ReceiveReader) -> R,
    ) -> Result<R> {
        self.with_queue(&mut self.objects()?.srqs.get(srq.0)?.1, SRQS, srq.0, act)
            .ok_or_else(|| missing("SRQ", srq.0))
    }

    fn with_queue<T, R>(
        &self,
        queue: &mut Queue<T>,
        table: QueueTable<T>,
        id: u32,
        act: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        match bits(queue.engines).next() {
            Some(holder) => table(&mut self.engines.cells[holder].engine.lock()).with(id, act),
            None => queue.unplaced.as_mut().map(act),
        }
    }

    /// Gives an engine access to a queue, which becomes shared if another engine has it.
    fn add_to_engine<T>(&self, queue: &mut Queue<T>, table: QueueTable<T>, id: u32, engine: usize) {
        if queue.engines & 1 << engine == 0 {
            let placed = match bits(queue.engines).next() {
                Some(holder) => table(&mut self.engines.cells[holder].engine.lock()).share(id),
                None => queue.unplaced.take().map_or(Placed::Absent, Placed::Own),
            };
            table(&mut self.engines.cells[engine].engine.lock()).set(id, placed);
            queue.engines |= 1 << engine;
        }
    }

    fn remove_from_engines<T>(&self, queue: Queue<T>, table: QueueTable<T>, id: u32) {
        bits(queue.engines).for_each(|holder| {
            table(&mut self.engines.cells[holder].engine.lock()).set(id, Placed::Absent)
        });
    }

    /// Makes a call that destroys `object`. If the object is busy, the error names its users.
    fn destroy(
        &self,
        call: Call,
        object: Object,
        remove: impl FnOnce(&mut Objects) -> Result<()>,
    ) -> Result<()> {
        self.control(call, || {
            let mut objects = self.objects()?;
            remove(&mut objects)
                .map_err(|error| objects.name_users(error, object, &self.common))?;
            self.common.observe(|hooks| hooks.destroyed(object));
            Ok(())
        })
    }
}

impl Backend for Nic {
    fn profile(&self) -> Profile {
        self.profile
    }

    fn alloc_pd(&self) -> Result<PdId> {
        self.control(Call::AllocPd, || {
            let pd = PdId(self.objects()?.pds.insert(|_| Ok(()))?);
            self.common.observe(|hooks| hooks.created(Object::Pd(pd)));
            Ok(pd)
        })
    }

    fn dealloc_pd(&self, pd: PdId) -> Result<()> {
        self.destroy(Call::DeallocPd, Object::Pd(pd), |objects| objects.pds.remove(pd.0))
    }

    fn reg_mr(&self, pd: PdId, memory: RegionMemory, iova: u64, flags: RegionFlags) -> Result<Key> {
        let checked = Rights::decode(flags).and_then(|it| Ok((it, it.acquire(memory, iova)?)));
        let (rights, memory) =
            checked.map_err(|error| Attempt::of(Call::RegMr.name()).refused(error, self))?;
        self.control(Call::RegMr, || {
            let start = rights.start(&memory, iova)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            // The clone keeps a failure from unpinning the memory under the key table's lock.
            let key =
                self.common.keys_mut().add_region(pd, rights.access, start, memory.clone())?;
            self.observe_region(key);
            objects.pds.count_user(pd.0, 1);
            Ok(key)
        })
    }

    fn rereg_mr(
        &self,
        key: Key,
        pd: PdId,
        memory: Option<RegionMemory>,
        iova: u64,
        flags: RegionFlags,
    ) -> Result<()> {
        let checked = Rights::decode(flags).and_then(|rights| match memory {
            Some(memory) => Ok((rights, rights.acquire(memory, iova)?)),
            None => Ok((rights, self.reuse_pages(key, rights, iova)?)),
        });
        let (rights, memory) =
            checked.map_err(|error| Attempt::of(Call::ReregMr.name()).refused(error, self))?;
        self.control(Call::ReregMr, || {
            let start = rights.start(&memory, iova)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let new = Region { key, pd, access: rights.access, start, memory: memory.clone() };
            let old = self.common.keys_mut().replace_region(new);
            let old =
                old.map_err(|error| objects.name_users(error, Object::Region(key), &self.common))?;
            objects.pds.count_user(pd.0, 1);
            drop(objects);
            let released = self.release_region(old);
            self.observe_region(key);
            released
        })
    }

    fn unbind_windows(&self, region: Key) -> Result<()> {
        self.check_owner().map(|()| self.common.keys_mut().close_windows(region))
    }

    fn dereg_mr(&self, key: Key) -> Result<()> {
        self.control(Call::DeregMr, || {
            self.check_owner()?;
            let removed = self.common.keys_mut().remove_region(key);
            self.release_region(removed.map_err(|error| match error {
                Error::Busy { .. } => self.in_use(Object::Region(key)),
                other => other,
            })?)
        })
    }

    fn alloc_mw(&self, pd: PdId, kind: WindowType) -> Result<Key> {
        self.control(Call::AllocMw, || {
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let key = self.common.keys_mut().add_window(pd, kind)?;
            self.common.observe(|hooks| hooks.created(Object::Window(key)));
            objects.pds.count_user(pd.0, 1);
            Ok(key)
        })
    }

    fn dealloc_mw(&self, key: Key) -> Result<()> {
        self.destroy(Call::DeallocMw, Object::Window(key), |objects| {
            let pd = self.common.keys_mut().remove_window(key)?;
            objects.pds.count_user(pd.0, -1);
            Ok(())
        })
    }

    fn create_ah(&self, pd: PdId, path: Path) -> Result<AhId> {
        self.control(Call::CreateAh, || {
            let destination = Destination::resolve(path, &self.common)?;
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let mut handles = self.common.address_handles.lock();
            if handles.len() == MAX_AH {
                return Err(Error::Exhausted { what: "address handles", limit: MAX_AH });
            }
            objects.pds.count_user(pd.0, 1);
            let ah = AhId(handles.insert(AddressHandle { pd, destination }) as u32);
            self.common.observe(|hooks| hooks.created(Object::AddressHandle(ah)));
            Ok(ah)
        })
    }

    fn destroy_ah(&self, ah: AhId) -> Result<()> {
        self.destroy(Call::DestroyAh, Object::AddressHandle(ah), |objects| {
            let handle = self.common.address_handles.remove(ah);
            objects.pds.count_user(handle.ok_or(missing("address handle", ah.0))?.pd.0, -1);
            Ok(())
        })
    }

    fn create_cq(&self, spec: CqSpec) -> Result<CqId> {
        self.control(Call::CreateCq, || {
            let toggles = self.profile == Profile::Thor2;
            let (mut objects, registers) = (self.objects()?, spec.registers.clone());
            let make = |id| {
                let writer = CqWriter::new(CqId(id), spec, toggles)?;
                self.common.observe_doorbells(&registers);
                self.common
                    .observe(|hooks| hooks.cq_created(CqId(id), writer.entries(), &registers));
                Ok(Queue::new(writer))
            };
            objects.cqs.insert(make).map(CqId)
        })
    }

    fn attach_channel(&self, cq: CqId, channel: Arc<EventQueue<CqId>>) -> Result<()> {
        self.with_cq(cq, |writer| writer.attach(channel))
    }

    fn resize_cq(&self, cq: CqId, ring: Words) -> Result<()> {
        self.control_on(Call::ResizeCq, Some(cq.into()), || {
            self.with_cq(cq, |writer| {
                writer.resize(ring)?;
                self.common.observe(|hooks| hooks.cq_resized(cq, writer.entries()));
                Ok(())
            })?
        })
    }

    fn check_cq(&self, cq: CqId) -> Result<()> {
        let Some(cause) = self.with_cq(cq, |writer| writer.failure())? else { return Ok(()) };
        Err(Error::Failed { summary: "the CQ has stopped".into(), cause: Some(Arc::new(cause)) })
    }

    fn destroy_cq(&self, cq: CqId) -> Result<()> {
        self.destroy(Call::DestroyCq, Object::Cq(cq), |objects| {
            let queue = objects.cqs.remove(cq.0)?;
            self.common.cq_engines(cq).store(0, Release);
            self.remove_from_engines(queue, CQS, cq.0);
            self.common.events.discard(cq);
            if objects.cqs.count() == 0 {
                self.engines.close_sleep_sets();
            }
            Ok(())
        })
    }

    fn create_srq(&self, SrqSpec { pd, receives, limit }: SrqSpec) -> Result<SrqId> {
        self.control(Call::CreateSrq, || {
            let mut objects = self.objects()?;
            objects.pds.get(pd.0)?;
            let entries = receives.geometry.entries;
            self.common.observe_doorbells(&receives.registers);
            let mut reader = ReceiveReader::new(receives, pd)?;
            reader.limit = if limit <= reader.capacity() { limit } else { 0 };
            let id = objects.srqs.insert(|_| Ok((pd, Queue::new(reader))))?;
            objects.pds.count_user(pd.0, 1);
            self.common.observe(|hooks| hooks.srq_created(SrqId(id), entries));
            Ok(SrqId(id))
        })
    }

    fn set_srq_limit(&self, srq: SrqId, limit: u32) -> Result<()> {
        self.control_on(Call::ModifySrq, Some(srq.into()), || {
            self.with_srq(srq, |reader| {
                within("srq_limit", limit, reader.capacity()).map(|()| reader.limit = limit)
            })?
        })
    }

    fn srq_limit(&self, srq: SrqId) -> Result<u32> {
        self.control(Call::QuerySrq, || self.with_srq(srq, |reader| reader.limit))
    }

    fn destroy_srq(&self, srq: SrqId) -> Result<()> {
        self.destroy(Call::DestroySrq, Object::Srq(srq), |objects| {
            let (pd, queue) = objects.srqs.remove(srq.0)?;
            objects.pds.count_user(pd.0, -1);
            self.remove_from_engines(queue, SRQS, srq.0);
            self.common.events.discard(srq);
            Ok(())
        })
    }

    fn create_qp(&self, spec: QpSpec) -> Result<QpNum> {
        self.control(Call::CreateQp, || {
            let mut objects = self.objects()?;
            if objects.qps.len() == MAX_QP {
                return Err(Error::Exhausted { what: "QPs", limit: MAX_QP });
            }
            objects.pds.get(spec.pd.0)?;
            let srq = if let ReceiveSource::Shared(srq) = spec.receives { Some(srq) } else { None };
            let cqs = [spec.send_cq, spec.recv_cq];
            let engine = objects.choose_engine(cqs, srq)?;
            let uses = QpUses { pd: spec.pd, cqs, srq, transport: spec.transport, engine };
            let number = objects.next_number(&uses, &self.common.member)?;
            for cq in cqs {
                self.add_to_engine(objects.cqs.get(cq.0)?, CQS, cq.0, engine);
                self.common.cq_engines(cq).fetch_or(1 << engine, Release);
            }
            if let Some(srq) = srq {
                self.add_to_engine(&mut objects.srqs.get(srq.0)?.1, SRQS, srq.0, engine);
            }
            self.engines.cells[engine].engine.lock().add_qp(number, spec)?;
            objects.add_qp(number, uses);
            Ok(number)
        })
    }

    fn modify_qp(&self, qp: QpNum, change: &QpAttributes) -> Result<()> {
        self.control_on(Call::ModifyQp, Some(qp.into()), || {
            let mtu = change.path_mtu.map_or(0, |mtu| mtu.bytes());
            let what = "the path MTU, which must not pass the port's active MTU,";
            within(what, mtu, self.mtu().bytes())?;
            let destination =
                change.path.map(|path| Destination::resolve(path, &self.common)).transpose()?;
            self.with_qp(qp, |engine, slot| engine.modify_qp(slot, change, destination))??;
            if !matches!(change.state, Some(QpState::Error | QpState::Reset)) {
                self.common.journal.note_success(Attempt::of(Call::ModifyQp.name()).on(qp));
            }
            Ok(())
        })
    }

    fn query_qp(&self, qp: QpNum) -> Result<QpAttributes> {
        self.control(Call::QueryQp, || self.with_qp(qp, Engine::query_qp))
    }

    fn destroy_qp(&self, qp: QpNum) -> Result<()> {
        self.control(Call::DestroyQp, || {
            let mut objects = self.objects()?;
            self.with_qp(qp, Engine::remove_qp)?;
            self.common.events.discard(qp);
            objects.remove_qp(qp);
            Ok(())
        })
    }

    fn cause(&self, qp: QpNum, side: Side) -> Option<Arc<Cause>> {
        self.with_qp(qp, |engine, slot| engine.qps[slot].cause(side)).ok()?
    }

    fn explain(&self, diagnostic: DriverDiagnostic<'_>) {
        let DriverDiagnostic::Failed { qp, request, status, cause } = diagnostic else {
            return self.common.journal.driver_refusal(diagnostic);
        };
        _ = self.with_qp(qp, |engine, slot| {
            engine.qps[slot].explain_completion(request, status, cause, &self.common)
        });
    }

    fn share_send_ids(&self, qp: QpNum, ids: Words) {
        _ = self.with_qp(qp, |engine, slot| engine.qps[slot].set_send_ids(ids));
    }

    fn share_cq_usage(&self, cq: CqId, usage: Arc<CqUsage>) {
        _ = self.with_cq(cq, |writer| writer.set_usage(usage));
    }

    fn doorbell_page(&self, qp: QpNum) -> Option<Arc<dyn DoorbellPage>> {
        let location = self.common.location(qp.0)?;
        Some(Arc::new(SendPage {
            cell: self.engines.cells[location.engine].clone(),
            slot: location.slot,
            fork_generation: self.fork_generation,
        }))
    }

    fn progress(&self, cq: CqId) -> Progress {
        self.engines.poll(cq)
    }
}
