//! Arbitrary CQEs into the driver, among posts, polls, resets, resizes and destructions.
//!
//! Each request's token must come back exactly once, and in a completion only with its own id.
#![allow(unsafe_code)]

use crate::input::Input;
use crate::mock_device::{Ids, MockDevice, config, start};
use crate::rings::scribble;
use bnxt_re::hw::{Cqe, CqeControl, CqeType, ReceiveFlags};
use bnxt_re::{Profile, Sge};
use bnxt_re_backend::*;
use bnxt_re_driver::*;
use std::collections::BTreeMap;
use std::sync::Arc;

struct Data {
    id: u64,
    entries: usize,
}

impl Payload<Ids> for Data {
    fn entries(&self) -> impl Iterator<Item = Sge> {
        std::iter::repeat_n(Sge::new(0x1000, 1, 8), self.entries)
    }

    fn into_token(self) -> Ids {
        Ids(vec![self.id])
    }
}

/// The requests whose tokens the driver holds, each with its QP unless it is the SRQ's.
#[derive(Default)]
struct Ledger(BTreeMap<u64, Option<QpNum>>);

impl Ledger {
    fn settle(&mut self, tokens: Ids, qp: QpNum) {
        for id in tokens.0 {
            let owner = self.0.remove(&id).expect("a token came back twice, or was never taken");
            assert!(owner.is_none_or(|owner| owner == qp), "a token came back on another QP");
        }
    }

    fn complete(&mut self, Polled { work, token, earlier, .. }: Polled<Ids>) {
        assert_eq!(token.0, [work.id]);
        assert!(earlier.0.iter().all(|&id| id < work.id));
        self.settle(token, work.qp);
        self.settle(earlier, work.qp);
    }

    /// Takes what a reset or a destruction gave back, which must be all that the QP held.
    fn close(&mut self, tokens: Ids, qp: QpNum) {
        self.settle(tokens, qp);
        assert!(!self.0.values().any(|&owner| owner == Some(qp)), "a token was lost");
    }
}

struct Driver {
    device: Arc<MockDevice<false>>,
    cqs: [Arc<Cq<Ids>>; 2],
    srq: Arc<Srq<Ids>>,
    qps: Vec<Qp<Ids>>,
    /// The handle of every QP that there has been.
    handles: Vec<u64>,
    ledger: Ledger,
    last_id: u64,
}

/// Runs one sequence.
pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let device = MockDevice::new(input.pick(&Profile::ALL));
    let mut cq = |()| Arc::new(Cq::create(device.clone(), 1 + input.below(12) as u32).unwrap());
    let cqs = [cq(()), cq(())];
    let srq = Arc::new(Srq::create(device.clone(), PdId(0), 4, 2).unwrap());
    let (qps, handles, ledger) = Default::default();
    let mut driver = Driver { device, cqs, srq, qps, handles, ledger, last_id: 0 };
    driver.create(input);
    driver.create(input);
    while input.goes_on() {
        driver.step(input);
    }
    while !driver.qps.is_empty() {
        driver.destroy(0);
    }
}

impl Driver {
    fn create(&mut self, input: &mut Input) {
        let shape = input.below(32);
        let sizes = [input.pick(&[4, 1, 0, 100]), input.pick(&[4, 1, 0]), 2, 2, 0];
        let mut qp = Qp::create(QpConfig {
            transport: if shape & 8 == 0 { Transport::Rc } else { Transport::Ud },
            signal_all: shape & 16 != 0,
            recv_cq: self.cqs[shape >> 1 & 1].clone(),
            srq: (shape & 4 != 0).then(|| self.srq.clone()),
            ..config(&self.cqs[shape & 1], sizes)
        })
        .unwrap();
        start(&mut qp, 0, Mtu::default());
        self.handles.push(self.device.state().qps[&qp.number().0].handle);
        self.qps.push(qp);
    }

    fn destroy(&mut self, index: usize) {
        let qp = self.qps.swap_remove(index);
        let number = qp.number();
        self.ledger.close(qp.destroy(), number);
    }

    fn step(&mut self, input: &mut Input) {
        let (index, cq) = (input.below(self.qps.len()), input.below(2));
        match input.below(32) {
            0..6 => (0..input.pick(&[1, 1, 3, 100])).for_each(|_| self.send(index, input)),
            6..10 => self.receive(index, input),
            10..18 => self.write_cqe(cq, input),
            18..24 => self.poll(cq, input),
            24 | 25 => {
                use QpState::*;
                let (qp, state) =
                    (&mut self.qps[index], input.pick(&[Rts, Reset, Error, Sqe, Init]));
                match qp.modify(&QpAttributes::to(state)) {
                    Ok(tokens) if state == Reset => self.ledger.close(tokens, qp.number()),
                    Ok(tokens) => assert!(tokens.0.is_empty()),
                    Err(_) => assert_ne!(qp.send.outstanding(), 0),
                }
            }
            26 => drop(self.cqs[cq].resize(input.below(12) as u32)),
            27 => _ = self.cqs[cq].arm(input.any()),
            28 => {
                self.destroy(index);
                self.create(input);
            }
            29 if self.qps.len() < 4 => self.create(input),
            30 => self.srq.set_limit(input.below(5) as u32).unwrap(),
            _ => scribble(&self.device.state().cqs[&self.cqs[cq].id().0].ring, input),
        }
    }

    fn data(&mut self, input: &mut Input) -> Data {
        self.last_id += 1;
        Data { id: self.last_id, entries: input.pick(&[1, 1, 0, 2, 3]) }
    }

    fn send(&mut self, index: usize, input: &mut Input) {
        let data = self.data(input);
        let request = SendRequest {
            id: data.id,
            opcode: Opcode((2 + input.below(11) as u32) % 11),
            flags: SendFlags::from_bits_truncate(input.any()),
            datagram: Some(Datagram { ah: AhId(0), qp: QpNum(1), qkey: 1 }),
            ..SendRequest::default()
        };
        let qp = &mut self.qps[index];
        // SAFETY: the mock device touches no memory.
        if unsafe { qp.send.post_send(&request, data) }.is_ok() {
            self.ledger.0.insert(request.id, Some(qp.number()));
        }
    }

    fn receive(&mut self, index: usize, input: &mut Input) {
        let data = self.data(input);
        let (id, number) = (data.id, self.qps[index].number());
        let posted = match &mut self.qps[index].receive {
            // SAFETY: the mock device touches no memory.
            Some(own) => unsafe { own.post_recv(id, data) }.map(|()| Some(number)),
            // SAFETY: the mock device touches no memory.
            None => unsafe { self.srq.chain().push(id, data) }.map(|()| None),
        };
        if let Ok(owner) = posted {
            self.ledger.0.insert(id, owner);
        }
    }

    /// Writes a CQE for a QP that is or was, whether or not the ring has room.
    fn write_cqe(&mut self, cq: usize, input: &mut Input) {
        let handle = input.pick(&self.handles[self.handles.len().saturating_sub(6)..]);
        let usual =
            [CqeType::REQUESTER, CqeType::RC_RECEIVE, CqeType::UD_RECEIVE, CqeType::TERMINAL];
        let control = CqeControl::new()
            .with_kind(input.pick(&usual))
            .with_status(input.below(48).saturating_sub(32) as u8)
            .with_flags(ReceiveFlags::from_bits(input.any::<u8>().into()))
            .with_tag(input.below(8) as u32);
        let control = CqeControl::from_bits(input.mostly(control.into_bits()));
        let index = input.any::<u8>().into();
        let mut cqe = Cqe { body: [input.mostly(index); 3], control };
        cqe.body[cqe.handle_word()] = input.mostly(handle);
        let ([a, b, c], control) = (cqe.body, control.with_phase(false).into_bits().to_le());
        self.device.complete(self.cqs[cq].id(), [a, b, c, control]);
    }

    /// A poll with no limit must end too.
    fn poll(&mut self, cq: usize, input: &mut Input) {
        let (cq, ledger) = (&self.cqs[cq], &mut self.ledger);
        match input.pick(&[usize::MAX, 1, 2, 0]) {
            1 => cq.poll_one().into_iter().flatten().for_each(|polled| ledger.complete(polled)),
            max => {
                let before = ledger.0.len();
                let count = cq.poll_cq(max, |polled| ledger.complete(polled)).unwrap_or(0);
                assert!(count <= max.min(before - ledger.0.len()));
            }
        }
    }
}
