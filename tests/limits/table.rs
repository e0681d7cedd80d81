//! Each limit of `docs/reference/limits.md` can be reached, and one more is refused.

use crate::peer::*;
use crate::process::*;
use crate::stated::{rows, stated};
use crate::support::*;
use bnxt_re::comm::{self, FabricExchange, Job, Pairings};
use bnxt_re::*;
use std::fmt::Display;

/// Far less than most of the refused sizes would take.
const ROOM: u64 = 512 << 20;

#[test]
fn the_device_reports_the_stated_limits() {
    each_profile(|net| {
        let device = net.near.device();
        let reported = serde_json::to_value(device.limits()).unwrap();
        for (name, limit) in reported.as_object().unwrap() {
            let row = rows().find(|row| row.rust == name).expect(name);
            assert_eq!(Some(row.limit(device.profile().unwrap())), limit.as_u64(), "{name}");
        }
        assert_eq!(device.mtu().bytes() as usize, stated("Bytes in a datagram"));
    });
}

/// Makes `count` objects, and checks that the next is refused for being past `limit`.
fn fill<T>(count: usize, limit: usize, make: impl Fn() -> Result<T>) -> Vec<T> {
    let mut made: Vec<_> = (0..count).map(|_| make().unwrap()).collect();
    let _cap = Cap::memory(ROOM);
    let error = make().err().expect("one more is refused");
    assert!(matches!(error, Error::Exhausted { limit: it, .. } if it == limit), "{error}");
    made.pop();
    made.push(make().unwrap());
    made
}

#[test]
fn the_most_queues_can_be_made() {
    alone(|| {
        let pd = open();
        let [cqs, srqs, qps, ud] = ["max_cq", "max_srq", "max_qp", "UD QPs"].map(stated);
        fill(cqs, cqs, || pd.device().create_cq(1));
        fill(srqs, srqs, || pd.srq(1, 1));
        let builder = pd.qp().cq(&pd.device().create_cq(8).unwrap()).depth(1, 1);
        let datagrams = fill(ud, ud, || builder.create(Transport::Ud));
        let mut connected = fill(qps - ud, qps, || builder.create(Transport::Rc));
        let [a, .., b] = &mut connected[..] else { unreachable!() };
        a.connect(b.endpoint()).unwrap();
        b.connect(a.endpoint()).unwrap();
        run(a, Request::write((), RemoteAddress::default()));
        // Exiting frees them faster.
        forget((datagrams, connected));
    });
}

#[test]
fn the_most_of_the_other_objects_can_be_made() {
    alone(|| {
        let pd = open();
        let [pds, keys, handles] = ["max_pd", "max_keys", "max_ah"].map(stated);
        fill(pds - 1, pds, || pd.device().alloc_pd());
        fill(handles, handles, || pd.address_handle(Path::to(pd.device().gid())));
        let _window = pd.window(WindowType::Two).unwrap();
        fill(keys - 1, keys, || pd.register(Vec::new(), Access::REMOTE));
    });
}

#[test]
fn a_fabric_has_the_stated_rc_numbers() {
    let member = bnxt_re_emulator::fabric::Member::join(Fabric::private().unwrap()).unwrap();
    let numbers = std::iter::from_fn(|| member.lease(Transport::Rc, 0).ok()).flatten();
    assert_eq!(numbers.count(), stated("RC QPs"));
}

#[track_caller]
fn ends_at<T, E: Display>(limit: usize, attempt: impl Fn(usize) -> Result<T, E>) {
    attempt(limit).unwrap_or_else(|error| panic!("{limit} is refused: {error}"));
    let _cap = Cap::memory(ROOM);
    assert!(attempt(limit + 1).is_err(), "more than {limit} is taken");
}

#[test]
fn the_largest_sizes_are_granted_and_no_more() {
    alone(|| {
        let pd = Device::builder().profile(Profile::Thor).open().unwrap().alloc_pd().unwrap();
        ends_at(stated("max_qp_wr"), |size| pd.qp().depth(size as u32, size as u32).rc());
        ends_at(stated("max_cqe"), |size| pd.device().create_cq(size as u32));
        ends_at(stated("max_srq_wr"), |size| pd.srq(size as u32, 1));
        let usual = pd.qp().rc().unwrap().capabilities();
        let qp = |capabilities| pd.qp().capabilities(capabilities).rc().unwrap_err();
        let _cap = Cap::memory(4 << 20);
        let errors = [
            pd.qp().depth(u32::MAX, u32::MAX).rc().unwrap_err(),
            pd.device().create_cq(u32::MAX).unwrap_err(),
            pd.srq(u32::MAX, 1).unwrap_err(),
            pd.srq(1, u32::MAX).unwrap_err(),
            qp(Capabilities { max_send_sge: u32::MAX, ..usual }),
            qp(Capabilities { max_recv_sge: u32::MAX, ..usual }),
            qp(Capabilities { max_inline: u32::MAX, ..usual }),
        ];
        assert!(errors.iter().all(|error| matches!(error, Error::Limit { .. })), "{errors:?}");
    });
}

#[test]
fn files_end_at_their_limits() {
    alone(|| {
        let (folder, comment) = (tempfile::tempdir().unwrap(), |bytes| "#".repeat(bytes));
        ends_at(stated("Bytes in a file of [fault"), |bytes| Faults::from_toml(&comment(bytes)));
        ends_at(stated("Fault rules"), |rules| "port=up;".repeat(rules).parse::<Faults>());
        ends_at(stated("Bytes in a fault rule"), |bytes| {
            format!("on=send status=retry_exc_err nth={:0>1$}", 1, bytes - 33).parse::<Faults>()
        });
        ends_at(stated("Bytes in a file of [pairings"), |bytes| {
            let pair = "[[pair]]\nlocal = { device = 'a' }\nremote = { device = 'a' }\n";
            let text = pair.to_owned() + &comment(bytes - pair.len());
            std::fs::write(folder.path().join("pairings"), text).unwrap();
            Pairings::load(folder.path().join("pairings"))
        });
        let _cap = Cap::memory(ROOM);
        says(Pairings::load("/dev/zero").unwrap_err(), "passes the limit");
    });
}

#[test]
fn gathering_ends_at_its_limits() {
    alone(|| {
        let fabric = &Fabric::from_env().unwrap();
        let gather = |job: &str, rank, size, bytes| {
            fabric.gather(job, rank, size, &vec![1; bytes], PATIENCE).map(|all| all.len())
        };
        ends_at(stated("Bytes in a job's name"), |bytes| gather(&"j".repeat(bytes), 0, 1, 1));
        ends_at(stated("Bytes that a rank publishes"), |bytes| gather("job", 0, 1, bytes));
        let size = stated("Ranks in a job");
        std::thread::scope(|scope| {
            for rank in 0..size {
                scope.spawn(move || assert_eq!(gather("job", rank, size, 1).unwrap(), size));
            }
        });
        says(gather("job", 0, size + 1, 1).unwrap_err(), format!("the limit is {size}"));
    });
}

#[test]
fn comm_ends_at_its_limits() {
    alone(|| {
        let fabric = Fabric::from_env().unwrap();
        let usual = serde_json::to_value(comm::Limits::default()).unwrap();
        let job = || Job::builder().exchange(FabricExchange::new(&fabric, "job", 0, 1)).devices(1);
        for name in usual.as_object().unwrap().keys() {
            ends_at(stated(name), |value| -> Result<_, Box<dyn std::error::Error>> {
                let mut limits = usual.clone();
                limits[name] = value.into();
                let job = job().limits(serde_json::from_value(limits)?).join()?;
                let own = job.endpoint(0)?;
                own.send(&[7; 100_000])?;
                assert_eq!(*own.recv()?, [7; 100_000]);
                Ok(job.leave()?)
            });
        }
        ends_at(stated("Devices of a rank"), |count| job().devices(count).join());
        let _cap = Cap::memory(ROOM);
        let (job, bytes) = (job().join().unwrap(), stated("Bytes that a rank's part"));
        says(job.allocate_window::<u8>(bytes).unwrap_err(), "4 TiB or more");
        says(job.allocate_window::<u8>(bytes - 1).unwrap_err(), "Cannot allocate memory");
    });
}
