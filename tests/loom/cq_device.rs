//! A device that is one real `CqWriter` behind a lock, as in an engine.

use bnxt_re::hw::{Cqe, CqeControl, CqeType, RcCqe};
use bnxt_re_backend::*;
use bnxt_re_emulator::CqWriter;
use bnxt_re_os::{DoorbellRegister, Words};
use loom::sync::Mutex;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct CqDevice {
    writer: OnceLock<Mutex<CqWriter>>,
    qp_handle: OnceLock<u64>,
}

impl CqDevice {
    fn with_writer<R>(&self, act: impl FnOnce(&mut CqWriter) -> R) -> R {
        act(&mut self.writer.get().expect("the CQ exists").lock().unwrap())
    }

    fn received(&self, length: u32) -> Cqe {
        let handle = *self.qp_handle.get().expect("the QP exists");
        let body = RcCqe { length: length.into(), handle: handle.into(), ..RcCqe::default() };
        let control = CqeControl::new().with_kind(CqeType::RC_RECEIVE);
        Cqe { body: body.to_words(), control }
    }

    /// Completes the QP's next receive, and says whether the CQ had room.
    pub fn complete(&self, length: u32, solicited: bool) -> bool {
        self.with_writer(|writer| writer.push(self.received(length), solicited).is_ok())
    }

    /// Completes a receive for each length in one batch, and runs `acknowledge` before publishing
    /// it.
    pub fn complete_batch(&self, lengths: Range<u32>, acknowledge: impl FnOnce()) {
        self.with_writer(|writer| {
            let mut batch = writer.batch(lengths.len() as u32);
            lengths.for_each(|length| batch.push(self.received(length)));
            acknowledge();
            batch.publish();
        });
    }
}

impl DoorbellPage for CqDevice {
    fn doorbell(&self, register: &DoorbellRegister) {
        self.with_writer(|writer| writer.doorbell(register.read()));
    }
}

impl Backend for CqDevice {
    fn profile(&self) -> bnxt_re::Profile {
        bnxt_re::Profile::Thor2
    }

    fn create_cq(&self, spec: CqSpec) -> Result<CqId> {
        let writer = Mutex::new(CqWriter::new(CqId(1), spec, true)?);
        assert!(self.writer.set(writer).is_ok(), "it has one CQ");
        Ok(CqId(1))
    }

    fn attach_channel(&self, _: CqId, channel: Arc<EventQueue<CqId>>) -> Result<()> {
        self.with_writer(|writer| writer.attach(channel));
        Ok(())
    }

    fn resize_cq(&self, _: CqId, ring: Words) -> Result<()> {
        self.with_writer(|writer| writer.resize(ring))
    }

    fn progress(&self, _: CqId) -> Progress {
        Progress::Idle
    }

    fn create_qp(&self, spec: QpSpec) -> Result<QpNum> {
        self.qp_handle.set(spec.handle).expect("it has one QP");
        Ok(QpNum(1))
    }

    fn modify_qp(&self, _: QpNum, _: &QpAttributes) -> Result<()> {
        Ok(())
    }

    fn destroy_qp(&self, _: QpNum) -> Result<()> {
        Ok(())
    }

    fn destroy_cq(&self, _: CqId) -> Result<()> {
        Ok(())
    }

    fn cause(&self, _: QpNum, _: Side) -> Option<Arc<Cause>> {
        unreachable!("no request fails")
    }

    fn check_cq(&self, _: CqId) -> Result<()> {
        unreachable!("progress never stops")
    }

    fn query_qp(&self, _: QpNum) -> Result<QpAttributes> {
        unreachable!("the QP stays in INIT")
    }

    fn create_srq(&self, _: SrqSpec) -> Result<SrqId> {
        unreachable!("it has no SRQ")
    }

    fn set_srq_limit(&self, _: SrqId, _: u32) -> Result<()> {
        unreachable!("it has no SRQ")
    }

    fn srq_limit(&self, _: SrqId) -> Result<u32> {
        unreachable!("it has no SRQ")
    }

    fn destroy_srq(&self, _: SrqId) -> Result<()> {
        unreachable!("it has no SRQ")
    }
}
