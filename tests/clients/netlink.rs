//! RDMA netlink, through iproute2's `rdma` and rdma-core's libraries.

use crate::harness::{Lab, Running, Stack};
use serde_json::{Value, json};

fn rdma(lab: &Lab, words: &str) -> Vec<Value> {
    let output = lab.run(&format!("rdma -j {words}")).output;
    serde_json::from_str(output.lines().find(|line| line.starts_with('[')).unwrap()).unwrap()
}

#[track_caller]
fn assert_has(found: &Value, wanted: Value) {
    for (name, value) in wanted.as_object().unwrap() {
        assert_eq!(&found[name], value, "{name} in {found}");
    }
}

/// Starts a process that holds objects, and gives its id and the number of its RC QP.
fn hold(lab: &Lab, datagram_qps: usize) -> (Running, u32, u32) {
    let holder = lab.start(&format!("./resources {datagram_qps}"));
    let holder = holder.until("make its objects", |it| it.output().contains("holding"));
    let output = holder.output();
    let mut numbers = output.split_once("holding").unwrap().1.split_whitespace();
    let mut next = || numbers.next().unwrap().parse().unwrap();
    (holder, next(), next())
}

#[test]
fn devices_and_links() {
    let lab = Lab::new(Stack::Debian).options("--devices 2 --fault port=down,device=bnxt_re1");
    let (devices, links) = (rdma(&lab, "dev"), rdma(&lab, "link"));
    assert_eq!((devices.len(), links.len()), (2, 2));
    let guid = "0200:00ff:fe00:0002";
    assert_has(&devices[1], json!({"ifname": "bnxt_re1", "node_type": "ca", "node_guid": guid}));
    assert_has(
        &links[0],
        json!({"ifname": "bnxt_re0", "port": 1, "state": "ACTIVE", "netdev": "lo"}),
    );
    assert_has(&links[1], json!({"state": "DOWN", "physical_state": "DISABLED"}));
    assert_eq!(rdma(&lab, "link show bnxt_re1/1"), links[1..]);
    assert!(lab.run("rdma system").output.contains("netns shared copy-on-fork on"));
}

#[test]
fn framing_errors_and_socket_calls() {
    let lab = Lab::new(Stack::Debian);
    for flags in ["-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2"] {
        lab.compile("netlink", &["tests/clients/programs/netlink.c"], flags);
        lab.run("./netlink");
    }
}

#[test]
fn the_objects_of_other_processes_under_each_driver() {
    for (stack, driver) in Stack::BOTH.into_iter().flat_map(|it| [(it, "native"), (it, "stock")]) {
        // With no sysfs, libibverbs can have found the devices only through netlink.
        let lab = Lab::new(stack).options(&format!("--devices 2 --driver {driver}"));
        let finder =
            Lab::new(stack).options(&format!("--driver {driver}")).env("SYSFS_PATH", "/no");
        assert!(finder.run("ibv_devices").output.contains("bnxt_re0"));

        lab.compile("resources", &["tests/clients/programs/resources.c"], "-libverbs");
        let ((_first, pid, qp), _second) = (hold(&lab, 2), hold(&lab, 0));
        let summary = rdma(&lab, "resource");
        assert_has(&summary[0], json!({"ifname": "bnxt_re0", "qp": 0, "ctx": 0}));
        assert_has(&summary[1], json!({"pd": 2, "cq": 2, "qp": 4, "mr": 2, "ctx": 2, "srq": 2}));

        let own = |kind| rdma(&lab, &format!("resource show {kind} pid {pid}")).remove(0);
        let (context, pd) = (own("ctx")["ctxn"].clone(), own("pd"));
        assert_has(
            &pd,
            json!({"ifname": "bnxt_re1", "users": 5, "ctxn": context, "comm": "resources"}),
        );
        assert_has(&own("cq"), json!({"users": 6, "ctxn": context}));
        assert_has(&own("mr"), json!({"mrlen": 12345, "pdn": pd["pdn"], "rkey": null}));
        assert_has(&own("srq"), json!({"lqpn": [qp.to_string()], "pdn": pd["pdn"]}));
        assert_has(
            &rdma(&lab, &format!("resource show qp link bnxt_re1/1 lqpn {qp}"))[0],
            json!({"type": "RC", "state": "RTR", "rqpn": 4321, "rq-psn": 77, "pid": pid, "pdn": pd["pdn"]}),
        );
        let pds = rdma(&lab, "resource show pd");
        assert_ne!(pds[0]["pdn"], pds[1]["pdn"]);
    }
}

#[test]
fn rdma_cm_ids() {
    let lab = Lab::new(Stack::Debian);
    let _server = lab.start("rping -s -a 0.0.0.0 -p 7471").listening_on_cm(&lab);
    let listener = rdma(&lab, "resource show cm_id link bnxt_re0/-").remove(0);
    assert_has(&listener, json!({"state": "LISTEN", "ps": "TCP", "src-addr": "0.0.0.0:7471"}));
    let client = lab.start("rping -c -a 127.0.0.1 -p 7471 -v");
    let _client = client.until("ping", |it| it.output().contains("ping data"));
    let ids = rdma(&lab, "resource show cm_id state CONNECT");
    assert_eq!(ids.len(), 2);
    assert_eq!(ids[0]["src-addr"], ids[1]["dst-addr"]);
    let qp = rdma(&lab, &format!("resource show qp lqpn {}", ids[0]["lqpn"])).remove(0);
    assert_has(&qp, json!({"state": "RTS", "rqpn": ids[1]["lqpn"], "pid": ids[0]["pid"]}));
    assert_has(&rdma(&lab, "resource")[0], json!({"cm_id": 3, "qp": 2}));
}

#[test]
fn a_dump_that_is_larger_than_the_socket() {
    let lab = Lab::new(Stack::Debian);
    lab.compile("resources", &["tests/clients/programs/resources.c"], "-libverbs");
    let _holder = hold(&lab, 5000);
    let qps = rdma(&lab, "resource show qp");
    assert_eq!(qps.iter().filter(|qp| qp["type"] == "UD" && qp["state"] == "RESET").count(), 5000);
}

#[test]
fn statistics_are_those_of_sysfs() {
    let lab = Lab::new(Stack::Debian);
    let traffic = crate::pingpong::both_ends(crate::harness::free_port(), "-n 25");
    let output =
        lab.run(&format!("sh -ec '{traffic}; rdma statistic show link bnxt_re0/1'")).output;
    assert!(output.contains("link bnxt_re0/1 tx_send_req 50 tx_write_req 0 "), "{output}");
}
