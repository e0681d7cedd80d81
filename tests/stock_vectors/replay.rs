//! Makes each recorded call on the driver, and compares all that comes of it.
#![allow(unsafe_code)]

use crate::mock_device::{self, MockDevice, POISON, poison, unhex};
use crate::record::{self, Record, number};
use bnxt_re::hw::{Cqe, HEADER_SLOTS};
use bnxt_re::{Error, Mtu, PdId, Profile, QpAttributes, QpState, Transport};
use bnxt_re_driver::{Cq, Inline, Qp, QpConfig, Srq, WorkCompletion};
use bnxt_re_os::Words;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Arc;

const SLOT: usize = 16;

/// The index of a refused request, and why.
type Outcome = Result<(), (usize, Error)>;

/// One scenario's queues, by the recording's ids.
pub struct Replay {
    device: Arc<MockDevice>,
    cqs: HashMap<u32, Arc<Cq<()>>>,
    srqs: HashMap<u32, Arc<Srq<()>>>,
    qps: HashMap<u32, Qp<()>>,
    /// The driver's handle for each of the recording's.
    handles: HashMap<u64, u64>,
}

impl Replay {
    pub fn new(profile: Profile) -> Self {
        let (cqs, srqs, qps, handles) = Default::default();
        Self { device: MockDevice::new(profile), cqs, srqs, qps, handles }
    }

    pub fn step(&mut self, call: &Value) {
        match call.text("op") {
            "scenario" => {}
            "create_cq" => self.create_cq(call),
            "create_srq" => self.create_srq(call),
            "create_qp" => self.create_qp(call),
            "reset_qp" => {
                self.qp(call).modify(&QpAttributes::to(QpState::Reset)).unwrap();
                start(self.qp(call), call);
            }
            "destroy_qp" => self.qps.remove(&call.word("qp")).unwrap().destroy(),
            "modify_srq" => {
                let id = call.word("srq");
                self.device.state().srqs[&id].registers.set_toggle(call.word("toggle") as u8);
                self.srqs[&id].set_limit(call.word("limit")).unwrap();
            }
            "post_send" => self.post_send(call),
            "post_recv" => self.post_recv(call),
            "post_srq_recv" => self.post_srq_recv(call),
            "cqe" => self.store_cqe(call),
            "poll_cq" => self.poll_cq(call),
            "arm_cq" => {
                let id = call.word("cq");
                self.device.state().cqs[&id].registers.set_toggle(call.word("toggle") as u8);
                self.cqs[&id].arm(call["solicited_only"] == true);
            }
            other => panic!("there is no call {other}"),
        }
        let recorded = call.get("doorbells").map_or(&[][..], |_| call.list("doorbells"));
        let (ours, theirs) =
            (self.device.take_doorbells(), recorded.iter().map(number).collect::<Vec<_>>());
        assert!(ours == theirs, "the doorbells are {ours:x?}, not {theirs:x?}");
    }

    fn qp(&mut self, call: &Value) -> &mut Qp<()> {
        self.qps.get_mut(&call.word("qp")).expect("the QP exists")
    }

    fn create_cq(&mut self, call: &Value) {
        let id = call.word("cq");
        self.device.state().next_id = id;
        self.cqs.insert(id, Arc::new(Cq::create(self.device.clone(), call.word("cqe")).unwrap()));
        assert_eq!(call["entries"], self.device.state().cqs[&id].ring.all().len() / Cqe::WORDS);
    }

    fn create_srq(&mut self, call: &Value) {
        let id = call.word("srq");
        self.device.state().next_id = id;
        let srq =
            Srq::create(self.device.clone(), PdId(0), call.word("max_wr"), call.word("max_sge"));
        self.srqs.insert(id, Arc::new(srq.unwrap()));
        assert_eq!(call["entries"], self.device.state().srqs[&id].ring.bytes().len() / 128);
    }

    fn create_qp(&mut self, call: &Value) {
        let sizes = std::array::from_fn(|index| number(&call["cap"][index]) as u32);
        let transport = if call["type"] == "ud" { Transport::Ud } else { Transport::Rc };
        if call["qp"].is_null() {
            let any_cq = self.cqs.values().next().expect("there is a CQ");
            let refusal = Qp::create(QpConfig { transport, ..mock_device::config(any_cq, sizes) });
            return assert!(matches!(refusal, Err(Error::Limit { .. })), "the QP was not refused");
        }
        let id = call.word("qp");
        self.device.state().next_id = id;
        let mut qp = Qp::create(QpConfig {
            transport,
            signal_all: call["sig_all"] == true,
            recv_cq: self.cqs[&call.word("recv_cq")].clone(),
            srq: call.get("srq").map(|_| self.srqs[&call.word("srq")].clone()),
            ..mock_device::config(&self.cqs[&call.word("send_cq")], sizes)
        })
        .unwrap();
        start(&mut qp, call);

        let spec = self.device.state().qps[&id].clone();
        let (_, table, entry_bytes) = self.send_memory(id);
        assert_eq!(call["max_inline"], qp.config().capabilities.max_inline);
        assert_eq!(call["sq_slots"], spec.send_geometry.slots);
        assert_eq!(call.word("table_entries") as usize * entry_bytes, table.bytes().len());
        if qp.receive.is_some() {
            let receives = self.device.receive_ring(id);
            let (entries, slots) = (call.word("rq_entries"), call.word("rqe_slots"));
            assert_eq!(receives.geometry.entries, entries);
            assert_eq!(receives.geometry.entry_slots, slots);
            assert_eq!(receives.ring.bytes().len(), (entries * slots) as usize * SLOT);
        }
        self.handles.insert(number(&call["handle"]), spec.handle);
        self.qps.insert(id, qp);
    }

    /// A QP's WQEs, its table, and the bytes in an entry of that.
    fn send_memory(&self, qp: u32) -> (Words, Words, usize) {
        let spec = &self.device.state().qps[&qp];
        let (memory, words) = (&spec.send_ring, 2 * spec.send_geometry.slots as usize);
        let table = memory.part(words, memory.all().len() - words);
        (memory.part(0, words), table, if spec.send_geometry.variable { 8 } else { 16 })
    }

    fn post_send(&mut self, call: &Value) {
        for _ in 1..call.get("repeat").map_or(1, number) {
            post_chain(self.qp(call), call).unwrap();
            self.device.take_doorbells();
        }
        let (ring, table, entry_bytes) = self.send_memory(call.word("qp"));
        poison(&table);
        check_post(&ring, call, || post_chain(self.qp(call), call));
        check_pieces(&table, call.list("entries"), entry_bytes, |_| entry_bytes);
    }

    fn post_recv(&mut self, call: &Value) {
        let ring = self.device.receive_ring(call.word("qp")).ring;
        let queue = self.qp(call).receive.as_mut().expect("the QP has no SRQ");
        check_post(&ring, call, || {
            let outcome = each_request(call, |request| {
                // SAFETY: the mock device touches no memory.
                unsafe { Ok(queue.push(number(&request["wr_id"]), &record::sges(request)[..])?) }
            });
            if !matches!(outcome, Err((0, _))) {
                queue.ring_doorbell();
            }
            outcome
        });
    }

    fn post_srq_recv(&mut self, call: &Value) {
        let ring = self.device.state().srqs[&call.word("srq")].ring.clone();
        check_post(&ring, call, || {
            let mut chain = self.srqs[&call.word("srq")].chain();
            each_request(call, |request| {
                // SAFETY: the mock device touches no memory.
                unsafe { Ok(chain.push(number(&request["wr_id"]), &record::sges(request)[..])?) }
            })
        });
    }

    fn store_cqe(&mut self, call: &Value) {
        let bytes = call.bytes("hex");
        let mut words = std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        let cqe = Cqe::from_words(words);
        words[cqe.handle_word()] = self.handles[&cqe.handle()].to_le();
        let at = Cqe::WORDS * call.word("at") as usize;
        self.device.state().cqs[&call.word("cq")].ring.store(at, words);
    }

    fn poll_cq(&mut self, call: &Value) {
        let (cq, mut polled) = (&self.cqs[&call.word("cq")], Vec::new());
        let count = cq.poll_cq(call.word("max") as usize, |one| polled.push(one.work)).unwrap();
        assert_eq!((count, polled.len()), (call.list("wcs").len(), count), "polled {polled:x?}");
        for (ours, theirs) in polled.iter().map(as_recorded).zip(call.list("wcs")) {
            for (name, value) in theirs.as_object().expect("an object") {
                assert_eq!(ours.field(name), value, "{name} of {ours}");
            }
        }
    }
}

fn start(qp: &mut Qp<()>, call: &Value) {
    let mtu = Mtu::ALL.into_iter().find(|mtu| call["mtu"] == mtu.bytes());
    mock_device::start(qp, call.word("sq_psn"), mtu.expect("a known MTU"));
}

fn each_request(call: &Value, mut push: impl FnMut(&Value) -> Result<(), Error>) -> Outcome {
    let mut requests = call.list("wrs").iter().enumerate();
    requests.try_for_each(|(index, request)| push(request).map_err(|error| (index, error)))
}

fn post_chain(qp: &mut Qp<()>, call: &Value) -> Outcome {
    let mut chain = qp.send.chain();
    let outcome = each_request(call, |recorded| {
        let request = record::send_request(recorded);
        let Some(pieces) = recorded["inline"].as_array() else {
            // SAFETY: the mock device touches no memory.
            return unsafe { Ok(chain.push(&request, &record::sges(recorded)[..])?) };
        };
        let pieces: Vec<_> = pieces.iter().map(|piece| unhex(piece.as_str().unwrap())).collect();
        let pieces: Vec<_> = pieces.iter().map(Vec::as_slice).collect();
        // SAFETY: inline data is copied.
        unsafe { Ok(chain.push(&request, Inline(&pieces))?) }
    });
    assert_eq!(chain.accepted(), call.list("wqes").len(), "requests accepted: {outcome:?}");
    outcome
}

fn check_post(ring: &Words, call: &Value, post: impl FnOnce() -> Outcome) {
    poison(ring);
    let outcome = post();
    let refusal = outcome.as_ref().err();
    assert_eq!(call["result"], refusal.map_or(0, |(_, error)| error.errno()), "{outcome:?}");
    assert_eq!(call["bad_wr"], json!(refusal.map(|(index, _)| index)), "{outcome:?}");
    let size = |wqe: &[u8]| SLOT * usize::from(wqe[2]).max(HEADER_SLOTS as usize);
    check_pieces(ring, call.list("wqes"), SLOT, size);
}

/// Checks that a poisoned ring holds the pieces, and has not changed beyond the `size` of each.
fn check_pieces(ring: &Words, pieces: &[Value], unit: usize, size: impl Fn(&[u8]) -> usize) {
    let mut ours = mock_device::bytes(ring);
    for piece in pieces {
        let (theirs, mask) = (piece.bytes("hex"), piece.bytes("mask"));
        for offset in 0..size(&theirs).max(theirs.len()) {
            let at = (piece.word("at") as usize * unit + offset) % ours.len();
            let byte = std::mem::replace(&mut ours[at], POISON);
            if let Some(&recorded) = theirs.get(offset)
                && mask[offset / 8] >> (offset % 8) & 1 == 1
            {
                assert!(byte == recorded, "byte {offset} of {piece} is {byte:02x}");
            }
        }
    }
    let stray = ours.iter().position(|&byte| byte != POISON);
    assert_eq!(stray, None, "a byte outside the accepted requests has changed");
}

/// A completion under the names of `ibv_wc`.
fn as_recorded(work: &WorkCompletion) -> Value {
    json!({
        "wr_id": format!("{:#x}", work.id),
        "status": work.status as u8,
        "opcode": work.opcode as u8,
        "vendor_err": work.vendor_error,
        "byte_len": work.length,
        "imm": format!("{:08x}", work.immediate),
        "invalidated_rkey": work.immediate,
        "qp_num": work.qp.0,
        "src_qp": work.source_qp.0,
        "wc_flags": work.flags.bits(),
        "sl": work.network.0,
    })
}
