//! A shared receive that a message has begun to fill.

use crate::support::*;
use bnxt_re::*;

#[test]
fn a_qp_that_stops_in_mid_message_gives_its_receive_back() {
    each_layout(|net| {
        let srq = net.far.srq(1, 1).unwrap();
        for is_destroyed in [false, true] {
            let (mut a, mut b) = join(net.near.qp(), net.far.qp().srq(&srq));
            srq.post_recv(7, room(&b, 3 * FRAGMENT)).unwrap();
            // The first fragment arrives, and the second cannot be sent.
            let foreign = net.near.device().alloc_pd().unwrap().buffer(FRAGMENT).unwrap();
            let halves = Buffers::from([room(&a, FRAGMENT), foreign]);
            fails(&mut a, Request::send(halves), Status::LocalProtection);
            let buffers = match is_destroyed {
                true => b.destroy(),
                false => {
                    move_to(&mut b, QpState::Error);
                    completes(b.recv_cq(), 7, Status::Flushed).into_buffers()
                }
            };
            assert_eq!(gathered(buffers).len(), 3 * FRAGMENT);
        }
    });
}
