//! The safe API on the emulated NIC, connected to a second NIC that this thread also runs.

use crate::{BATCH, CHAIN, Post, Subject};
use bnxt_re::{
    Access, Buffer, Completion, Device, Fabric, Profile, QueuePair, Region, Request, Result, Source,
};
use std::hint::black_box;

pub struct WithDevice {
    near: End,
    far: End,
    far_word: Region,
}

struct End {
    qp: QueuePair,
    spare: Vec<Buffer>,
    polled: Vec<Completion>,
}

impl WithDevice {
    pub fn new(profile: Profile) -> Result<Self> {
        let fabric = Fabric::private()?;
        let (mut near, mut far) = (End::new(&fabric, profile)?, End::new(&fabric, profile)?);
        near.qp.connect(far.qp.endpoint())?;
        far.qp.connect(near.qp.endpoint())?;
        let far_word = far.qp.pd().region(8, Access::REMOTE | Access::LOCAL_WRITE)?;
        Ok(Self { near, far, far_word })
    }
}

impl End {
    fn new(fabric: &Fabric, profile: Profile) -> Result<Self> {
        let pd = Device::open_as(fabric, profile)?.alloc_pd()?;
        let qp = pd.qp().depth(BATCH as u32, BATCH as u32).rc()?;
        Ok(Self { qp, spare: pd.buffers(BATCH, 8)?, polled: Vec::with_capacity(CHAIN) })
    }

    #[inline(never)]
    fn post<D: Source>(&mut self, count: usize, request: impl Fn(&mut Vec<Buffer>) -> Request<D>) {
        for _ in 0..count {
            self.qp.post_send(request(&mut self.spare)).unwrap();
        }
    }

    fn send_inline(&mut self, signalled: usize) {
        self.post(BATCH - signalled, |_| Request::send(black_box(&[7; 8])).unsignalled());
        self.post(signalled, |_| Request::send(black_box(&[7; 8])));
    }

    fn post_receives(&mut self) {
        while let Some(buffer) = self.spare.pop() {
            self.qp.post_recv(0, buffer).unwrap();
        }
    }

    #[inline(never)]
    fn poll(&mut self, mut count: usize) {
        while count > 0 {
            if let Some(completion) = self.qp.send_cq().poll().unwrap() {
                if let Some(buffer) = completion.ok().unwrap().into_buffer() {
                    self.spare.push(buffer);
                }
                count -= 1;
            }
        }
    }

    fn poll_many(&mut self, mut count: usize, per_call: usize) {
        while count > 0 {
            count -= self.qp.send_cq().poll_into(&mut self.polled, per_call).unwrap();
            let buffers = self.polled.drain(..).filter_map(|done| done.ok().unwrap().into_buffer());
            self.spare.extend(buffers);
        }
    }
}

fn next(spare: &mut Vec<Buffer>) -> Buffer {
    spare.pop().expect("there is a buffer for each request")
}

fn fills_receives(post: Post) -> bool {
    matches!(post, Post::InlineSend | Post::UnsignalledSend)
}

impl Subject for WithDevice {
    fn post_sends(&mut self, post: Post) {
        let (near, word) = (&mut self.near, self.far_word.remote());
        match post {
            Post::InlineSend => near.send_inline(BATCH),
            Post::UnsignalledSend => near.send_inline(1),
            Post::Write => near.post(BATCH, |spare| Request::write(next(spare), word)),
            Post::FetchAdd => near.post(BATCH, |spare| Request::fetch_add(next(spare), word, 1)),
            Post::WriteChain => (0..BATCH / CHAIN).for_each(|_| {
                let mut chain = near.qp.chain();
                for _ in 0..CHAIN {
                    chain.post_send(Request::write(next(&mut near.spare), word)).unwrap();
                }
            }),
        }
    }

    fn post_receives(&mut self) {
        self.near.post_receives();
    }

    fn expect_sends(&mut self, post: Post) {
        if fills_receives(post) {
            self.far.post_receives();
        }
    }

    fn complete_sends(&mut self, post: Post) {
        if fills_receives(post) {
            self.far.poll(BATCH);
        }
        assert!(self.far.qp.recv_cq().poll().unwrap().is_none());
    }

    fn complete_receives(&mut self) {
        self.far.send_inline(1);
    }

    fn retire_peer(&mut self) {
        self.far.poll(1);
    }

    fn poll(&mut self, count: usize, per_call: usize) {
        if per_call == 1 { self.near.poll(count) } else { self.near.poll_many(count, per_call) }
    }

    fn poll_empty(&mut self) {
        for _ in 0..BATCH {
            assert!(self.near.qp.send_cq().poll().unwrap().is_none());
        }
    }
}
