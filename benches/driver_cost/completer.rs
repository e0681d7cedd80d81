//! The part of a device that does nothing: it only writes the CQEs, between measurements.

use crate::mock_device::{self, MockDevice};
use crate::{BATCH, Post};
use bnxt_re::hw::{CqeControl, CqeType};
use bnxt_re::{CqId, Mtu, Profile, QpNum, Result};
use bnxt_re_driver::{Cq, Qp};
use std::sync::Arc;

pub struct Completer {
    device: Arc<MockDevice<false>>,
    cq: CqId,
    qp: QpNum,
    sends_done: u64,
}

impl Completer {
    /// The QP is in RTS.
    pub fn with_queues(profile: Profile) -> Result<(Self, Arc<Cq<()>>, Qp<()>)> {
        let (device, depth) = (MockDevice::new(profile), BATCH as u32);
        let cq = Arc::new(Cq::create(device.clone(), depth)?);
        let mut qp = Qp::create(mock_device::config(&cq, [depth, depth, 1, 1, 16]))?;
        mock_device::start(&mut qp, 0, Mtu::B4096);
        Ok((Self { device, cq: cq.id(), qp: qp.number(), sends_done: 0 }, cq, qp))
    }

    fn complete(&self, kind: CqeType, [first, second]: [u64; 2]) {
        let control = CqeControl::new().with_kind(kind).into_bits();
        self.device.complete(self.cq, [first, second, 0, control].map(u64::to_le));
    }

    pub fn complete_sends(&mut self, post: Post) {
        let spec = self.device.state().qps[&self.qp.0].clone();
        let step = if post == Post::UnsignalledSend { BATCH } else { 1 };
        for _ in 0..BATCH / step {
            self.sends_done += step as u64;
            let index = self.sends_done % u64::from(spec.send_geometry.indices());
            self.complete(CqeType::REQUESTER, [spec.handle, index]);
        }
    }

    pub fn complete_receives(&mut self) {
        let handle = self.device.state().qps[&self.qp.0].handle;
        (0..BATCH).for_each(|_| self.complete(CqeType::RC_RECEIVE, [8, handle]));
    }
}
