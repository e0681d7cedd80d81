//! The driver on a device that does nothing. Each request is opaque, as a C caller's would be.

use crate::mock_device::{self, MockDevice};
use crate::{BATCH, CHAIN, Post, Subject};
use bnxt_re::hw::{CqeControl, CqeType};
use bnxt_re::internals::driver::{Cq, Inline, Opcode, Payload, Qp, SendFlags, SendRequest};
use bnxt_re::{Mtu, Profile, Result, Sge};
use std::hint::black_box;
use std::sync::Arc;

pub struct Alone {
    device: Arc<MockDevice<false>>,
    cq: Arc<Cq<()>>,
    qp: Qp<()>,
    sends_done: u64,
}

const ONE_SGE: &[Sge] = &[Sge::new(0x1000, 1, 8)];

fn signalled(opcode: Opcode) -> SendRequest {
    SendRequest { opcode, flags: SendFlags::SIGNALLED, ..SendRequest::default() }
}

impl Alone {
    pub fn new(profile: Profile) -> Result<Self> {
        let (device, depth) = (MockDevice::new(profile), BATCH as u32);
        let cq = Arc::new(Cq::create(device.clone(), depth)?);
        let mut qp = Qp::create(mock_device::config(&cq, [depth, depth, 1, 1, 16]))?;
        mock_device::start(&mut qp, 0, Mtu::B4096);
        Ok(Self { device, cq, qp, sends_done: 0 })
    }

    #[inline(never)]
    fn post(&mut self, count: usize, request: &SendRequest, data: impl Payload<()> + Copy) {
        for _ in 0..count {
            black_box(&mut self.qp.send).post(black_box(request), black_box(data)).unwrap();
        }
    }

    #[inline(never)]
    fn post_chains(&mut self, request: &SendRequest) {
        for _ in 0..BATCH / CHAIN {
            let mut chain = black_box(&mut self.qp.send).chain();
            for _ in 0..black_box(CHAIN) {
                chain.push(black_box(request), black_box(ONE_SGE)).unwrap();
            }
        }
    }

    fn complete(&self, kind: CqeType, [first, second]: [u64; 2]) {
        let control = CqeControl::new().with_kind(kind).into_bits();
        self.device.complete(self.cq.id(), [first, second, 0, control].map(u64::to_le));
    }
}

impl Subject for Alone {
    fn post_sends(&mut self, post: Post) {
        let (send, bytes) = (signalled(Opcode::SEND), Inline(&[&[7; 8]]));
        match post {
            Post::InlineSend => self.post(BATCH, &send, bytes),
            Post::UnsignalledSend => {
                self.post(BATCH - 1, &SendRequest { flags: SendFlags::empty(), ..send }, bytes);
                self.post(1, &send, bytes);
            }
            Post::Write => self.post(BATCH, &signalled(Opcode::RDMA_WRITE), ONE_SGE),
            Post::FetchAdd => self.post(BATCH, &signalled(Opcode::ATOMIC_FETCH_AND_ADD), ONE_SGE),
            Post::WriteChain => self.post_chains(&signalled(Opcode::RDMA_WRITE)),
        }
    }

    fn post_receives(&mut self) {
        let queue = self.qp.receive.as_mut().expect("the QP has no SRQ");
        for _ in 0..BATCH {
            black_box(&mut *queue).post(black_box(0), black_box(ONE_SGE)).unwrap();
        }
    }

    fn complete_sends(&mut self, post: Post) {
        let spec = self.device.state().qps[&self.qp.number().0].clone();
        let step = if post == Post::UnsignalledSend { BATCH } else { 1 };
        for _ in 0..BATCH / step {
            self.sends_done += step as u64;
            let index = self.sends_done % u64::from(spec.send_geometry.indices());
            self.complete(CqeType::REQUESTER, [spec.handle, index]);
        }
    }

    fn complete_receives(&mut self) {
        let handle = self.device.state().qps[&self.qp.number().0].handle;
        (0..BATCH).for_each(|_| self.complete(CqeType::RC_RECEIVE, [8, handle]));
    }

    fn poll(&mut self, count: usize, per_call: usize) {
        let cq = &*self.cq;
        if per_call == 1 {
            for _ in 0..count {
                black_box(black_box(cq).poll_one().unwrap().expect("a CQE is waiting").work);
            }
            return;
        }
        for _ in 0..count / per_call {
            let polled = black_box(cq).poll(per_call, |polled| _ = black_box(polled.work));
            assert!(polled.unwrap() == per_call);
        }
    }

    fn poll_empty(&mut self) {
        let cq = &*self.cq;
        for _ in 0..BATCH {
            assert!(black_box(cq).poll_one().unwrap().is_none());
        }
    }
}
