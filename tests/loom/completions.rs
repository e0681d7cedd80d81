//! The driver's CQ against the device's writer: publication, resizing and arming.
#![allow(unsafe_code)]

use crate::cq_device::CqDevice;
use crate::explore;
use crate::mock_device::config;
use bnxt_re::Sge;
use bnxt_re_backend::*;
use bnxt_re_driver::{Cq, Qp};
use loom::sync::atomic::AtomicBool;
use loom::thread::{self, JoinHandle};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const RECEIVES: u32 = 4;

/// A CQ with one QP, whose receives are posted. Each completion's length is its id plus 100.
struct Receiver {
    device: Arc<CqDevice>,
    cq: Arc<Cq<()>>,
    polled: u32,
    _qp: Qp<()>,
}

impl Receiver {
    fn new(capacity: u32) -> Self {
        let device = Arc::new(CqDevice::default());
        let cq = Arc::new(Cq::create(device.clone(), capacity).unwrap());
        let mut qp = Qp::create(config(&cq, [0, RECEIVES, 0, 1, 0])).unwrap();
        qp.modify(&QpAttributes::to(QpState::Init)).unwrap();
        for id in 0..RECEIVES {
            // SAFETY: the receive names no memory.
            unsafe { qp.receive.as_mut().unwrap().post_recv(id.into(), &[] as &[Sge]) }.unwrap();
        }
        Self { device, cq, polled: 0, _qp: qp }
    }

    /// Starts a thread that completes a receive for each flag, and returns how many fitted in the
    /// CQ.
    fn complete(&self, solicited: &'static [bool]) -> JoinHandle<u32> {
        let device = self.device.clone();
        thread::spawn(move || {
            (100..)
                .zip(solicited)
                .take_while(|&(length, &flag)| device.complete(length, flag))
                .count() as u32
        })
    }

    fn poll(&mut self) -> bool {
        let Some(polled) = self.cq.poll_one().unwrap() else { return false };
        assert_eq!((polled.work.id, polled.work.length), (self.polled.into(), 100 + self.polled));
        self.polled += 1;
        true
    }

    fn drain(&mut self) -> u32 {
        while self.poll() {}
        self.polled
    }

    fn events(&self) -> Arc<EventQueue<CqId>> {
        let events = Arc::new(EventQueue::new().unwrap());
        self.device.attach_channel(self.cq.id(), events.clone()).unwrap();
        events
    }
}

#[test]
fn cqes_arrive_whole_and_none_is_overwritten_at_the_wrap() {
    explore(3, || {
        // The ring has three entries, so the fourth CQE is on the second lap.
        let mut receiver = Receiver::new(1);
        let writer = receiver.complete(&[false; RECEIVES as usize]);
        for _ in 0..RECEIVES {
            receiver.poll();
        }
        assert_eq!(writer.join().unwrap(), receiver.drain());
    });
}

#[test]
fn a_resize_keeps_racing_completions_in_order() {
    explore(3, || {
        let mut receiver = Receiver::new(2);
        let writer = receiver.complete(&[false; 2]);
        receiver.poll();
        receiver.cq.resize(3).unwrap();
        receiver.poll();
        assert_eq!((writer.join().unwrap(), receiver.drain()), (2, 2));
    });
}

/// Polls, then arms. There must be one event if a matching completion was not polled, and otherwise
/// none.
fn arm_against(solicited: &'static [bool], solicited_only: bool) {
    explore(4, move || {
        let mut receiver = Receiver::new(2);
        let events = receiver.events();
        let writer = receiver.complete(solicited);
        receiver.poll();
        receiver.poll();
        receiver.cq.arm(solicited_only);
        writer.join().unwrap();
        let unread = &solicited[receiver.polled as usize..];
        let wanted = unread.iter().any(|&flag| flag || !solicited_only);
        assert_eq!(std::iter::from_fn(|| events.pop()).count(), usize::from(wanted));
    });
}

#[test]
fn arming_loses_no_completion() {
    arm_against(&[false, false], false);
}

#[test]
fn arming_for_solicited_completions_loses_none_and_ignores_the_rest() {
    arm_against(&[true, false], true);
    arm_against(&[false, true], true);
}

#[test]
fn a_batch_shows_whole_after_its_acknowledgement_and_raises_the_event() {
    explore(4, || {
        let mut receiver = Receiver::new(2);
        let (events, device) = (receiver.events(), receiver.device.clone());
        let acknowledged = Arc::new(AtomicBool::new(false));
        let flag = acknowledged.clone();
        let writer =
            thread::spawn(move || device.complete_batch(100..102, || flag.store(true, Relaxed)));
        let seen = receiver.poll();
        assert!(!seen || acknowledged.load(Relaxed) && receiver.poll());
        receiver.cq.arm(false);
        writer.join().unwrap();
        assert_eq!((events.pop().is_some(), receiver.drain()), (!seen, 2));
    });
}
