//! The rules that name a cluster's hosts.

use crate::support::says;
use bnxt_re::{Device, Faults};
use bnxt_re_diag::ClusterAction;
use std::time::Duration;

#[test]
fn rules_for_links_and_power_are_split_from_those_for_nics() {
    let faults: Faults = "seed=7; port=down host=host1 device=bnxt_re1 after=1s for=2s; \
        drop=1% host=host1; partition=host0,HOST2; port=down pid=3; on=send port=down; \
        power=off host=host2"
        .parse()
        .unwrap();
    let (cluster, rest) = faults.split_cluster_rules();
    assert_eq!(rest.to_string(), "seed=7; drop=1% host=host1; port=down pid=3; on=send port=down");
    let found: Vec<_> = cluster.iter().map(|it| (it.action, it.host, it.device)).collect();
    let expected = [
        (ClusterAction::PortDown, Some(1), Some(1)),
        (ClusterAction::Partition([0, 2]), None, None),
        (ClusterAction::PowerOff, Some(2), None),
    ];
    assert_eq!(found, expected);
    let second = Duration::from_secs(1);
    assert_eq!((cluster[0].after, cluster[0].duration), (second, Some(2 * second)));
    faults.check_hosts(Some(3)).unwrap();
    says(
        faults.check_hosts(Some(2)).unwrap_err(),
        "names host2, but the cluster has host0 to host1",
    );
}

#[test]
fn a_rule_about_hosts_that_could_never_work_is_refused() {
    for (line, reason) in [
        ("power=off", "needs `host`"),
        ("power=of host=host1", "the nearest is \"off\""),
        ("power=on host=host1 for=1s", "not `power=on`"),
        ("power=off host=host1 device=bnxt_re0", "not a `device`"),
        ("power=off host=host1 on=send", "take no `on`"),
        ("partition=host1,host1", "from itself"),
        ("partition=host1,rank0", "only from another host"),
        ("partition=host0,host1 host=host0", "takes no `host`"),
        ("port=down host=alpha", "is not a host"),
    ] {
        says(line.parse::<Faults>().unwrap_err(), reason);
    }
    let device = Device::private().unwrap();
    for line in ["port=down host=host0", "power=off host=host1", "partition=host0,host1"] {
        says(device.inject(&line.parse().unwrap()).unwrap_err(), "this is not a cluster");
    }
}
