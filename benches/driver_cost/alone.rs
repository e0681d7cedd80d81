//! The driver on a device that does nothing. Each request is opaque, as a C caller's would be.

use crate::mock_device::{self, MockDevice};
use crate::{BATCH, CHAIN, Post, Subject};
use bnxt_re::hw::{CqeControl, CqeType};
use bnxt_re::internals::driver::{Cq, Inline, Opcode, Payload, Polled, Qp, SendFlags, SendRequest};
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

/// The calling loop. The compiler must assume that the arguments, and all that they point to,
/// are read and changed between one call and the next.
#[inline(never)]
fn repeat<A>(count: usize, mut arguments: A, call: impl Fn(&mut A)) {
    let arguments = black_box(&mut arguments);
    for _ in 0..count {
        call(arguments);
        black_box(());
    }
}

impl Alone {
    pub fn new(profile: Profile) -> Result<Self> {
        let (device, depth) = (MockDevice::new(profile), BATCH as u32);
        let cq = Arc::new(Cq::create(device.clone(), depth)?);
        let mut qp = Qp::create(mock_device::config(&cq, [depth, depth, 1, 1, 16]))?;
        mock_device::start(&mut qp, 0, Mtu::B4096);
        Ok(Self { device, cq, qp, sends_done: 0 })
    }

    fn post(&mut self, count: usize, request: &SendRequest, data: impl Payload<()> + Copy) {
        repeat(count, (&mut self.qp.send, request, data), |(queue, request, data)| {
            queue.post(request, *data).unwrap();
        });
    }

    fn post_chains(&mut self, request: &SendRequest) {
        let arguments = (&mut self.qp.send, [(request, ONE_SGE); CHAIN]);
        repeat(BATCH / CHAIN, arguments, |(queue, requests)| {
            let mut chain = queue.chain();
            for (request, data) in black_box(&requests[..]) {
                chain.push(request, *data).unwrap();
            }
        });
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
        repeat(BATCH, (queue, 0, ONE_SGE), |(queue, id, data)| queue.post(*id, *data).unwrap());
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

    /// Each completion is stored whole, as verbs stores it in the caller's array.
    fn poll(&mut self, count: usize, per_call: usize) {
        if per_call == 1 {
            return repeat(count, (&*self.cq, None), |(cq, work)| {
                assert!(cq.poll_one_into(|polled| *work = Some(polled.work)).unwrap().is_some());
            });
        }
        repeat(count / per_call, (&*self.cq, per_call, [None; CHAIN]), |(cq, max, works)| {
            let mut places = works.iter_mut();
            let store = |polled: Polled<()>| *places.next().unwrap() = Some(polled.work);
            assert!(cq.poll(*max, store).unwrap() == *max);
        });
    }

    fn poll_empty(&mut self) {
        repeat(BATCH, (&*self.cq, None), |(cq, work)| {
            assert!(cq.poll_one_into(|polled| *work = Some(polled.work)).unwrap().is_none());
        });
    }
}
