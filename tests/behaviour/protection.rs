//! Refusals that depend on the card's keys and packets.

use crate::support::requests::OneSided;
use crate::support::*;
use bnxt_re::*;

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

/// Keys are not secret, and two devices give out the same ones.
#[test]
fn no_key_opens_a_buffer_to_a_peer_or_to_another_device() {
    let net = Net::two_devices(Profile::Thor, Profile::Thor2);
    let (own, theirs) = (net.near.region(8, Access::REMOTE), net.far.buffer_from(b"only its"));
    let (key, buffer) = (own.as_ref().unwrap().remote().key, theirs.unwrap());
    let (mut a, _b) = net.pair();
    let guessed = RemoteAddress { address: buffer.as_ptr().addr() as u64, key };
    says(fails(&mut a, Request::write(b"a peer's", guessed), Status::RemoteAccess), "REMOTE_WRITE");

    let (mut a, _b) = net.pair();
    let source = net.far.region(8, Access::REMOTE).unwrap();
    a.post_send(Request::read(buffer, source.remote())).unwrap();
    let back = completes(a.send_cq(), 0, Status::LocalProtection).into_buffer().unwrap();
    assert_eq!(&back[..], b"only its");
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
