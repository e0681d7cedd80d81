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
