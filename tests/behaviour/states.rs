//! The card's own limits on state changes.

use crate::support::requests::{to_rtr, to_rts};
use crate::support::*;
use bnxt_re::*;

#[test]
fn only_the_requesters_read_depth_may_be_past_the_limit() {
    each_profile(|net| {
        let mut qp = net.near.qp().rc().unwrap();
        let ready = to_rtr(qp.endpoint(), Mtu::B4096);
        let error = qp.modify(&QpAttributes { max_dest_rd_atomic: Some(128), ..ready });
        says(error.unwrap_err(), "max_dest_rd_atomic is 128, and the limit is 126");
        qp.modify(&ready).unwrap();
        qp.modify(&QpAttributes { max_rd_atomic: Some(128), ..to_rts(0) }).unwrap();
        assert_eq!(qp.query().unwrap().max_rd_atomic, Some(126));
    });
}
