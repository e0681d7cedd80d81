//! Whatever fault the devices inject, every rank ends: with the right results, or with an error.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::comm::{Error, Job, Kinds, Lock, Op, Result};
use std::time::Duration;

const RANKS: usize = 3;

/// Uses every path. A wrong result panics.
fn program(job: &Job) -> Result<()> {
    let (next, last) = ((job.rank() + 1) % RANKS, (job.rank() + RANKS - 1) % RANKS);
    for (seed, length) in (0..).zip([8, 3000, 20_000, 200_000].into_iter().chain([8; 40])) {
        job.send(next, &pattern(seed, length))?;
        same_bytes(&job.recv_from(last)?, &pattern(seed, length));
    }
    let (mut window, many) = (job.allocate_window::<u64>(4001)?, vec![7; 4000]);
    window.fence()?;
    window.put(next, 1, &many)?;
    window.fence()?;
    for rank in 0..RANKS {
        window.lock(rank, Lock::Exclusive)?;
        window.accumulate(rank, 0, &[1], Op::Sum)?;
        let found = window.get(rank, 1, many.len())?;
        window.unlock(rank)?;
        assert!(found.wait()? == many);
    }
    assert_eq!(window.free()?[0], RANKS as u64);
    job.barrier()
}

/// How often the rules fired, and the errors that the ranks got.
fn run_with(rules: &str) -> (u64, Vec<String>) {
    println!("{rules}");
    let jobs = join_all(RANKS, |_, job| job.connect_timeout(Duration::from_secs(2)));
    let devices: Vec<_> = jobs.iter().map(|job| job.devices()[0].clone()).collect();
    devices.iter().for_each(|device| device.inject(&rules.parse().unwrap()).unwrap());
    let outcomes = at_once(jobs, |job| program(&job).and(job.leave()).err());
    let fired = devices.iter().flat_map(|device| device.faults_fired().unwrap()).sum();
    println!("{rules} has ended");
    (fired, outcomes.iter().flatten().map(ToString::to_string).collect())
}

fn each_is_reported(rules: impl IntoIterator<Item = String>) {
    let rules = Vec::from_iter(rules);
    in_time(|| {
        at_once(rules, |rules| {
            let (fired, errors) = run_with(&rules);
            assert!(fired != 0 && !errors.is_empty(), "{rules}: fired {fired} times, {errors:?}");
        });
    });
}

#[test]
fn a_failed_request_is_reported() {
    for status in ["retry_exc_err", "rem_access_err", "rem_op_err", "bad_resp_err"] {
        let places = ["send nth=1", "send nth=4", "any nth=30", "write nth=1", "read nth=1"];
        each_is_reported(places.map(|on| format!("rank=1 on={on} status={status}")));
    }
    each_is_reported(["rank=2 on=recv nth=20 status=loc_prot_err".into()]);
}

#[test]
fn a_failed_call_is_reported() {
    let calls =
        ["create_qp nth=1", "create_qp nth=3", "modify_qp nth=2", "reg_mr nth=1", "create_ah"];
    each_is_reported(calls.map(|on| format!("rank=1 on={on} errno=ENOMEM")));
}

#[test]
fn spare_buffers_are_freed_when_a_registration_lacks_memory() {
    directed(|[a, b]| {
        converse(&a, &b);
        let (to_b, device) = (a.endpoint(1).unwrap(), &a.devices()[0]);
        to_b.flush().unwrap();
        device.inject(&"on=reg_mr nth=1 errno=ENOMEM".parse().unwrap()).unwrap();
        to_b.buffer(1 << 20).unwrap();
        assert_eq!(device.faults_fired().unwrap(), [1]);
    });
}

#[test]
fn a_large_message_that_its_receiver_cannot_register_arrives_in_order() {
    directed(|[a, b]| {
        converse(&a, &b);
        // This gives the receiver spare buffers for its replies.
        drop([8; 16].map(|length| b.endpoint(0).unwrap().buffer(length).unwrap()));
        let (to_b, device) = (a.endpoint(1).unwrap(), &b.devices()[0]);
        let sent = bound(&a, Kinds::SEND);
        // Unlike ENOMEM, this leaves it those buffers.
        device.inject(&"on=reg_mr errno=EFAULT".parse().unwrap()).unwrap();
        let messages = [3000, 8, 5000, 100_001, 400, 20_000, 9000].map(|it| pattern(it as _, it));
        let [copied @ .., built, tried] = &messages;
        copied.iter().for_each(|message| to_b.send(message).unwrap());
        let mut buffer = to_b.buffer(built.len()).unwrap();
        buffer.copy_from_slice(built);
        to_b.send_buffer(buffer).and_then(|()| to_b.flush()).unwrap();
        to_b.try_send(tried).and_then(|()| to_b.flush()).unwrap();
        messages.iter().for_each(|message| same_bytes(&b.recv().unwrap(), message));
        assert_eq!(sent.value(), 7);
        // Five of them are large. Attempts to open a ring count too.
        assert!(device.faults_fired().unwrap()[0] >= 5);
        never_met_an_empty_queue(&b);
    });
}

#[test]
fn a_lost_device_is_reported() {
    let effects = ["port=down", "fatal=true", "partition=rank1,rank2"];
    let places = ["send nth=1", "any nth=30", "read nth=1"];
    each_is_reported(effects.iter().flat_map(|it| places.map(|on| format!("rank=1 on={on} {it}"))));
}

#[test]
fn a_lost_device_ends_a_wait_for_ranks_that_were_never_connected() {
    directed(|jobs: [Job; 3]| {
        std::thread::scope(|scope| {
            scope.spawn(|| assert_fails!(jobs[0].recv(), Error::Alone));
            std::thread::sleep(QUIET);
            jobs[0].devices()[0].inject(&"fatal=true".parse().unwrap()).unwrap();
        });
    });
}

#[test]
fn what_only_slows_it_down_is_survived() {
    let slow = ["on=any every=7 delay=2ms", "on=send every=5 rnr=2", "bandwidth=20MB/s"];
    let chaos = (1..=20).map(|seed| format!("chaos={seed}"));
    for rules in chaos.chain(slow.map(Into::into)) {
        in_time(move || assert_eq!(run_with(&rules).1, [""; 0]));
    }
}
