//! UD: payloads, drops, and the life of an address handle.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;

const QKEY: u32 = 0x1111;
const GRH: usize = Completion::GRH_BYTES;

fn sockets(net: &Net) -> (QueuePair, QueuePair, AddressHandle) {
    let (a, b) = (net.near.qp().ud(QKEY).unwrap(), net.far.qp().ud(QKEY).unwrap());
    let way = net.near.address_handle(Path::to(b.endpoint().gid)).unwrap();
    (a, b, way)
}

#[test]
fn a_short_receive_fails_alone() {
    each_net(|net| {
        let (mut a, mut b, way) = sockets(net);
        for (id, len) in [(1, GRH + 3), (2, GRH + 4)] {
            receive(&mut b, id, len);
            run(&mut a, Request::send(b"four").to(&way, b.number(), QKEY));
        }
        let error = completes(b.recv_cq(), 1, Status::LocalLength).error().unwrap();
        explains(error, "is 44 bytes, and the posted receive holds 43");
        assert_eq!(done(b.recv_cq()).data(), b"four");
    });
}

#[test]
fn ud_takes_only_addressed_sends() {
    each_net(|net| {
        let (mut a, b, way) = sockets(net);
        let write = Request::write((), RemoteAddress::default()).to(&way, b.number(), QKEY);
        for request in [Request::send(()), write] {
            assert_eq!(a.post_send(request).unwrap_err().error.errno(), nix::libc::EINVAL);
        }
    });
}

#[test]
fn a_burst_is_not_lost_while_receives_last() {
    each_net(|net| {
        let (mut a, _, way) = sockets(net);
        let mut b = net.far.qp().depth(1, 2000).ud(QKEY).unwrap();
        (0..)
            .zip(net.far.buffers(2000, GRH + 8).unwrap())
            .for_each(|(id, into)| b.post_recv(id, into).unwrap());
        for id in 0..2000_u64 {
            run(&mut a, Request::send(&id.to_ne_bytes()).to(&way, b.number(), QKEY));
        }
        (0..2000_u64).for_each(|id| assert_eq!(done(b.recv_cq()).data(), id.to_ne_bytes()));
    });
}

#[test]
fn a_datagram_of_the_whole_mtu_arrives_with_its_source_and_immediate() {
    each_net(|net| {
        let (mut a, mut b, way) = sockets(net);
        let bytes = pattern(1, net.near.device().mtu().bytes() as usize);
        receive(&mut b, 1, GRH + bytes.len());
        let send = Request::send_with_immediate(holding(&a, &bytes), 0x0102_0304);
        run(&mut a, send.to(&way, b.number(), QKEY));
        let got = completes(b.recv_cq(), 1, Status::Success);
        assert_eq!((got.byte_len(), got.immediate()), (GRH + bytes.len(), Some(0x0102_0304)));
        assert_eq!((got.source_qp(), got.qp()), (Some(a.number()), b.number()));
        same_bytes(got.data(), &bytes);
    });
}

#[test]
fn a_wrong_qkey_is_dropped_and_its_sender_is_not_told() {
    each_net(|net| {
        let (mut a, mut b, way) = sockets(net);
        receive(&mut b, 1, GRH + 8);
        run(&mut a, Request::send(b"lost").to(&way, b.number(), QKEY + 1));
        run(&mut a, Request::send(b"found").to(&way, b.number(), QKEY));
        assert_eq!(done(b.recv_cq()).data(), b"found");
    });
}

/// The send may fail or be refused, but it goes nowhere else, and its buffer comes back.
#[test]
fn an_address_handle_may_be_dropped_before_or_during_its_send() {
    each_net(|net| {
        for is_dropped_first in [true, false] {
            for _ in 0..10 {
                let (mut a, mut b, way) = sockets(net);
                receive(&mut b, 1, GRH + 8);
                let send = Request::send(holding(&a, b"at risk")).to(&way, b.number(), QKEY);
                let way = (!is_dropped_first).then_some(way);
                let posted = a.post_send(send);
                drop(way);
                let (is_sent, back) = match posted {
                    Err(refused) => (false, refused.data.into()),
                    Ok(()) => {
                        let completion = a.send_cq().wait(PATIENCE).unwrap();
                        (completion.status() == Status::Success, completion.into_buffers())
                    }
                };
                assert_eq!(gathered(back), b"at risk");
                match is_sent {
                    true => assert_eq!(done(b.recv_cq()).data(), b"at risk"),
                    false => assert!(b.recv_cq().poll().unwrap().is_none()),
                }
            }
        }
    });
}
