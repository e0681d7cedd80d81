//! A CQ that overruns.

use crate::support::*;
use bnxt_re::*;

#[test]
fn an_overrun_fails_the_cq_and_its_qps() {
    each_layout(|net| {
        let cq = net.far.device().create_cq(4).unwrap();
        let (mut a, mut b) =
            join_with(net.near.qp(), net.far.qp().depth(1, 2000).cq(&cq), impatient());
        let overran = (0..2000).any(|id| {
            b.post_recv(id, ()).unwrap();
            a.post_send(Request::send(())).unwrap();
            a.send_cq().wait(PATIENCE).unwrap().status() != Status::Success
        });
        assert!(overran);
        assert_eq!(event(&b), AsyncEvent::CqError(cq.id()));
        assert_eq!(event(&b), AsyncEvent::QpFatal(b.number()));
        assert_eq!(b.state().unwrap(), QpState::Error);
        let error =
            (0..).find_map(|id| cq.wait(PATIENCE).map(|got| assert_eq!(got.id(), id)).err());
        says(error.unwrap(), format!("CQ {} overran", cq.id()));
    });
}
