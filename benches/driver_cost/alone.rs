//! The driver on a device that does nothing. Each request is opaque, as a C caller's would be.
#![allow(unsafe_code)]

use crate::completer::Completer;
use crate::{BATCH, CHAIN, Post, Subject};
use bnxt_re::{Profile, Result, Sge};
use bnxt_re_driver::{Cq, Inline, Opcode, Payload, Polled, Qp, SendFlags, SendRequest};
use std::hint::black_box;
use std::sync::Arc;

pub struct Alone {
    completer: Completer,
    cq: Arc<Cq<()>>,
    qp: Qp<()>,
}

const ONE_SGE: &[Sge] = &[Sge::new(0x1000, 1, 8)];

fn signalled(opcode: Opcode) -> SendRequest {
    SendRequest { opcode, flags: SendFlags::SIGNALLED, ..SendRequest::default() }
}

/// The calling loop. The compiler must assume that the arguments, and all that they point to,
/// are read and changed between one call and the next.
#[inline(never)]
pub fn repeat<A>(count: usize, mut arguments: A, call: impl Fn(&mut A)) {
    let arguments = black_box(&mut arguments);
    for _ in 0..count {
        call(arguments);
        black_box(());
    }
}

impl Alone {
    pub fn new(profile: Profile) -> Result<Self> {
        let (completer, cq, qp) = Completer::with_queues(profile)?;
        Ok(Self { completer, cq, qp })
    }

    fn post(&mut self, count: usize, request: &SendRequest, data: impl Payload<()> + Copy) {
        repeat(count, (&mut self.qp.send, request, data), |(queue, request, data)| {
            // SAFETY: the mock device touches no memory.
            unsafe { queue.post_send(request, *data) }.unwrap();
        });
    }

    fn post_chains(&mut self, request: &SendRequest) {
        let arguments = (&mut self.qp.send, [(request, ONE_SGE); CHAIN]);
        repeat(BATCH / CHAIN, arguments, |(queue, requests)| {
            let mut chain = queue.chain();
            for (request, data) in black_box(&requests[..]) {
                // SAFETY: the mock device touches no memory.
                unsafe { chain.push(request, *data) }.unwrap();
            }
        });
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
        repeat(BATCH, (queue, 0, ONE_SGE), |(queue, id, data)| {
            // SAFETY: the mock device touches no memory.
            unsafe { queue.post_recv(*id, *data) }.unwrap()
        });
    }

    fn complete_sends(&mut self, post: Post) {
        self.completer.complete_sends(post);
    }

    fn complete_receives(&mut self) {
        self.completer.complete_receives();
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
            assert!(cq.poll_cq(*max, store).unwrap() == *max);
        });
    }

    fn poll_empty(&mut self) {
        repeat(BATCH, (&*self.cq, None), |(cq, work)| {
            assert!(cq.poll_one_into(|polled| *work = Some(polled.work)).unwrap().is_none());
        });
    }
}
