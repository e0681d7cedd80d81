//! Device-wide faults: port down, partitions, bandwidth caps and fatal errors.

use crate::support::*;
use crate::{inject, net_with};
use bnxt_re::*;
use std::time::{Duration, Instant};

#[test]
fn nothing_passes_a_port_that_is_down_in_either_direction() {
    each_profile(|net| {
        let ((mut a, mut b), (mut c, mut d)) =
            (net.pair_with(impatient()), net.pair_with(impatient()));
        let (mut e, mut f) = net.pair();
        let region = Memory::Shared.region(&net.far, 8, Access::all());
        go_direct(&mut a, region.remote());
        inject(&net.far, "port=down");
        assert_eq!((event(&b), net.far.device().is_port_up()), (AsyncEvent::PortDown, false));
        let write = Request::write(&[1; 8], region.remote());
        says(fails(&mut a, write, Status::RetriesExceeded), "fault rule 1 has taken down");
        receive(&mut c, 1, 8);
        fails(&mut d, Request::send(b"out"), Status::RetriesExceeded);
        assert_eq!(region.to_vec(), [0; 8]);

        inject(&net.far, "port=up");
        assert_eq!((event(&b), net.far.device().is_port_up()), (AsyncEvent::PortActive, true));
        exchange(&mut e, &mut f);
        move_to(&mut b, QpState::Reset);
    });
}

#[test]
fn retries_carry_a_connection_over_a_short_outage() {
    for rank in 0..2 {
        let net = net_with(&format!(
            "on=any nth=2 rank=0 delay=1ms; on={} nth=2 rank={rank} port=down for=20ms",
            ["send", "recv"][rank]
        ));
        let (mut a, mut b) = net.pair_with(ConnectOptions { timeout: 15, ..Default::default() });
        (0..3).for_each(|_| exchange(&mut a, &mut b));
        let qp = [&a, &b][rank];
        assert_eq!([event(qp), event(qp)], [AsyncEvent::PortDown, AsyncEvent::PortActive]);
        assert_ne!(counters(&a).retries, 0);
    }
}

#[test]
fn a_partition_divides_only_its_two_sides() {
    for (injected_end, sides) in [(0, "rank0,rank1"), (1, "bnxt_re0,bnxt_re1")] {
        let net = net_with("");
        let third =
            Device::builder().fabric(net.near.device().fabric().unwrap()).number(2).open().unwrap();
        let third = third.alloc_pd().unwrap();
        let injected_at = [&net.near, &net.far][injected_end];
        inject(injected_at, &format!("partition={sides}"));
        let (mut a, mut b) = net.pair_with(impatient());
        receive(&mut b, 1, 8);
        says(fails(&mut a, Request::send(b"across"), Status::RetriesExceeded), "partition");
        let (mut c, mut d) = join(injected_at.qp(), third.qp());
        exchange(&mut c, &mut d);
        exchange(&mut d, &mut c);

        injected_at.device().clear_faults().unwrap();
        let (mut a, mut b) = net.pair();
        exchange(&mut a, &mut b);
    }
}

#[test]
fn a_bandwidth_cap_is_shared_by_a_devices_qps() {
    let net = net_with("bandwidth=160Mb/s");
    let region = net.far.region(1 << 20, Access::REMOTE_WRITE).unwrap();
    let (mut pairs, start) = ([net.pair(), net.pair()], Instant::now());
    for (qp, _) in &mut pairs {
        qp.post_send(Request::write(holding(qp, &pattern(1, 500_000)), region.remote())).unwrap();
    }
    pairs.iter().for_each(|(qp, _)| drop(done(qp.send_cq())));
    assert!(start.elapsed() >= Duration::from_millis(49));
    same_bytes(&region.to_vec()[..500_000], &pattern(1, 500_000));
}

#[test]
fn a_fatal_error_flushes_everything_and_allows_only_teardown() {
    let net = net_with("");
    let (mut a, mut b) = net.pair_with(impatient());
    receive(&mut b, 1, 8);
    inject(&net.far, "fatal=true after=5ms");
    assert_eq!(event(&b), AsyncEvent::DeviceFatal);
    says(completes(b.recv_cq(), 1, Status::Flushed).error().unwrap(), "fatal error");
    fails(&mut a, Request::send(b"anyone?"), Status::RetriesExceeded);
    assert_eq!(net.far.device().create_cq(1).unwrap_err().errno(), 5);
    assert_eq!(b.state().unwrap(), QpState::Error);
}
