//! Choosing a device, and what it says of itself.

use crate::backend::*;
use crate::support::*;
use bnxt_re::*;
use nix::libc::{EINVAL, ENOMEM};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The NIC under test, or on the emulator a name that no NIC has.
fn nic() -> String {
    Device::nics_from_env().unwrap().pop().unwrap_or("absent0".into())
}

#[test]
fn the_variable_chooses_between_the_emulator_and_a_listed_device() {
    alone(&[], || {
        let device = Device::open().unwrap();
        assert_eq!(device.is_emulated(), is_emulated());
        assert_eq!(Device::count_from_env().unwrap(), 1);
        assert!(
            device.is_port_up()
                && device.gids()[usize::from(device.gid_index())].gid == device.gid()
        );
        if !is_emulated() {
            assert_eq!(device.name(), nic());
            assert!(Device::list().unwrap().iter().any(|listed| listed.name == nic()));
        }
        let (mut a, mut b) = device.alloc_pd().unwrap().connected_pair().unwrap();
        exchange(&mut a, &mut b);
    });
}

#[test]
fn the_default_gid_is_roce_v2_on_ipv4() {
    let device = net().near.device().clone();
    assert!(device.gid().to_ipv4_mapped().is_some(), "{}", device.gid());
    let is_it = |entry: &GidEntry| (entry.gid, entry.kind) == (device.gid(), GidType::RoceV2);
    assert!(device.gids().iter().any(is_it));
    assert_eq!((device.link_layer(), device.lid(), device.port()), (LinkLayer::Ethernet, 0, 1));
}

#[test]
fn a_fabric_or_a_chip_asks_for_the_emulator_whatever_the_variable_says() {
    alone(&[("BNXT_RE_NIC", "absent0")], || {
        let private = Device::private().unwrap();
        let on_fabric = Device::open_on(private.fabric().unwrap()).unwrap();
        let as_chip = Device::builder().profile(Profile::Thor2).open().unwrap();
        assert!([private, on_fabric, as_chip].iter().all(Device::is_emulated));
    });
}

#[test]
fn an_unknown_name_is_refused_and_never_falls_back_to_the_emulator() {
    alone(&[("BNXT_RE_NIC", "absent0")], || says(Device::open().unwrap_err(), "absent0"));
}

#[test]
fn a_refused_name_comes_with_those_that_exist() {
    let error = Device::builder().nic("absent1").open().unwrap_err();
    says(&error, "absent1");
    Device::nics_from_env().unwrap().iter().for_each(|name| says(&error, name));
}

#[test]
fn an_unknown_port_or_gid_index_is_refused() {
    alone(&[], || {
        for port in [0, 9] {
            says(Device::builder().port(port).open().unwrap_err(), format!("port {port}"));
        }
        match Device::builder().gid_index(200).open() {
            Ok(device) => assert!(device.is_emulated(), "only the emulator ignores the index"),
            Err(error) => says(error, "no GID at index 200"),
        }
    });
}

#[test]
fn a_malformed_variable_is_named() {
    alone(&[("BNXT_RE_NIC", "rxe0:first")], || {
        says(Device::open().unwrap_err(), "BNXT_RE_NIC");
        says(Device::count_from_env().unwrap_err(), "rxe0:first");
    });
}

#[test]
fn a_list_gives_each_number_its_own_entry() {
    // The test's own process gets the list, and so must not extend it again.
    let first = Device::nics_from_env().unwrap().into_iter().next().unwrap_or("absent0".into());
    let first = first.trim_end_matches(":1");
    alone(&[("BNXT_RE_NIC", &format!("{first}:1,absent1"))], || {
        assert_eq!(Device::count_from_env().unwrap(), 2);
        let open = |number| Device::builder().number(number).open();
        match first {
            "absent0" => says(open(0).unwrap_err(), first),
            _ => assert_eq!(
                open(0).map(|it| (it.name().into(), it.port())).unwrap(),
                (first.to_owned(), 1)
            ),
        }
        says(open(1).unwrap_err(), "absent1");
        says(open(2).unwrap_err(), "BNXT_RE_NIC");
    });
}

#[test]
fn only_the_emulator_has_a_chip_counters_and_diagnostics() {
    let device = net().near.device().clone();
    let outcomes = [
        device.profile().map(drop),
        device.fabric().map(drop),
        device.neighbours().map(drop),
        device.counters().map(drop),
        device.incidents().map(drop),
        device.explanations().map(drop),
        device.findings().map(drop),
        device.inject(&"on=read drop=true".parse().unwrap()),
        device.faults_fired().map(drop),
        device.clear_faults(),
    ];
    for (index, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(()) => assert!(is_emulated(), "call {index}"),
            Err(error) => {
                assert!(!is_emulated() && matches!(error, Error::EmulatorOnly(_)), "{error}");
                says(error, "emulat");
            }
        }
    }
}

#[test]
fn a_named_nic_is_never_opened_without_the_diagnostics_that_were_asked_for() {
    let builder = || Device::builder().nic(nic());
    for builder in [builder().check(), builder().faults("on=read drop=true".parse().unwrap())] {
        let error = builder.open().unwrap_err();
        assert!(matches!(error, Error::EmulatorOnly(_)), "{error}");
    }
}

#[test]
fn an_endpoint_connects_through_its_text_in_the_old_form_too() {
    each_net(|net| {
        let new = |endpoint: Endpoint| endpoint.to_string();
        let old = |Endpoint { gid, qp, psn, .. }| format!("{gid}/{:x}/{psn:x}", qp.0);
        for text in [new, old] {
            let (mut a, mut b) = (net.near.qp().rc().unwrap(), net.far.qp().rc().unwrap());
            assert_eq!(new(a.endpoint()).parse::<Endpoint>().unwrap(), a.endpoint());
            a.connect(text(b.endpoint()).parse().unwrap()).unwrap();
            b.connect(text(a.endpoint()).parse().unwrap()).unwrap();
            let region = net.far.register(pattern(1, 10_000), Access::REMOTE).unwrap();
            let read = Request::read(room(&a, 10_000), region.remote());
            same_bytes(run(&mut a, read).data(), &pattern(1, 10_000));
        }
    });
}

#[test]
fn a_queue_past_a_limit_is_refused_with_that_limit() {
    let pd = net().near;
    let (limits, usual) = (pd.device().limits(), pd.qp().rc().unwrap().capabilities());
    let qp = |capabilities| pd.qp().capabilities(capabilities).rc().map(drop);
    type Make<'a> = &'a dyn Fn(u32) -> Result<()>;
    let cases: [(u32, Make); 7] = [
        (limits.max_qp_wr, &|max_send_wr| qp(Capabilities { max_send_wr, ..usual })),
        (limits.max_qp_wr, &|max_recv_wr| qp(Capabilities { max_recv_wr, ..usual })),
        (limits.max_sge, &|max_send_sge| qp(Capabilities { max_send_sge, ..usual })),
        (limits.max_sge, &|max_recv_sge| qp(Capabilities { max_recv_sge, ..usual })),
        (limits.max_cqe, &|n| pd.device().create_cq(n).map(drop)),
        (limits.max_srq_wr, &|n| pd.srq(n, 1).map(drop)),
        (limits.max_srq_sge, &|n| pd.srq(1, n).map(drop)),
    ];
    for (limit, make) in cases {
        for asked in [limit + 1, u32::MAX] {
            let error = make(asked).unwrap_err();
            assert_eq!(error.errno(), EINVAL);
            says(error, format!("is {asked}, and the limit is {limit}"));
        }
    }
    says(qp(Capabilities { max_inline: 1 << 20, ..usual }).unwrap_err(), "inline");
}

/// The emulator pins nothing. A real device needs a process without `CAP_IPC_LOCK` for this.
#[test]
fn only_a_real_device_is_held_to_the_limit_on_locked_memory() {
    alone(&[], || {
        let pd = net().near;
        let limit = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().1.min(1 << 20);
        setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
        let outcomes = [pd.buffer(2 << 20).map(drop), pd.region(2 << 20, Access::REMOTE).map(drop)];
        for outcome in outcomes {
            assert_eq!(outcome.is_ok(), is_emulated(), "2 MiB were registered");
            if let Err(error) = outcome {
                assert_eq!(error.errno(), ENOMEM);
                says(error, "ulimit -l");
            }
        }
        pd.buffer(4096).unwrap();
    });
}

#[test]
fn a_window_is_made_if_the_features_have_its_type_and_is_otherwise_unsupported() {
    let pd = net().near;
    let Features { windows_1, windows_2, .. } = pd.device().features();
    for (kind, is_there) in [(WindowType::One, windows_1), (WindowType::Two, windows_2)] {
        match pd.window(kind) {
            Ok(_) => assert!(is_there),
            Err(error) => assert!(!is_there && matches!(error, Error::Unsupported(_)), "{error}"),
        }
    }
}
