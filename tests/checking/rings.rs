//! WQEs and doorbells written as literal words, with one format violation at a time.

use crate::{checked, finds, finds_nothing};
use bnxt_re::hw::{Doorbell, DoorbellType, ReceiveGeometry, SendGeometry};
use bnxt_re::test_support;
use bnxt_re::*;
use bnxt_re_backend::{Backend, CqSpec, QpSpec, ReceiveRing, ReceiveSource};
use bnxt_re_os::Words;

const SLOTS: u32 = 96;
const FIRST_PSN: u64 = 0xff_fffe;
/// An empty inline WRITE, in 3 slots.
const WRITE: [u64; 2] = [0x0003_1004, 0];

/// A minimal driver for one RC QP in loopback.
struct ManualDriver {
    device: Device,
    qp: QpNum,
    variable: bool,
    ring: Words,
    receives: Words,
    posted: u32,
}

impl ManualDriver {
    fn new(profile: Profile) -> Self {
        let device = checked(&Fabric::private().unwrap(), profile);
        let (nic, variable) = (test_support::nic(&device), profile.is_variable());
        let send_geometry = SendGeometry { variable, slots: SLOTS, widest: 8 };
        let geometry = ReceiveGeometry { entries: 4, entry_slots: 8 };
        let [ring, receives, cqes] = [send_geometry.words(), geometry.words(), 4 * 65]
            .map(|len| Words::private(len).unwrap());
        let cq = nic.create_cq(CqSpec { ring: cqes, registers: Default::default() }).unwrap();
        let own = ReceiveRing { ring: receives.clone(), geometry, registers: Default::default() };
        let spec = QpSpec {
            pd: nic.alloc_pd().unwrap(),
            transport: Transport::Rc,
            handle: 1,
            send_ring: ring.clone(),
            send_geometry,
            receives: ReceiveSource::Own(own),
            send_cq: cq,
            recv_cq: cq,
        };
        let qp = nic.create_qp(spec).unwrap();
        let steps = [
            QpAttributes {
                pkey_index: Some(0),
                port: Some(1),
                access: Some(Access::REMOTE_WRITE),
                ..QpAttributes::to(QpState::Init)
            },
            QpAttributes {
                path: Some(Path::to(device.gid())),
                path_mtu: Some(Mtu::B1024),
                dest_qp: Some(qp),
                rq_psn: Some(FIRST_PSN as u32),
                max_dest_rd_atomic: Some(1),
                min_rnr_timer: Some(1),
                ..QpAttributes::to(QpState::Rtr)
            },
            QpAttributes {
                sq_psn: Some(FIRST_PSN as u32),
                timeout: Some(0),
                retry_count: Some(7),
                rnr_retry: Some(7),
                max_rd_atomic: Some(1),
                ..QpAttributes::to(QpState::Rts)
            },
        ];
        steps.iter().for_each(|step| nic.modify_qp(qp, step).unwrap());
        Self { device, qp, variable, ring, receives, posted: 0 }
    }

    fn wqes_per_ring(&self) -> u32 {
        SLOTS / if self.variable { 3 } else { 8 }
    }

    /// Writes a WQE of 3 slots, and a PSN or MSN entry that covers `packets` packets.
    fn write(&mut self, header: [u64; 2], data: [u64; 2], packets: u64) -> Doorbell {
        let (per_ring, position) = (self.wqes_per_ring(), self.posted % self.wqes_per_ring());
        let (slot, table) = (position * (SLOTS / per_ring), 2 * SLOTS as usize);
        self.ring.store(2 * slot as usize, [header[0], header[1], 0, 0, data[0], data[1]]);
        let psn = |ahead| (FIRST_PSN + u64::from(self.posted) + ahead) & 0xff_ffff;
        if self.variable {
            let entry = psn(0) | psn(packets) << 24 | u64::from(slot) << 48;
            self.ring.store(table + self.posted as usize % 64, [entry]);
        } else {
            self.ring.store(table + 2 * position as usize, [psn(0) | psn(packets) << 32]);
        }
        self.posted += 1;
        let index = self.posted % per_ring * if self.variable { 3 } else { 1 };
        let doorbell = Doorbell::start(DoorbellType::SQ, self.qp.0).with_index(index);
        doorbell.with_epoch(self.posted / per_ring % 2 == 1)
    }

    fn ring(&self, doorbell: Doorbell) {
        let nic = test_support::nic(&self.device);
        nic.ring(doorbell);
        // This runs the device, so that the ring does not fill.
        nic.query_qp(self.qp).unwrap();
    }

    fn post(&mut self, header: [u64; 2], data: [u64; 2], packets: u64) {
        let doorbell = self.write(header, data, packets);
        self.ring(doorbell);
    }

    #[track_caller]
    fn finds_error(&self, mistake: Mistake, words: &str) {
        finds(&self.device, Severity::Error, mistake, words);
    }
}

#[test]
fn correct_rings_pass_over_several_wraps() {
    for mut driver in Profile::ALL.map(ManualDriver::new) {
        (0..200).for_each(|_| driver.post(WRITE, [0; 2], 1));
        finds_nothing(&driver.device);
    }
}

#[test]
fn a_malformed_send_is_reported() {
    for (header, data, words) in [
        ([0x0003_1003, 8], [0; 2], "RC has no request of type"),
        ([0x0003_9000, 8], [0; 2], "flags 0x80 have no meaning"),
        ([0x0503_1000, 8], [0; 2], "byte 3 is 0x05"),
        ([0x0001_1000, 8], [0; 2], "it fills 1 slots"),
        ([0x0003_1000, 17], [0; 2], "its size is 3 slots, and 17 inline bytes make it 4"),
        ([0x0003_1006, 8], [0; 2], "RDMA_READ cannot be inline"),
        ([0x0003_0000, 8], [0, 64 << 32], "its length is 8, and its scatter entries add up to 64"),
    ] {
        for mut driver in Profile::ALL.map(ManualDriver::new) {
            driver.post(WRITE, [0; 2], 1);
            driver.post(header, data, 1);
            driver.finds_error(Mistake::MalformedWqe, words);
            driver.finds_error(
                Mistake::MalformedWqe,
                if driver.variable { "slot 3 " } else { "slot 8 " },
            );
        }
    }
}

#[test]
fn a_malformed_receive_is_reported_before_any_message_arrives() {
    for (first_word, words) in
        [(0x03_0000, "type must be 0x80"), (0x09_0080, "its size"), (0x03_0180, "bytes 1 and 3")]
    {
        let driver = ManualDriver::new(Profile::Thor);
        driver.receives.store(0, [0x03_0080]);
        driver.receives.store(16, [first_word, 1]);
        driver.ring(Doorbell::start(DoorbellType::RQ, driver.qp.0).with_index(2));
        driver.finds_error(Mistake::MalformedWqe, words);
        driver.finds_error(Mistake::MalformedWqe, "index 1 ");
    }
}

#[test]
fn a_doorbell_outside_its_ring_is_reported() {
    let driver = ManualDriver::new(Profile::Thor);
    driver.ring(Doorbell::start(DoorbellType::RQ, driver.qp.0).with_index(4));
    driver.finds_error(Mistake::MalformedWqe, "index is 4, and the queue ends at 4");
}

#[test]
fn an_epoch_that_does_not_flip_is_reported() {
    for mut driver in Profile::ALL.map(ManualDriver::new) {
        (1..driver.wqes_per_ring()).for_each(|_| driver.post(WRITE, [0; 2], 1));
        let doorbell = driver.write(WRITE, [0; 2], 1);
        driver.ring(doorbell.with_epoch(false));
        let size = if driver.variable { 96 } else { 12 };
        driver.finds_error(
            Mistake::WrongEpoch,
            &format!("to 0 of {size} with epoch 0, where 1 is right"),
        );
    }
}

#[test]
fn a_psn_entry_with_the_wrong_packet_count_is_reported() {
    for mut driver in Profile::ALL.map(ManualDriver::new) {
        driver.post(WRITE, [0; 2], 1);
        driver.post([0x0003_0000, 2049], [0, 2049 << 32], 1);
        let words = match driver.variable {
            true => {
                "says first PSN 0xffffff, next 0x000000 and slot 3, and its WQE has first PSN 0xffffff, next 0x000002"
            }
            false => {
                "says first PSN 0xffffff and next 0x000000, and its WQE has first PSN 0xffffff and next 0x000002"
            }
        };
        driver.finds_error(Mistake::WrongTableEntry, words);
    }
}
