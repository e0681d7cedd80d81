//! Real sockets, with packets that nftables drops.

use super::ends::{self, Case};
use crate::harness::Running;
use crate::network::{self, Family};

#[test]
fn a_gibibyte_arrives_intact_with_one_packet_in_a_hundred_lost() {
    let hosts = network::pair(Family::V4);
    let labs = hosts.each_ref().map(|host| {
        host.segment();
        host.drop_packets("numgen random mod 100 == 0");
        ends::lab(Some(host))
    });
    let case = Case::new("bulk", hosts[1].address(), "MEBIBYTES=1024 TIMEOUT=15");
    let [asker, answerer] = case.run(labs.each_ref()).map(|end| end.counters);
    assert_eq!((asker.requested.bytes, answerer.served.sends), (1 << 30, 256));
    assert!(asker.retries > 0);
    for (sender, receiver) in [(asker, &hosts[1]), (answerer, &hosts[0])] {
        let share = receiver.dropped() as f64 / sender.packets_sent as f64;
        assert!((0.007..0.013).contains(&share), "{share} of {} lost", sender.packets_sent);
        assert_eq!(sender.packets_rejected, 0);
    }
}

#[test]
fn a_partition_ends_the_retries_on_time() {
    let hosts = network::pair(Family::V4);
    let labs = hosts.each_ref().map(|host| ends::lab(Some(host)));
    let [requester, responder] =
        Case::new("partition", hosts[1].address(), "").start(labs.each_ref());
    let requester = requester.until("connect", |it| it.output().contains("connected"));
    hosts[1].drop_packets("");
    std::fs::write(labs[0].path().join("cut"), "").unwrap();
    let [requester, _] = [requester, responder].map(Running::finish);
    let taken = requester.output.lines().find_map(|line| line.strip_prefix("milliseconds "));
    let taken: u64 = taken.unwrap().parse().unwrap();
    // There are four tries, and the specification lets each wait one to four timeouts.
    let least = 4 * (4096 << 16) / 1_000_000;
    assert!((least..4 * least).contains(&taken), "{taken} ms");
    assert_eq!(hosts[1].dropped(), 4);
}
