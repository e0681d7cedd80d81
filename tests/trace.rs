//! Traces from the Rust API.
#![cfg(not(loom))]
#![allow(unused_must_use)] // The helpers have checked the completions that they return.

mod support;
#[path = "support/traces.rs"]
mod traces;

use bnxt_re::*;
use serde_json::Value;
use support::*;
use traces::Timeline;

/// The trace of a test on two devices, and its text.
fn traced(
    profile: Profile,
    options: TraceOptions,
    test: impl Fn(&Net),
) -> (Timeline, String, TraceSummary) {
    let folder = tempfile::tempdir().unwrap();
    let (path, fabric) = (folder.path().join("trace.JSON"), Fabric::private().unwrap());
    let options = TraceOptions { folder: folder.path().into(), ..options };
    let trace = Trace::create_with(&path, &options).unwrap();
    let builder = Device::builder().fabric(&fabric).profile(profile).trace(&trace);
    let open = |number| builder.clone().number(number).open().unwrap().alloc_pd().unwrap();
    let net = Net { near: open(0), far: open(1) };
    test(&net);
    let (summary, text) = (trace.finish().unwrap(), std::fs::read_to_string(&path).unwrap());
    assert_eq!(summary.bytes, text.len() as u64);
    // The devices outlive the recording.
    let (mut a, mut b) = net.pair();
    (0..300).for_each(|_| exchange(&mut a, &mut b));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    (Timeline::read(&path), text, summary)
}

fn each_trace(test: impl Fn(&Net), check: impl Fn(Timeline)) {
    for profile in Profile::ALL {
        check(traced(profile, TraceOptions::default(), &test).0);
    }
}

/// The value of `field` for each flow. Both ends of a flow must have the same value.
#[track_caller]
fn matching_field<'a>(flows: Vec<(&'a Value, &'a Value)>, field: &str) -> Vec<&'a Value> {
    let agreed = |(tail, head): (&'a Value, &'a Value)| {
        assert_eq!(tail["args"][field], head["args"][field]);
        &tail["args"][field]
    };
    flows.into_iter().map(agreed).collect()
}

#[test]
fn flows_link_each_wqe_to_its_cqes_across_ring_wraps() {
    const ROUNDS: usize = 150;
    let test = |net: &Net| {
        let srq = net.far.srq(4, 1).unwrap();
        let (mut a, b) = join(net.near.qp().depth(4, 1), net.far.qp().srq(&srq));
        for round in 0..ROUNDS as u32 {
            let data = || holding(&a, &pattern(1, [8, 5000, 3 * FRAGMENT][round as usize % 3]));
            let [first, second] = [data(), data()];
            (0..2).for_each(|_| srq.post_recv(0, room(&b, 3 * FRAGMENT)).unwrap());
            a.post_send(Request::send_with_immediate(first, 2 * round).unsignalled()).unwrap();
            run(&mut a, Request::send_with_immediate(second, 2 * round + 1));
            (0..2).for_each(|_| drop(done(b.recv_cq())));
        }
    };
    each_trace(test, |trace| {
        let received = trace.between("SEND_WITH_IMM WQE", "RC_RECEIVE CQE");
        assert_eq!(matching_field(received, "immediate").len(), 2 * ROUNDS);
        assert_eq!(
            matching_field(trace.between("RECEIVE WQE", "RC_RECEIVE CQE"), "tag").len(),
            2 * ROUNDS
        );
        let sent = trace.between("SEND_WITH_IMM WQE", "REQUESTER CQE");
        assert_eq!(sent.len(), ROUNDS);
        for (round, (post, _)) in sent.into_iter().enumerate() {
            assert_eq!(post["args"]["immediate"], format!("{:#x}", 2 * round + 1));
        }
        assert_eq!(trace.named("SQ doorbell").len(), 2 * ROUNDS);
        assert_eq!(trace.named("SRQ doorbell").len(), 2 * ROUNDS);
        assert!(!trace.named("CQ doorbell").is_empty());
    });
}

#[test]
fn flows_link_one_sided_requests_to_the_responder() {
    let test = |net: &Net| {
        let ((mut a, _b), region) = (net.pair(), net.far.region(64, Access::REMOTE).unwrap());
        run(&mut a, Request::write(b"1234", region.remote()));
        run(&mut a, Request::read(net.near.buffer(16).unwrap(), region.remote()));
        fails(&mut a, Request::write(b"12345", region.remote().at(60)), Status::RemoteAccess);
    };
    each_trace(test, |trace| {
        assert_eq!(
            matching_field(trace.between("RDMA_WRITE WQE", "RDMA_WRITE served"), "length"),
            [4]
        );
        assert_eq!(
            matching_field(trace.between("RDMA_READ WQE", "RDMA_READ served"), "length"),
            [16]
        );
        for end in ["RDMA_WRITE refused", "REQUESTER CQE (failed)"] {
            let [(post, _)] = trace.between("RDMA_WRITE WQE", end)[..] else { panic!("{end}") };
            assert_eq!(post["args"]["length"], 5);
        }
        says(&trace.named("RDMA_WRITE refused")[0]["reason"], "64");
        assert_eq!(trace.named("REQUESTER CQE (failed)")[0]["status"], "REMOTE_ACCESS");
    });
}

#[test]
fn flows_stay_correct_after_drops_and_retransmissions() {
    let test = |net: &Net| {
        let counters = || net.far.device().counters().unwrap();
        let ah = net.near.address_handle(Path::to(net.far.device().gid())).unwrap();
        let (mut a, mut b) = (net.near.qp().ud(5).unwrap(), net.far.qp().ud(5).unwrap());
        receive(&mut b, 0, 64);
        run(&mut a, Request::send_with_immediate(b"lost", 1).to(&ah, b.number(), 6));
        run(&mut a, Request::send_with_immediate(b"found", 2).to(&ah, b.number(), 5));
        done(b.recv_cq());

        let (mut a, mut b) = net.pair();
        a.post_send(Request::send(b"early")).unwrap();
        eventually("two refusals", || counters().rnr_naks_sent >= 2);
        receive(&mut b, 0, 64);
        done(b.recv_cq());
    };
    each_trace(test, |trace| {
        assert_eq!(
            matching_field(trace.between("SEND_WITH_IMM WQE", "UD_RECEIVE CQE"), "immediate"),
            ["0x2"]
        );
        let [(lost, _)] = trace.between("SEND_WITH_IMM WQE", "SEND_WITH_IMM refused")[..] else {
            panic!("one datagram was dropped")
        };
        assert_eq!(lost["args"]["qkey"], "0x6");
        assert!(trace.between("SEND WQE", "SEND refused").len() >= 2);
        assert_eq!(matching_field(trace.between("SEND WQE", "RC_RECEIVE CQE"), "length"), [5]);
    });
}

#[test]
fn payloads_are_left_out_unless_asked_for() {
    let test = |net: &Net| {
        let (mut a, mut b) = net.pair();
        (0..2).for_each(|id| receive(&mut b, id, 1000));
        run(&mut a, Request::send(b"secret"));
        run(&mut a, Request::send(net.near.buffer_from(&[0xab; 1000]).unwrap()));
        (0..2).for_each(|_| drop(done(b.recv_cq())));
    };
    let (_, text, _) = traced(Profile::Thor, TraceOptions::default(), test);
    assert!(!text.contains(&hex::encode("secret")) && !text.contains(&"ab".repeat(8)));
    let (trace, ..) =
        traced(Profile::Thor, TraceOptions { payloads: true, ..Default::default() }, test);
    assert_eq!(trace.named("SEND WQE")[0]["inline"], hex::encode("secret"));
    assert_eq!(trace.named("SEND served")[1]["payload"], "ab".repeat(256));
}

#[test]
fn a_trace_stops_at_its_limit_and_says_so() {
    // The larger count fills the recording too.
    for (limit, messages) in [(Trace::MIN_LIMIT, 100), (100_000, 70_000)] {
        let options = TraceOptions { limit, ..Default::default() };
        let (trace, _, summary) = traced(Profile::Thor, options, |net| {
            let (mut a, mut b) = net.near.connected_pair().unwrap();
            (0..messages).for_each(|_| exchange(&mut a, &mut b));
        });
        assert!((limit - 1500..=limit).contains(&summary.bytes), "{summary}");
        assert_eq!(trace.events.len() as u64, summary.events + 1);
        assert_eq!(trace.events.last().unwrap()["name"], "trace cut short");
        says(summary, "cut short at its size limit");
    }
}

#[test]
fn dropping_a_trace_writes_it() {
    let file = tempfile::NamedTempFile::with_suffix(".json").unwrap();
    let (trace, fabric) = (Trace::create(file.path()).unwrap(), Fabric::private().unwrap());
    let pd = Device::builder().fabric(&fabric).trace(&trace).open().unwrap().alloc_pd().unwrap();
    let (mut a, mut b) = pd.connected_pair().unwrap();
    exchange(&mut a, &mut b);
    drop(trace);
    assert_eq!(Timeline::read(file.path()).between("SEND WQE", "RC_RECEIVE CQE").len(), 1);
}
