//! Each end of a cross-memory write, with the test playing the other end. The test can make
//! requests that no device would, and pause in states that a device leaves within a microsecond.

use crate::support::procfs::may_reach;
use crate::support::*;
use bnxt_re::*;
use bnxt_re_emulator::fabric::Member;
use bnxt_re_emulator::transport::shm::*;
use bnxt_re_os::{Barrier, Span};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

/// A member of the domain's fabric, and a QP that is connected to one of its numbers.
fn fake_member(pd: &ProtectionDomain) -> (Member, Route, QueuePair) {
    let member = Member::join(pd.device().fabric().unwrap().clone()).unwrap();
    let number = member.lease(Transport::Rc, 0).unwrap().next().unwrap();
    let mut qp = pd.qp().rc().unwrap();
    let endpoint = Endpoint::new(pd.device().gid(), number, 0);
    qp.connect(endpoint).unwrap();
    (member, Route::new().with_to(qp.number().0).with_from(number.0), qp)
}

struct Requester {
    channel: Channel,
    memory: ShmRing,
    writer: CrossMemoryWriter,
    qp: QueuePair,
}

impl Requester {
    /// Opens a link and has a first request served. Where the kernel forbids cross-memory writes,
    /// checks that the memory is not opened, and returns `None`.
    fn connect(pd: &ProtectionDomain) -> Option<Self> {
        let (member, route, qp) = fake_member(pd);
        let (place, (memory, file)) =
            (member.find(qp.number()).unwrap().unwrap(), ShmRing::create().unwrap());
        let link = LinkId { requester: 0, responder: place.engine };
        let channel = Channel::new(member.fabric().call(place.member).unwrap().into(), link, None);
        let mut ring = RequesterRing::new(memory.clone());
        let tag = Tag::new().with_kind(hw::WqeType::RDMA_READ).with_first(true).with_last(true);
        ring.send(&Fragment { tag, route, ..Fragment::default() }, ());
        let hello = Message::Hello { member: member.id(), identity: Default::default() };
        channel.send(&hello, &[file.as_fd()]).unwrap();
        eventually("it is served", || counters(&qp).served.reads != 0 && ring.refresh());
        let writer = CrossMemoryWriter::open(&channel.connection);
        assert_eq!(writer.is_some(), may_reach(std::process::id()));
        Some(Self { channel, memory, writer: writer?, qp })
    }

    fn ask(&self, responder: QpNum, region: &Region) {
        let (key, challenge) = (region.remote().key, self.writer.challenge());
        let request = CrossMemoryRequest { responder, key, challenge };
        self.channel.send(&Message::WantCrossMemory(request), &[]).unwrap();
    }

    /// Asks for cross-memory writes to a region, which must be the next one offered.
    fn get(&self, region: &Region) -> CrossMemoryOffer {
        self.ask(self.qp.number(), region);
        loop {
            assert!(readable(self.channel.connection.as_fd(), PATIENCE), "nothing was offered");
            if let Received::Message(_, Message::CrossMemory(offer), _) =
                self.channel.connection.receive()
            {
                assert_eq!(
                    (offer.responder, offer.handle.key),
                    (self.qp.number(), region.remote().key)
                );
                return offer;
            }
        }
    }
}

#[test]
fn an_offer_is_made_only_where_a_write_would_be_accepted() {
    let Net { near: pd, far: other } = Net::one_device(Profile::Thor);
    let Some(requester) = Requester::connect(&pd) else { return };
    let region = |pd: &ProtectionDomain, access| pd.region(8, access).unwrap();
    let closed =
        [region(&pd, Access::REMOTE - Access::REMOTE_WRITE), region(&other, Access::REMOTE)];
    closed.iter().for_each(|region| requester.ask(requester.qp.number(), region));

    // A QP on the same CQ is on the same engine.
    let open = region(&pd, Access::REMOTE);
    let reading = ConnectOptions { access: Access::REMOTE_READ, ..Default::default() };
    let (mut a, mut b) = join_with(pd.qp(), pd.qp().cq(requester.qp.send_cq()), reading);
    exchange(&mut a, &mut b);
    requester.ask(b.number(), &open);
    requester.get(&open);
}

fn write_once(requester: &Requester, offer: CrossMemoryOffer) {
    let mut bytes = *b"one word";
    let source = Span::from(&mut bytes[..]);
    requester.writer.write(&requester.memory, offer.handle, offer.address, source).unwrap();
}

#[test]
fn revoking_waits_for_a_running_writer_and_invalidates_a_stopped_ones_list() {
    let pd = Device::private().unwrap().alloc_pd().unwrap();
    let Some(requester) = Requester::connect(&pd) else { return };
    let region = pd.region(8, Access::REMOTE).unwrap();
    let offer = requester.get(&region);
    write_once(&requester, offer);
    // The kernel copies from the ring, whose pages the program's `userfaultfd` cannot block.
    let memory = &requester.memory;
    let copy = memory.words().iter().find(|word| word.load(Relaxed).to_ne_bytes() == *b"one word");
    let source = copy.unwrap().as_ptr().addr() as u64;
    let names_source = || memory.words().iter().any(|word| word.load(Relaxed) == source);
    assert!(names_source());
    let _inside = offer.handle.enter(memory, Barrier::new(), 0, 0).unwrap();
    // Starting a thread may sleep, so the owner waits until that is over.
    let is_spinning = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let owner = scope.spawn(|| {
            eventually("the writer spins", || is_spinning.load(Relaxed));
            region.revoke()
        });
        is_spinning.store(true, Relaxed);
        let start = Instant::now();
        while offer.handle.is_live(memory) {
            assert!(start.elapsed() < PATIENCE);
        }
        let start = Instant::now();
        while !owner.is_finished() && start.elapsed() < QUIET {}
        assert!(start.elapsed() >= QUIET, "the region went from under a running writer");
        assert_eq!(owner.join().unwrap(), b"one word");
    });
    assert!(!names_source(), "the kernel could still be told to copy");
}

/// A killed process leaves the in-use word set, and a running thread may reuse its thread id.
#[test]
fn revoking_does_not_wait_for_a_writer_that_has_hung_up_or_is_elsewhere() {
    for hangs_up in [true, false] {
        let pd = Device::private().unwrap().alloc_pd().unwrap();
        let Some(requester) = Requester::connect(&pd) else { return };
        let region = pd.region(8, Access::REMOTE).unwrap();
        let offer = requester.get(&region);
        write_once(&requester, offer);
        let _inside = offer.handle.enter(&requester.memory, Barrier::new(), 0, 0).unwrap();
        let _channel = Some(requester.channel).filter(|_| !hangs_up);
        let (owner, start) = (std::thread::spawn(|| region.revoke()), Instant::now());
        while !owner.is_finished() {
            assert!(start.elapsed() < PATIENCE, "the owner is stuck");
        }
    }
}

#[test]
fn a_write_bypasses_the_ring_only_with_a_proof_and_behind_no_other_request() {
    let pd = Device::private().unwrap().alloc_pd().unwrap();
    let (member, route, mut qp) = fake_member(&pd);
    let (proven, forged, target) = (Key(1), Key(2), AtomicU64::new(0));
    let write = |qp: &mut QueuePair, key, bytes: &[u8]| {
        qp.post_send(Request::write(bytes, RemoteAddress { address: 0, key })).unwrap();
    };
    write(&mut qp, proven, &[0; 8]);
    let connection = std::sync::Arc::new(member.accept(drop).unwrap());
    let Received::Message(Some(link), _, file) = connection.receive() else {
        panic!("no greeting came")
    };
    let channel = Channel::new(connection.clone(), link, None);
    channel.send(&Message::Welcome, &[]).unwrap();
    let memory = ShmRing::attach(&file.unwrap().into()).unwrap();
    let (mut ring, mut issuer) =
        (ResponderRing::new(memory.clone()), MappingTable::new(memory.clone()));
    let mut serve = |qp: &QueuePair, requests| {
        let served = (0..requests).filter(|_| ring.has_work().then(|| ring.accept()).is_some());
        let served = served.count();
        ring.acknowledge();
        (0..requests).for_each(|_| drop(done(qp.send_cq())));
        memory.responder().request_wakeup();
        served
    };

    let (is_allowed, mut responder_ends, mut writes) =
        (may_reach(std::process::id()), Vec::new(), 0);
    let address = target.as_ptr().expose_provenance() as u64;
    eventually("WRITEs cross memory", || {
        while let Received::Message(_, message, _) = connection.receive() {
            let (Message::WantCrossMemory(request), true) = (message, responder_ends.is_empty())
            else {
                continue;
            };
            for (key, challenge) in [(forged, address), (proven, request.challenge)] {
                let responder_end = CrossMemoryTarget::open(&connection, challenge).unwrap();
                let (handle, proof) = (issuer.issue(key).unwrap(), responder_end.proof());
                let (requester, responder) = (qp.number(), QpNum(route.from()));
                let offer = CrossMemoryOffer {
                    handle,
                    requester,
                    responder,
                    start: 0,
                    length: 8,
                    address,
                    proof,
                };
                channel.send(&Message::CrossMemory(offer), &[]).unwrap();
                responder_ends.push(responder_end);
            }
        }
        let bypassed_ring = serve(&qp, 1) == 0;
        writes += 1;
        let is_over = if is_allowed { bypassed_ring } else { writes == 100 };
        if !is_over {
            write(&mut qp, proven, &[0; 8]);
        }
        is_over
    });

    write(&mut qp, forged, &[1; 8]);
    assert_eq!(serve(&qp, 1), 1);
    // Three bytes must use the ring. The responder may fall asleep just as they arrive.
    write(&mut qp, proven, &[2; 3]);
    memory.responder().request_wakeup();
    write(&mut qp, proven, &[3; 8]);
    assert_eq!((target.load(Relaxed), serve(&qp, 2)), (0, 2));
}
