//! Queues that fail, reset or stall, and must be right afterwards.

use bnxt_re::{
    Access, CompletionQueue, ConnectOptions, Device, Fabric, Path, Profile, ProtectionDomain,
    QpAttributes, QpState, QueuePair, Request, Status,
};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(20);
const QKEY: u32 = 1;
const TOO_LONG: usize = 5000;

fn status(qp: &QueuePair) -> Status {
    qp.send_cq().wait(PATIENCE).unwrap().status()
}

fn move_to(qp: &mut QueuePair, state: QpState) {
    qp.modify(&QpAttributes::to(state)).unwrap();
}

fn domain(profile: Profile) -> ProtectionDomain {
    Device::open_as(&Fabric::private().unwrap(), profile).unwrap().alloc_pd().unwrap()
}

/// Two devices, each with one CQ, so that all their QPs share a link.
struct Neighbours([(ProtectionDomain, CompletionQueue); 2]);

impl Neighbours {
    fn new() -> Self {
        let fabric = Fabric::private().unwrap();
        let devices = [(); 2].map(|()| Device::open_on(&fabric).unwrap());
        Self(devices.map(|device| (device.alloc_pd().unwrap(), device.create_cq(1024).unwrap())))
    }

    fn pair(&self) -> [QueuePair; 2] {
        let mut pair = self.0.each_ref().map(|(pd, cq)| pd.qp().cq(cq).rc().unwrap());
        connect(&mut pair);
        pair
    }

    /// Runs both devices by polls alone, until a send completes.
    fn poll_for_send(&self) -> u64 {
        loop {
            assert!(self.0[1].1.poll().unwrap().is_none());
            if let Some(done) = self.0[0].1.poll().unwrap() {
                return done.ok().unwrap().id();
            }
        }
    }
}

fn connect([a, b]: &mut [QueuePair; 2]) {
    a.connect(b.endpoint()).unwrap();
    b.connect(a.endpoint()).unwrap();
}

#[test]
fn a_flushed_request_of_a_forgotten_chain_is_never_sent() {
    for pd in Profile::ALL.map(domain) {
        let (mut a, mut b) = (pd.qp().ud(QKEY).unwrap(), pd.qp().ud(QKEY).unwrap());
        let (way, to) = (pd.address_handle(Path::to(pd.device().gid())).unwrap(), b.number());
        b.post_recv(0, pd.buffer(100).unwrap()).unwrap();
        a.post_send(Request::send(pd.buffer(TOO_LONG).unwrap()).to(&way, to, QKEY)).unwrap();
        let mut chain = a.chain();
        chain.post_send(Request::send(pd.buffer(8).unwrap()).to(&way, to, QKEY)).unwrap();
        std::mem::forget(chain);
        assert_eq!([status(&a), status(&a)], [Status::LocalLength, Status::Flushed]);
        move_to(&mut a, QpState::Rts);
        a.post_send(Request::send(b"next").to(&way, to, QKEY)).unwrap();
        assert_eq!(b.recv_cq().wait(PATIENCE).unwrap().data(), b"next");
    }
}

#[test]
fn completions_stay_in_step_after_several_laps_of_flushes_in_sqe() {
    for pd in Profile::ALL.map(domain) {
        let mut qp = pd.qp().depth(4, 4).ud(QKEY).unwrap();
        let (way, to) = (pd.address_handle(Path::to(pd.device().gid())).unwrap(), qp.number());
        let send = |qp: &mut QueuePair, length| {
            qp.post_send(Request::send(pd.buffer(length).unwrap()).to(&way, to, QKEY)).unwrap();
        };
        send(&mut qp, TOO_LONG);
        assert_eq!(status(&qp), Status::LocalLength);
        for _ in 0..1001 {
            send(&mut qp, 8);
            assert_eq!(status(&qp), Status::Flushed);
        }
        move_to(&mut qp, QpState::Rts);
        send(&mut qp, 8);
        send(&mut qp, TOO_LONG);
        assert_eq!([status(&qp), status(&qp)], [Status::Success, Status::LocalLength]);
    }
}

#[test]
fn with_no_timeout_a_peer_that_is_silent_and_then_dies_fails_the_qp() {
    let Neighbours([(pd, _), (peers_pd, peers_cq)]) = Neighbours::new();
    let (mut qp, peer) = (pd.qp().rc().unwrap(), peers_pd.qp().rc().unwrap());
    qp.connect_with(peer.endpoint(), ConnectOptions { timeout: 0, ..Default::default() }).unwrap();
    qp.post_send(Request::send(b"x")).unwrap();
    assert!(qp.send_cq().wait(Duration::from_millis(100)).is_err());
    drop((peer, peers_pd, peers_cq));
    assert_eq!(status(&qp), Status::RetriesExceeded);
}

#[test]
fn a_qp_queued_behind_unsignalled_bulk_is_served_by_polls_alone() {
    let both = Neighbours::new();
    let [(pd, cq), (peers_pd, peers_cq)] = &both.0;
    let region = peers_pd.region(1 << 20, Access::REMOTE).unwrap();
    let mut pairs = [(); 3].map(|()| both.pair());
    let mut stalls = 0;
    for _ in 0..20 {
        let buffers = [1 << 20, 1 << 20, 4096].map(|size| pd.buffer(size).unwrap());
        for index in 0..300 {
            pairs[index % 3][0].post_send(Request::write(b"warm", region.remote())).unwrap();
            both.poll_for_send();
        }
        for ([qp, _], buffer) in pairs.iter_mut().zip(buffers) {
            let is_bulk = buffer.len() > 4096;
            let request = Request::write(buffer, region.remote());
            qp.post_send(if is_bulk { request.unsignalled() } else { request }).unwrap();
        }
        (0..40).for_each(|_| assert!(peers_cq.poll().unwrap().is_none()));
        // The 65 fragments need a few hundred polls, or one run of a progress thread.
        if !(0..100_000).any(|_| peers_cq.poll().is_ok() && cq.poll().unwrap().is_some()) {
            stalls += 1;
            both.poll_for_send();
        }
    }
    assert_eq!(stalls, 0);
}

#[test]
fn a_message_does_not_cross_a_reset_of_both_ends() {
    let both = Neighbours::new();
    let [(pd, _), (peers_pd, peers_cq)] = &both.0;
    let region = peers_pd.region(1 << 20, Access::REMOTE).unwrap();
    for _ in 0..30 {
        let ([mut bulk, _peer], mut pair) = (both.pair(), both.pair());
        let (long, room) = (pd.buffer(900 << 10).unwrap(), peers_pd.buffer(64).unwrap());
        for _ in 0..100 {
            bulk.post_send(Request::write(b"warm", region.remote())).unwrap();
            both.poll_for_send();
        }
        bulk.post_send(Request::write(long, region.remote())).unwrap();
        pair[0].post_send(Request::send(b"old")).unwrap();
        pair.iter_mut().for_each(|qp| move_to(qp, QpState::Reset));
        connect(&mut pair);
        pair[1].post_recv(0, room).unwrap();
        pair[0].post_send(Request::send(b"new")).unwrap();
        assert_eq!(peers_cq.wait(PATIENCE).unwrap().data(), b"new");
    }
}

#[test]
fn resets_do_not_fill_a_cq_that_nobody_polls() {
    let pd = domain(Profile::Thor);
    let mut qp = pd.qp().depth(4, 4).rc().unwrap();
    for _ in 0..1000 {
        qp.connect(qp.endpoint()).unwrap();
        move_to(&mut qp, QpState::Error);
        move_to(&mut qp, QpState::Reset);
    }
    assert_eq!(pd.device().next_event(Duration::ZERO).unwrap(), None);
    assert!(qp.send_cq().poll().unwrap().is_none());
}
