//! A userspace driver for the queues of Broadcom's bnxt_re RDMA NICs, Thor and Thor2.
//!
//! It turns work requests into WQEs and doorbells, and CQEs into work completions, bit for bit as
//! Broadcom's provider in rdma-core does. A verbs frontend calls it, and any [`Backend`] can be the
//! device behind it. The crate `bnxt-re-emulator` has one.
//!
//! | Verbs | Here |
//! | --- | --- |
//! | `ibv_wr_opcode` | [`Opcode`], and [`Opcode::translate`] for the hardware's type |
//! | `ibv_create_cq`, `ibv_create_qp`, `ibv_create_srq` | [`Cq::create`], [`Qp::create`], [`Srq::create`] |
//! | `ibv_modify_qp` | [`Qp::modify`] |
//! | `ibv_post_send` | [`SendQueue::post_send`], or [`SendQueue::chain`] for a list |
//! | `ibv_post_recv`, `ibv_post_srq_recv` | [`ReceiveQueue::post_recv`], [`Srq::chain`] |
//! | `ibv_poll_cq`, `ibv_req_notify_cq` | [`Cq::poll_cq`], [`Cq::arm`] |
//! | PDs, regions, windows, address handles | No driver state: call the [`Backend`] |
//!
//! Posting takes `&mut` and no lock, so the frontend chooses its own locking. The queues are generic
//! over a [`Token`], which travels with each request and comes back in its completion. A safe
//! frontend's token owns the request's buffers, and a C frontend's is `()`.
//!
//! # Example
//!
//! A frontend that sends itself one message, on a mock device that moves no data:
//!
//! ```
//! use bnxt_re_driver::backend::*;
//! use bnxt_re_driver::hw::{Cqe, CqeControl, CqeType, Profile, RcCqe, RequesterCqe, Sge};
//! use bnxt_re_driver::{CompletionOpcode, Cq, Inline, Opcode, Qp, QpConfig, SendFlags, SendRequest};
//! use std::sync::{Arc, OnceLock};
//!
//! /// A device with one CQ and one QP. Each send doorbell completes one receive and one send.
//! #[derive(Default)]
//! struct Mock {
//!     cq: OnceLock<CqSpec>,
//!     qp: OnceLock<QpSpec>,
//! }
//!
//! impl Mock {
//!     /// Writes a successful CQE, on the first pass through the ring.
//!     fn complete(&self, index: usize, kind: CqeType, [a, b, c]: [u64; 3]) {
//!         let control = CqeControl::new().with_kind(kind).with_phase(true).into_bits();
//!         self.cq.get().unwrap().ring.store(Cqe::WORDS * index, [a, b, c, control.to_le()]);
//!     }
//! }
//!
//! impl DoorbellPage for Mock {
//!     fn doorbell(&self, register: &DoorbellRegister) {
//!         // On Thor, the doorbell's index and the CQE's both count WQEs.
//!         let (posted, qp) = (register.read().index() as u16, self.qp.get().unwrap());
//!         let handle = qp.handle.into();
//!         let receive = RcCqe { handle, length: 5.into(), ..Default::default() };
//!         let send = RequesterCqe { handle, index: posted.into(), ..Default::default() };
//!         let first = 2 * usize::from(posted - 1);
//!         self.complete(first, CqeType::RC_RECEIVE, receive.to_words());
//!         self.complete(first + 1, CqeType::REQUESTER, send.to_words());
//!     }
//! }
//!
//! impl Backend for Mock {
//!     fn profile(&self) -> Profile { Profile::Thor }
//!     fn create_cq(&self, spec: CqSpec) -> Result<CqId> { self.cq.get_or_init(|| spec); Ok(CqId(1)) }
//!     fn create_qp(&self, spec: QpSpec) -> Result<QpNum> { self.qp.get_or_init(|| spec); Ok(QpNum(2)) }
//!     fn modify_qp(&self, _: QpNum, _: &QpAttributes) -> Result<()> { Ok(()) }
//!     fn query_qp(&self, _: QpNum) -> Result<QpAttributes> { Ok(QpAttributes::default()) }
//!     fn destroy_qp(&self, _: QpNum) -> Result<()> { Ok(()) }
//!     fn destroy_cq(&self, _: CqId) -> Result<()> { Ok(()) }
//!     fn progress(&self, _: CqId) -> Progress { Progress::Idle }
//! }
//!
//! /// The frontend's safe call: an inline SEND.
//! fn send(qp: &mut Qp<()>, id: u64, message: &[u8]) -> Result<()> {
//!     let flags = SendFlags::SIGNALLED;
//!     let request = SendRequest { id, opcode: Opcode::SEND, flags, ..Default::default() };
//!     // SAFETY: inline data is copied into the WQE, so the device reaches none of our memory.
//!     unsafe { Ok(qp.send.post_send(&request, Inline(&[message]))?) }
//! }
//!
//! let cq = Arc::new(Cq::create(Arc::new(Mock::default()), 16)?);
//! let capabilities = Capabilities {
//!     max_send_wr: 8, max_recv_wr: 8, max_send_sge: 1, max_recv_sge: 1, max_inline: 32,
//! };
//! let mut qp = Qp::create(QpConfig {
//!     pd: PdId(0), transport: Transport::Rc, capabilities, signal_all: false,
//!     send_cq: cq.clone(), recv_cq: cq.clone(), srq: None,
//! })?;
//! for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
//!     qp.modify(&QpAttributes::to(state))?;
//! }
//!
//! // On a real device, the key comes from `Backend::reg_mr`.
//! let (address, lkey, length) = (0x1000, 1, 64);
//! let buffer = [Sge::new(address, lkey, length)];
//! // SAFETY: the mock device touches no memory.
//! unsafe { qp.receive.as_mut().unwrap().post_recv(6, &buffer[..]) }?;
//! send(&mut qp, 7, b"hello")?;
//!
//! let mut completions = Vec::new();
//! cq.poll_cq(16, |polled| {
//!     let work = polled.work;
//!     completions.push((work.id, work.opcode, work.status, work.length));
//! })?;
//! assert_eq!(completions, [
//!     (6, CompletionOpcode::Receive, Status::Success, 5),
//!     (7, CompletionOpcode::Send, Status::Success, 5),
//! ]);
//! # Ok::<(), Error>(())
//! ```
//!
//! [`Backend`]: backend::Backend

mod completion;
mod cq;
mod cq_ring;
mod doorbell;
mod handle;
mod opcode;
mod post;
mod purge_index;
mod qp;
mod raw;
mod receive;
mod request;
mod retire;
mod send;
mod shared;
mod srq;
mod success;
mod unsignalled;
mod wqe;

pub use bnxt_re_backend as backend;
pub use bnxt_re_backend::Status;
pub use bnxt_re_hw as hw;
pub use completion::{CompletionFlags, CompletionOpcode, Polled, WorkCompletion};
pub use cq::{Cq, FastPoll};
pub use opcode::{Opcode, Translation};
pub use post::SendChain;
pub use qp::{Qp, QpConfig, QpControl};
pub use receive::ReceiveQueue;
pub use request::{Bind, Datagram, Inline, Payload, Refused, SendFlags, SendRequest, Token};
pub use send::SendQueue;
pub use srq::{Srq, SrqChain};
pub use wqe::Validator;
