//! A `fork` child cannot disturb its parent's queues, though a provider's rings may be shared.

use crate::backend::*;
use crate::support::fork::{forked, succeeds};
use crate::support::*;
use bnxt_re::*;

#[test]
fn a_child_that_posts_polls_and_drops_leaves_its_parent_alone() {
    alone(&[], || {
        let net = net();
        let srq = net.far.srq(4, 1).unwrap();
        let (mut a, b) = join(net.near.qp(), net.far.qp().srq(&srq));
        let region = net.far.region(8, Access::REMOTE).unwrap();
        let way = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
        (0..2).for_each(|id| srq.post_recv(id, room(&b, 8)).unwrap());
        b.recv_cq().arm().unwrap();
        run(&mut a, Request::send(b"before"));
        assert!(readable(b.recv_cq().descriptor().unwrap(), PATIENCE));

        let (child, kept) =
            forked((net, srq, a, b, region, way), |(net, srq, mut a, b, region, _way)| {
                // A post may reach the child's own copy of a ring, but must get no further.
                let _ = a.post_send(Request::send(b"child's"));
                let _ = a.chain().post_send(Request::write(b"child's", region.remote()));
                let _ = a.post_recv(9, ());
                let _ = srq.post_recv(9, ());
                let _ = b.recv_cq().arm();
                let mut polls: Vec<_> = (0..4).map(|_| b.recv_cq().wait(QUIET)).collect();
                assert!(matches!(polls.pop(), Some(Err(Error::Inherited))));
                assert!(matches!(
                    a.modify(&QpAttributes::to(QpState::Error)),
                    Err(Error::Inherited)
                ));
                assert!(matches!(b.recv_cq().resize(4096), Err(Error::Inherited)));
                assert!(matches!(net.near.buffer(8), Err(Error::Inherited)));
                assert!(matches!(net.far.device().next_event(QUIET), Err(Error::Inherited)));
            });
        succeeds(child);
        let (_net, _srq, mut a, mut b, region, _way) = kept;
        assert!(readable(b.recv_cq().descriptor().unwrap(), QUIET), "the child took the wake-up");
        assert_eq!(completes(b.recv_cq(), 0, Status::Success).data(), b"before");
        assert_eq!(region.to_vec(), [0; 8]);
        run(&mut a, Request::write(b"parent's", region.remote()));
        run(&mut a, Request::send(b"after"));
        assert_eq!(completes(b.recv_cq(), 1, Status::Success).data(), b"after");
        assert_eq!(region.to_vec(), b"parent's");
        exchange(&mut b, &mut a);
        stays_empty(a.send_cq());
    });
}

#[test]
fn a_child_opens_a_device_afresh() {
    alone(&[], || {
        let (child, (mut a, mut b)) = forked(net().pair(), |inherited| {
            let (mut a, mut b) = net().pair();
            drop(inherited);
            exchange(&mut a, &mut b);
        });
        succeeds(child);
        exchange(&mut a, &mut b);
    });
}
