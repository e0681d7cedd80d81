//! Letting the device see how full a QP's CQs are, at no cost to a poll.

use super::{Cq, Token};
use bnxt_re_backend::{CqId, Fill, Gauge, QpNum};
use bnxt_re_os::ForkGeneration;
use bnxt_re_os::sync::{Mutex, lock};
use std::sync::Arc;

struct Cqs<T: Token>(Mutex<Option<[Arc<Cq<T>>; 2]>>);

impl<T: Token> Gauge for Cqs<T> {
    fn unread(&self, id: CqId) -> Option<Fill> {
        lock(&self.0).as_ref()?.iter().find(|cq| cq.id() == id)?.try_fill()
    }
}

/// The loan of a QP's CQs. It ends with the QP, so that an inspection never keeps a CQ busy.
pub struct Loan<T: Token> {
    cqs: Arc<Cqs<T>>,
    fork_generation: ForkGeneration,
}

impl<T: Token> Loan<T> {
    pub fn new(qp: QpNum, send_cq: &Arc<Cq<T>>, recv_cq: &Arc<Cq<T>>) -> Self {
        let cqs = Arc::new(Cqs(Mutex::new(Some([send_cq.clone(), recv_cq.clone()]))));
        send_cq.device().lend_gauge(qp, cqs.clone());
        Self { cqs, fork_generation: ForkGeneration::current() }
    }
}

impl<T: Token> Drop for Loan<T> {
    fn drop(&mut self) {
        // In a `fork` child the lock may be held by a thread that does not exist.
        if !self.fork_generation.is_inherited() {
            lock(&self.cqs.0).take();
        }
    }
}
