//! Congestion on real sockets with Linux's default buffer size, which the case sets and checks.

use super::ends::{self, Case};
use crate::network::{self, Family};

#[test]
fn eight_thousand_qps_each_way_all_succeed() {
    let hosts = network::pair(Family::V4);
    let labs = hosts.each_ref().map(|host| {
        host.segment();
        ends::lab(Some(host))
    });
    for end in Case::new("many_qps", hosts[1].address(), "").run(labs.each_ref()) {
        let done = end.counters.requested;
        assert_eq!([done.sends, done.writes, done.reads, done.atomics], [2000; 4]);
    }
}
