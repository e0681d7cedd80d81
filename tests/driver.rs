//! The driver on literal bytes, for what the recordings of the stock provider do not show.
#![allow(unsafe_code)]

mod mock_device;

use bnxt_re::{
    Access, AhId, Key, Mtu, PdId, Profile, QpAttributes, QpNum, QpState, Sge, Status, Transport,
    WindowType,
};
use bnxt_re_driver::{
    Bind, Cq, Datagram, Inline, Opcode, Payload, Qp, QpConfig, SendFlags, SendRequest, Srq,
};
use mock_device::{Ids, MockDevice, POISON, bytes, poison, unhex};
use nix::libc::{EINVAL, ENOMEM};
use std::sync::Arc;

const WORD: &[Sge] = &[Sge::new(0x1122_3344_5566_7788, 0xaabb_ccdd, 8)];
const WORD_SLOT: &str = "8877665544332211 ddccbbaa 08000000";
const NO_DATA: &[Sge] = &[];

impl Payload<Ids> for Ids {
    fn entries(&self) -> impl Iterator<Item = Sge> {
        WORD.iter().copied()
    }

    fn into_token(self) -> Self {
        self
    }
}

struct Rig {
    device: Arc<MockDevice>,
    cq: Arc<Cq<Ids>>,
    qp: Qp<Ids>,
}

fn on_each_chip(test: impl Fn(Rig)) {
    for profile in Profile::ALL {
        let device = MockDevice::new(profile);
        let cq = Arc::new(Cq::create(device.clone(), 4).unwrap());
        // So many polls in a row earn this thread the quick path.
        (0..300).for_each(|_| assert!(cq.poll_one().unwrap().is_none()));
        let qp = ready(config(&cq));
        test(Rig { device, cq, qp });
    }
}

fn config(cq: &Arc<Cq<Ids>>) -> QpConfig<Ids> {
    mock_device::config(cq, [8, 4, 2, 1, 96])
}

fn ready(config: QpConfig<Ids>) -> Qp<Ids> {
    let mut qp = Qp::create(config).unwrap();
    mock_device::start(&mut qp, 0x100, Mtu::B256);
    qp
}

fn request(opcode: Opcode) -> SendRequest {
    SendRequest {
        opcode,
        flags: SendFlags::SIGNALLED,
        immediate: 0x0102_0304,
        address: 0x1000_2000_3000_4000,
        rkey: Key(0x0a0b_0c0d),
        compare_add: 0xc1c2_c3c4_c5c6_c7c8,
        swap: 0x5152_5354_5556_5758,
        ..SendRequest::default()
    }
}

fn bind(length: u64) -> SendRequest {
    let bind = Bind {
        window: Key(0x0000_0b01),
        window_type: WindowType::Two,
        region: Key(0x0000_0a07),
        address: 0x7000_0000_0010,
        length,
        access: Access::REMOTE_WRITE | Access::REMOTE_ATOMIC,
        zero_based: true,
    };
    SendRequest { bind: Some(bind), ..request(Opcode::BIND_MW) }
}

impl Rig {
    /// Posts the queue's first WQE, and compares it. `..` is a byte of no meaning.
    fn writes(&mut self, request: &SendRequest, data: impl Payload<Ids>, expected: &str) {
        poison(self.qp.send.ring());
        // SAFETY: the mock device touches no memory.
        unsafe { self.qp.send.post_send(request, data) }.unwrap();
        let expected = expected.replace(' ', "");
        let written = hex::encode(bytes(self.qp.send.ring()));
        let masked =
            written.chars().zip(expected.chars()).map(|(a, b)| if b == '.' { b } else { a });
        assert_eq!(masked.collect::<String>(), expected);
    }

    /// The errno of a request, which must have left no trace.
    fn refuses(&mut self, request: &SendRequest, data: impl Payload<Ids>) -> i32 {
        let memory = self.device.state().qps[&self.qp.number().0].send_ring.clone();
        poison(&memory);
        let before = (self.qp.send.doorbell(), self.qp.send.outstanding());
        self.device.take_doorbells();
        // SAFETY: the mock device touches no memory.
        let refused = unsafe { self.qp.send.post_send(request, data) }.unwrap_err();
        assert!(bytes(&memory).iter().all(|&byte| byte == POISON));
        assert_eq!((self.qp.send.doorbell(), self.qp.send.outstanding()), before);
        assert!(self.device.take_doorbells().is_empty());
        refused.error.errno()
    }

    fn send(&mut self, id: u64, flags: SendFlags) {
        let request = SendRequest { id, flags, ..request(Opcode::SEND) };
        // SAFETY: the mock device touches no memory.
        unsafe { self.qp.send.post_send(&request, Ids(vec![id])) }.unwrap();
    }

    fn receive(&mut self, id: u64) -> Result<(), i32> {
        let queue = self.qp.receive.as_mut().unwrap();
        // SAFETY: the mock device touches no memory.
        unsafe { queue.post_recv(id, Ids(vec![id])) }.map_err(|refused| refused.error.errno())
    }

    fn handle(&self) -> u64 {
        self.device.state().qps[&self.qp.number().0].handle
    }

    fn sent(&self, index: u64, status: u64) {
        self.device.complete(self.cq.id(), [self.handle(), index, 0, status << 8].map(u64::to_le));
    }

    fn received(&self, tag: u64) {
        self.device.complete(self.cq.id(), [8, self.handle(), 0, tag << 32 | 2].map(u64::to_le));
    }

    /// Each waiting completion's id and status, and the unsignalled requests that it returns.
    fn drain(&self) -> Vec<(u64, Status, Vec<u64>)> {
        let polls = std::iter::from_fn(|| self.cq.poll_one().unwrap());
        polls
            .inspect(|polled| assert_eq!(polled.token.0, [polled.work.id]))
            .map(|polled| (polled.work.id, polled.work.status, polled.earlier.0))
            .collect()
    }

    fn drain_ids(&self) -> Vec<u64> {
        self.drain().into_iter().map(|(id, ..)| id).collect()
    }
}

#[test]
fn send_with_invalidate_carries_its_key() {
    let expected = format!("02010300 04030201 08000000 00000000 {} {WORD_SLOT}", "..".repeat(16));
    on_each_chip(|mut rig| rig.writes(&request(Opcode::SEND_WITH_INV), WORD, &expected));
}

#[test]
fn compare_and_swap_has_the_new_value_first() {
    let header = "08010300 0d0c0b0a 0040003000200010 5857565554535251 c8c7c6c5c4c3c2c1";
    let expected = format!("{header} {WORD_SLOT}");
    on_each_chip(|mut rig| rig.writes(&request(Opcode::ATOMIC_CMP_AND_SWP), WORD, &expected));
}

#[test]
fn fetch_and_add_has_its_addend_at_16_and_24() {
    let header = "0b010300 0d0c0b0a 0040003000200010 c8c7c6c5c4c3c2c1 c8c7c6c5c4c3c2c1";
    let expected = format!("{header} {WORD_SLOT}");
    on_each_chip(|mut rig| rig.writes(&request(Opcode::ATOMIC_FETCH_AND_ADD), WORD, &expected));
}

#[test]
fn local_operations_have_no_size_and_take_no_psn() {
    let bound = "0e010c00 03000000 070a0000 010b0000 1000000000700000 0504030201000000";
    for (local, expected) in
        [(request(Opcode::LOCAL_INV), "0c010000 04030201"), (bind(0x01_0203_0405), bound)]
    {
        on_each_chip(|mut rig| {
            rig.writes(&local, NO_DATA, expected);
            rig.send(1, SendFlags::empty());
            let spec = rig.device.state().qps[&rig.qp.number().0].clone();
            let table = match spec.send_geometry.variable {
                true => unhex("000100 010100 0200 0000000000000000"),
                false => unhex("00000000 00000000 0000000000000000 00010002 01010000 0100"),
            };
            assert!(
                bytes(&spec.send_ring)[16 * spec.send_geometry.slots as usize..]
                    .starts_with(&table)
            );
        });
    }
}

#[test]
fn inline_data_of_every_length_is_copied_whole() {
    let data: Vec<u8> = (1..=96).collect();
    for length in 0..=data.len() {
        let (slots, data) = (2 + length.div_ceil(16), &data[..length]);
        let skipped = "..".repeat(23);
        let expected =
            format!("0011{slots:02x}00 ........ {length:02x} {skipped}{}", hex::encode(data));
        on_each_chip(|mut rig| rig.writes(&request(Opcode::SEND), Inline(&[data]), &expected));
    }
}

#[test]
fn each_refusal_has_its_errno_and_leaves_no_trace() {
    on_each_chip(|mut rig| {
        let send = request(Opcode::SEND);
        let sized = |length| [Sge::new(0, 0, length)];
        assert_eq!(rig.refuses(&request(Opcode(10)), WORD), EINVAL);
        assert_eq!(rig.refuses(&send, &[WORD[0]; 3][..]), EINVAL);
        assert_eq!(rig.refuses(&send, &sized((1 << 30) + 1)[..]), EINVAL);
        assert_eq!(rig.refuses(&send, Inline(&[&[0; 97]])), ENOMEM);
        assert_eq!(rig.refuses(&request(Opcode::RDMA_READ), Inline(&[&[0; 8]])), EINVAL);
        for atomic in [Opcode::ATOMIC_CMP_AND_SWP, Opcode::ATOMIC_FETCH_AND_ADD].map(request) {
            for data in [NO_DATA, &sized(4), &sized(16), &[sized(4)[0]; 2]] {
                assert_eq!(rig.refuses(&atomic, data), EINVAL);
            }
            assert_eq!(rig.refuses(&atomic, Inline(&[&[0; 8]])), EINVAL);
        }
        assert_eq!(rig.refuses(&request(Opcode::LOCAL_INV), WORD), EINVAL);
        assert_eq!(rig.refuses(&request(Opcode::BIND_MW), NO_DATA), EINVAL);
        assert_eq!(rig.refuses(&bind(1 << 40), NO_DATA), EINVAL);

        // SAFETY: the mock device touches no memory.
        let taken =
            (0..1000).take_while(|_| unsafe { rig.qp.send.post_send(&send, WORD) }.is_ok()).count();
        assert_eq!(rig.qp.send.outstanding(), taken);
        assert_eq!(rig.refuses(&send, WORD), ENOMEM);
        assert_eq!([1, 2, 3, 4, 5].map(|id| rig.receive(id).err())[3..], [None, Some(ENOMEM)]);

        rig.qp.modify(&QpAttributes::to(QpState::Reset)).unwrap();
        assert_eq!((rig.refuses(&send, WORD), rig.receive(0)), (EINVAL, Err(EINVAL)));

        rig.qp = ready(QpConfig { transport: Transport::Ud, ..config(&rig.cq) });
        let datagram = Some(Datagram { ah: AhId(1), qp: QpNum(2), qkey: 3 });
        let fenced = SendRequest { flags: SendFlags::FENCE, datagram, ..send };
        for invalid in [send, fenced, SendRequest { datagram, ..request(Opcode::RDMA_WRITE) }] {
            assert_eq!(rig.refuses(&invalid, WORD), EINVAL);
        }

        rig.qp = ready(mock_device::config(&rig.cq, [0, 0, 1, 1, 0]));
        assert_eq!(rig.receive(0), Err(ENOMEM));
    });
}

#[test]
fn an_error_blames_the_send_that_its_index_names() {
    on_each_chip(|mut rig| {
        let (silent, signalled) = (SendFlags::empty(), SendFlags::SIGNALLED);
        for (id, flags) in (1..).zip([silent, signalled, silent, silent, silent]) {
            rig.send(id, flags);
        }
        // A variable queue names the fourth WQE's first slot, and a static one the next WQE.
        let variable = rig.cq.device().profile().is_variable();
        rig.sent(if variable { 9 } else { 4 }, 7);
        let expected = [
            (2, Status::Success, vec![1]),
            (4, Status::RemoteAccess, vec![3]),
            (5, Status::Flushed, vec![]),
        ];
        assert_eq!(rig.drain(), expected);
    });
}

#[test]
fn the_shared_count_follows_cqes_through_polls_a_resize_and_a_purge() {
    on_each_chip(|mut rig| {
        let usage = rig.device.state().usage.clone();
        (1..=4).for_each(|id| rig.send(id, SendFlags::SIGNALLED));
        // The first CQE completes two sends, so it stays unread after one poll.
        (2..=4).for_each(|index| rig.sent(index, 0));
        for unread in [3, 2] {
            rig.cq.poll_one().unwrap().unwrap();
            assert_eq!(usage.fill(3).used, unread);
        }
        rig.cq.resize(8).unwrap();
        assert_eq!((usage.fill(3).used, usage.capacity()), (2, 8));
        rig.qp.destroy();
        // A fourth CQE would be the only unread one, so no CQE was counted twice.
        assert_eq!(usage.fill(4).used, 1);
    });
}

#[test]
fn resizing_keeps_unread_completions_wherever_the_ring_wraps() {
    for already_read in 0..20 {
        on_each_chip(|mut rig| {
            let mut sent = 0;
            let mut complete = |rig: &mut Rig, count| {
                for _ in 0..count {
                    sent += 1;
                    rig.send(sent, SendFlags::SIGNALLED);
                    rig.sent(sent, 0);
                }
                (sent + 1 - count..=sent).collect::<Vec<u64>>()
            };
            for _ in 0..already_read {
                assert_eq!(complete(&mut rig, 1), rig.drain_ids());
            }
            let mut unread = complete(&mut rig, 3);
            assert_eq!(rig.cq.resize(2).unwrap_err().errno(), EINVAL);
            rig.device.state().refuses_resize = true;
            assert!(rig.cq.resize(8).is_err());
            rig.device.state().refuses_resize = false;

            rig.device.take_doorbells();
            rig.cq.resize(8).unwrap();
            assert_eq!(rig.device.take_doorbells(), [0x9400_0001_0000_0000]);
            unread.extend(complete(&mut rig, 2));
            assert_eq!(rig.cq.poll_one().unwrap().unwrap().work.id, unread.remove(0));
            rig.cq.resize(5).unwrap();
            unread.extend(complete(&mut rig, 1));
            assert_eq!((rig.drain_ids(), rig.cq.capacity()), (unread, 5));
            for _ in 0..6 {
                assert_eq!(complete(&mut rig, 5), rig.drain_ids());
            }
        });
    }
}

#[test]
fn reset_returns_every_token_and_forgets_unread_completions() {
    on_each_chip(|mut rig| {
        rig.send(1, SendFlags::empty());
        rig.send(2, SendFlags::SIGNALLED);
        rig.receive(3).unwrap();
        rig.sent(2, 0);
        rig.cq.resize(8).unwrap();
        rig.received(0);
        assert_eq!(rig.qp.modify(&QpAttributes::to(QpState::Reset)).unwrap().0, [1, 2, 3]);

        mock_device::start(&mut rig.qp, 0, Mtu::B256);
        rig.send(4, SendFlags::SIGNALLED);
        rig.receive(5).unwrap();
        assert!(rig.drain().is_empty());
        rig.sent(1, 0);
        rig.received(0);
        assert_eq!(rig.drain_ids(), [4, 5]);
    });
}

#[test]
fn destroying_takes_only_the_srq_entries_that_the_qp_used() {
    on_each_chip(|mut rig| {
        let srq = Arc::new(Srq::create(rig.device.clone(), PdId(0), 4, 1).unwrap());
        // SAFETY: the mock device touches no memory.
        (0..3).for_each(|id| unsafe { srq.chain().push(id, Ids(vec![id])) }.unwrap());
        let on_srq = |cq: &_| ready(QpConfig { srq: Some(srq.clone()), ..config(cq) });
        rig.qp = on_srq(&rig.cq);
        rig.send(9, SendFlags::SIGNALLED);
        rig.received(1);
        let (old_handle, other) = (rig.handle(), on_srq(&rig.cq));
        let destroyed = std::mem::replace(&mut rig.qp, other);
        rig.received(2);
        assert_eq!(destroyed.destroy().0, [9, 1]);

        // A new QP has the old one's place in the CQ's table, and not its handle.
        let _successor = on_srq(&rig.cq);
        rig.device.complete(rig.cq.id(), [8, old_handle, 0, 2].map(u64::to_le));
        assert_eq!(rig.drain_ids(), [2]);
    });
}
