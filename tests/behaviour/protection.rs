//! Keys, bounds and rights, and what their failures say.

use crate::support::*;
use bnxt_re::*;

#[derive(Clone, Copy, Debug)]
pub enum OneSided {
    Write,
    Read,
    Add,
}

impl OneSided {
    pub const ALL: [(Self, Access); 3] = [
        (Self::Write, Access::REMOTE_WRITE),
        (Self::Read, Access::REMOTE_READ),
        (Self::Add, Access::REMOTE_ATOMIC),
    ];

    /// A request for 8 bytes, which changes zeroed memory unless it is a READ.
    pub fn at(self, pd: &ProtectionDomain, at: RemoteAddress) -> Request<Buffer> {
        self.with(pd.buffer_from(&[1; 8]).unwrap(), at)
    }

    pub fn with(self, data: Buffer, at: RemoteAddress) -> Request<Buffer> {
        match self {
            Self::Write => Request::write(data, at),
            Self::Read => Request::read(data, at),
            Self::Add => Request::fetch_add(data, at, 1),
        }
    }
}

#[test]
fn a_bad_remote_key_stops_both_ends_and_touches_nothing() {
    each_layout(|net| {
        let other = net.far.device().alloc_pd().unwrap();
        for (operation, right) in OneSided::ALL {
            let regions = [
                net.far.region(100, Access::REMOTE).unwrap(),
                net.far.region(100, Access::REMOTE - right).unwrap(),
                other.region(100, Access::REMOTE).unwrap(),
            ];
            let [good, limited, foreign] = regions.each_ref().map(Region::remote);
            let stale = net.far.region(8, Access::REMOTE).unwrap().remote();
            let (wrong, start) = (Key(good.key.0 ^ 1), good.address);
            let domains = format!("domain {}, and the QP to {}", other.id(), net.far.id());
            let cases = [
                (RemoteAddress { key: wrong, ..good }, format!("key {wrong} is unknown")),
                (stale, format!("key {} has been deregistered", stale.key)),
                (limited, format!("key {} lacks {right}", limited.key)),
                (foreign, domains),
                (good.at(96), format!("ends 4 bytes past the 100-byte region at {start:#x}")),
                (RemoteAddress { address: start - 8, ..good }, "starts 8 bytes before".into()),
                (RemoteAddress { address: !7, ..good }, "past the 100-byte region".into()),
            ];
            for (at, message) in cases {
                let (mut a, mut b) = net.pair();
                receive(&mut b, 1, 8);
                let error = fails(&mut a, operation.at(&net.near, at), Status::RemoteAccess);
                says(&error, format!("(id 2989) on QP {} failed with REM_ACCESS_ERR", a.number()));
                says(&error, &message);
                says(completes(b.recv_cq(), 1, Status::Flushed).error().unwrap(), &message);
                assert_eq!(event(&b), AsyncEvent::QpAccessError(b.number()));
                assert_eq!([&a, &b].map(|qp| qp.state().unwrap()), [QpState::Error; 2]);
            }
            regions.iter().for_each(|region| assert_eq!(region.to_vec(), [0; 100]));
        }
    });
}

#[test]
fn a_long_write_that_overruns_writes_nothing() {
    each_layout(|net| {
        let (mut a, _b) = net.pair();
        let region = net.far.region(3 * FRAGMENT, Access::REMOTE).unwrap();
        let write = Request::write(holding(&a, &pattern(1, 3 * FRAGMENT + 1)), region.remote());
        says(fails(&mut a, write, Status::RemoteAccess), "ends 1 byte past");
        same_bytes(&region.to_vec(), &[0; 3 * FRAGMENT]);
    });
}

#[test]
fn the_qp_must_allow_the_operation_too() {
    each_layout(|net| {
        let region = net.far.region(8, Access::REMOTE).unwrap();
        for (operation, right) in OneSided::ALL {
            let access = Access::REMOTE - right;
            let (mut a, _b) = net.pair_with(ConnectOptions { access, ..Default::default() });
            let error =
                fails(&mut a, operation.at(&net.near, region.remote()), Status::RemoteAccess);
            says(error, format!("access flags lack {right}"));
        }
        assert_eq!(region.to_vec(), [0; 8]);
    });
}

#[test]
fn invalid_requests_raise_the_responders_event() {
    each_layout(|net| {
        let region = net.far.region(16, Access::REMOTE).unwrap();
        let misaligned = format!("{:#x} is not", region.remote().at(4).address);
        for (offset, read_depth, message) in
            [(4, 1, &*misaligned), (0, 0, "max_dest_rd_atomic is 0")]
        {
            let (mut a, b) = net.pair_with(ConnectOptions { read_depth, ..Default::default() });
            let add = OneSided::Add.at(&net.near, region.remote().at(offset));
            says(fails(&mut a, add, Status::RemoteInvalidRequest), message);
            assert!(readable(net.far.device().event_descriptor(), PATIENCE));
            assert_eq!(event(&b), AsyncEvent::QpRequestError(b.number()));
            assert!(!readable(net.far.device().event_descriptor(), QUIET));
        }
        assert_eq!(region.to_vec(), [0; 16]);
    });
}

#[test]
fn a_receive_one_byte_too_short_fails_both_ends() {
    each_layout(|net| {
        for len in [100, 3 * FRAGMENT] {
            let (mut a, mut b) = net.pair();
            receive(&mut b, 1, len - 1);
            receive(&mut b, 2, len);
            let message = format!("is {len} bytes, and the posted receive holds {}", len - 1);
            let send = Request::send(room(&a, len));
            says(fails(&mut a, send, Status::RemoteInvalidRequest), &message);
            says(completes(b.recv_cq(), 1, Status::LocalLength).error().unwrap(), &message);
            assert_eq!(
                completes(b.recv_cq(), 2, Status::Flushed).into_buffer().unwrap().len(),
                len
            );
        }
    });
}

#[test]
fn a_write_with_immediate_reports_its_bad_key_in_the_receive() {
    each_layout(|net| {
        let (mut a, mut b) = net.pair();
        receive(&mut b, 1, 8);
        let write = Request::write_with_immediate(b"x", RemoteAddress::default(), 1);
        fails(&mut a, write, Status::RemoteAccess);
        says(completes(b.recv_cq(), 1, Status::LocalAccess).error().unwrap(), "key 0x0 is unknown");
    });
}

#[test]
fn a_local_failure_waits_for_the_requests_before_it() {
    each_layout(|net| {
        let (mut a, mut b) = net.pair();
        let foreign = net.near.device().alloc_pd().unwrap().buffer(8).unwrap();
        a.post_send(Request::send(b"first").id(1)).unwrap();
        a.post_send(Request::send(foreign).id(2)).unwrap();
        a.post_send(Request::send(b"third").id(3)).unwrap();
        stays_empty(a.send_cq());
        (1..=2).for_each(|id| receive(&mut b, id, 8));
        for (id, status) in
            [(1, Status::Success), (2, Status::LocalProtection), (3, Status::Flushed)]
        {
            assert_eq!(completes(a.send_cq(), id, status).cause().is_some(), id > 1);
        }
        assert_eq!(done(b.recv_cq()).data(), b"first");
        stays_empty(b.recv_cq());
        assert_eq!(b.state().unwrap(), QpState::Rts);
    });
}

#[test]
fn mtus_that_differ_fail_only_a_message_that_one_of_them_splits() {
    each_layout(|net| {
        for (senders, own) in [(Mtu::B1024, Mtu::B4096), (Mtu::B4096, Mtu::B1024)] {
            let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
            a.connect_with(b.endpoint(), ConnectOptions { mtu: senders, ..Default::default() })
                .unwrap();
            b.connect_with(a.endpoint(), ConnectOptions { mtu: own, ..Default::default() })
                .unwrap();
            (0..2).for_each(|id| receive(&mut b, id, 2048));
            let send = |len| Request::send(net.near.buffer(len).unwrap());
            run(&mut a, send(1024));
            let message =
                format!("MTU is {}, and the sender's is {}", own.bytes(), senders.bytes());
            says(fails(&mut a, send(1025), Status::RemoteInvalidRequest), message);
        }
    });
}
