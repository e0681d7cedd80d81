//! Devices that we cannot try, on the mock libibverbs in `mock_verbs.c`.

use crate::harness::{Lab, Stack};
use bnxt_re::*;
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use std::fmt::Display;
use std::fs;
use std::process::{Command, Output};

/// The immediate of a request that the mock's provider refuses, and the length of a region that it keeps.
const REFUSED: u32 = 0xbad;

fn run_on_mock(command: &mut Command) -> Output {
    let lab = Lab::new(Stack::Debian);
    lab.compile("libibverbs.so.1", &["tests/clients/backends/mock_verbs.c"], "-shared -fPIC");
    command.current_dir(lab.path()).env("LD_LIBRARY_PATH", lab.path()).output().unwrap()
}

/// Runs a test in a process that loads the mock. This must be the test's only call.
fn on_mock(test: impl FnOnce()) {
    const IS_ON_MOCK: &str = "BNXT_RE_TEST_IS_ON_MOCK";
    if std::env::var_os(IS_ON_MOCK).is_some() {
        return test();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact"]).env(IS_ON_MOCK, "1");
    let output = String::from_utf8(run_on_mock(&mut command).stdout).unwrap();
    assert!(output.contains("test result: ok. 1 passed"), "{output}");
}

/// What the mock has been given since the last call.
fn calls() -> Vec<String> {
    let text = fs::read_to_string("calls.txt").unwrap_or_default();
    fs::write("calls.txt", "").unwrap();
    text.lines().map(String::from).collect()
}

fn open(nic: &str) -> ProtectionDomain {
    Device::builder().nic(nic).open().unwrap().alloc_pd().unwrap()
}

fn path_to(gid: &str, lid: u16) -> Path {
    Path { lid, ..Path::to(gid.parse().unwrap()) }
}

#[track_caller]
fn says(error: impl Display, part: &str) {
    assert!(error.to_string().contains(part), "{error}");
}

#[test]
fn infiniband_takes_the_active_port_and_addresses_peers_by_lid() {
    on_mock(|| {
        let pd = open("ib0");
        let (device, mut qp) = (pd.device(), pd.qp().rc().unwrap());
        assert_eq!(
            (device.port(), device.lid(), device.link_layer()),
            (2, 0x22, LinkLayer::InfiniBand)
        );
        let own: Endpoint = qp.endpoint().to_string().parse().unwrap();
        assert_eq!((own.lid, own.mtu, own.gid.to_string()), (0x22, Mtu::B2048, "fe80::22".into()));

        let mut peer = Endpoint::new("fe80::99".parse().unwrap(), QpNum(5), 0);
        says(qp.connect(peer).unwrap_err(), "InfiniBand needs the peer's LID");
        peer.lid = 0x99;
        calls();
        qp.connect(peer).unwrap();
        pd.address_handle(peer.path()).unwrap();
        let expected =
            ["init port 2", "connect port 2 lid 0x99", "mtu 2048", "address port 2 lid 0x99"];
        assert_eq!(calls(), expected);
    });
}

#[test]
fn infiniband_has_a_grh_only_for_another_subnet_or_a_port_that_needs_one() {
    on_mock(|| {
        open("ib0").address_handle(path_to("fec0::99", 7)).unwrap();
        open("vf0").address_handle(path_to("fe80::99", 7)).unwrap();
        let expected = [
            "address port 2 lid 0x7 gid fec0::99 from 0",
            "address port 1 lid 0x7 gid fe80::99 from 0",
        ];
        assert_eq!(calls(), expected);
    });
}

#[test]
fn a_port_can_be_named_even_if_it_is_down() {
    on_mock(|| {
        let pd = open("ib0:1");
        assert_eq!((pd.device().is_port_up(), pd.device().lid()), (false, 0x11));
        pd.qp().ud(1).unwrap();
        assert_eq!(calls(), ["init port 1"]);
        says(Device::builder().nic("ib0:3").open().unwrap_err(), "2 port(s), and no port 3");
    });
}

#[test]
fn a_sparse_table_gives_roce_v2_of_the_peers_family() {
    on_mock(|| {
        let (pd, builder) = (open("sparse0"), || Device::builder().nic("sparse0"));
        assert_eq!((pd.device().gid_index(), pd.device().gids().len()), (9, 10));
        for (peer, index) in [("::ffff:192.0.2.9", 9), ("2001:db8::9", 7), ("fe80::9", 1)] {
            pd.address_handle(path_to(peer, 0)).unwrap();
            assert_eq!(calls(), [format!("address port 1 lid 0 gid {peer} from {index}")]);
        }
        let chosen = builder().gid_index(5).open().unwrap().alloc_pd().unwrap();
        chosen.address_handle(path_to("::ffff:192.0.2.9", 0)).unwrap();
        says(&calls()[0], "from 5");
        let address: std::net::IpAddr = "2001:db8::1".parse().unwrap();
        assert_eq!(builder().address(address).open().unwrap().gid_index(), 7);
        let error = builder().gid_index(3).open().unwrap_err();
        says(error, "no GID at index 3. It has 0 (fe80::1), 1 (fe80::1), 5 (192.0.2.1), 7");
    });
}

#[test]
fn what_a_device_lacks_is_unsupported() {
    on_mock(|| {
        let pd = open("small0");
        let (mut a, _b) = pd.connected_pair().unwrap();
        let add = Request::fetch_add(pd.buffer(8).unwrap(), RemoteAddress::default(), 1);
        let errors = [
            (a.post_send(add).unwrap_err().error, "atomics"),
            (pd.window(WindowType::One).unwrap_err(), "type 1 windows"),
            (pd.window(WindowType::Two).unwrap_err(), "type 2 windows"),
            (pd.srq(1, 1).unwrap_err(), "SRQs"),
            (a.send_cq().resize(1000).unwrap_err(), "resizing"),
            (Device::builder().nic("iwarp0").open().unwrap_err(), "iWARP"),
        ];
        for (error, what) in errors {
            assert!(matches!(error, Error::Unsupported(_)), "{error}");
            says(error, what);
        }
        says(Device::builder().nic("locked0").open().unwrap_err(), "Permission denied");
    });
}

#[test]
fn default_qps_shrink_to_the_device_and_others_are_refused() {
    on_mock(|| {
        let pd = open("small0");
        let (mut a, _b) = pd.connected_pair().unwrap();
        let granted = a.capabilities();
        assert_eq!(
            (granted.max_inline, granted.max_send_sge, pd.device().limits().max_inline),
            (16, 1, 16)
        );
        a.post_send(Request::send(&[0; 16])).unwrap();
        says(a.post_send(Request::send(&[0; 17])).unwrap_err(), "17 inline bytes");
        let error =
            pd.qp().capabilities(Capabilities { max_inline: 17, ..granted }).rc().unwrap_err();
        says(error, "max_inline_data is 17, and the limit is 16");
    });
}

#[test]
fn a_post_that_the_provider_refuses_loses_no_buffer() {
    on_mock(|| {
        let pd = open("sparse0");
        let (mut a, _b) = pd.connected_pair().unwrap();
        let send = |id: u8, immediate| {
            Request::send_with_immediate(pd.buffer_from(&[id]).unwrap(), immediate).id(id.into())
        };
        assert_eq!(*a.post_send(send(9, REFUSED)).unwrap_err().data, [9]);
        assert_eq!(a.state().unwrap(), QpState::Rts);

        // A chain has accepted its requests before the provider sees them.
        let mut chain = a.chain();
        (0..).zip([0, 0, REFUSED, 0]).for_each(|(id, it)| chain.post_send(send(id, it)).unwrap());
        drop(chain);
        for id in 0..4 {
            let completion = a.send_cq().poll().unwrap().unwrap();
            assert_eq!((completion.id(), completion.error().is_some()), (id, id >= 2));
            completion.error().inspect(|error| says(error, "the provider refused to post it"));
            assert_eq!(*completion.into_buffer().unwrap(), [id as u8]);
        }
        assert_eq!((a.state().unwrap(), a.destroy().count()), (QpState::Error, 0));
    });
}

#[test]
fn memory_that_the_device_may_still_reach_is_never_handed_back() {
    on_mock(|| {
        let pd = open("sparse0");
        let is_handed_back = |length| {
            let region = pd.register(vec![1; length], Access::REMOTE_WRITE).unwrap();
            let (address, bytes) = (region.remote().address, region.revoke());
            assert_eq!(bytes, vec![1; length]);
            bytes.as_ptr() as u64 == address
        };
        assert_eq!([100, REFUSED as usize].map(is_handed_back), [true, false]);
    });
}

#[test]
fn a_read_into_borrowed_bytes_never_reaches_the_provider() {
    on_mock(|| {
        let pd = open("sparse0");
        let (mut a, _b) = pd.connected_pair().unwrap();
        let checked = pd.with_registered(&[0; 8], |region| {
            let read = || Request::read(region.slice(0..8), RemoteAddress::default());
            says(a.post_send(read()).unwrap_err(), "borrowed bytes");
            says(a.chain().post_send(read()).unwrap_err(), "borrowed bytes");
        });
        checked.unwrap();
        assert!(a.send_cq().poll().unwrap().is_none());
    });
}

#[test]
fn a_qp_keeps_the_gid_that_its_peer_was_given() {
    on_mock(|| {
        let mut qp = open("sparse0").qp().rc().unwrap();
        let peer = Endpoint::new("2001:db8::9".parse().unwrap(), QpNum(5), 0);
        says(qp.connect(peer).unwrap_err(), "2001:db8::9 and this device's 192.0.2.1");
    });
}

#[test]
fn an_unread_completion_wakes_a_cq_that_is_armed_for_solicited_ones() {
    on_mock(|| {
        let (mut a, _b) = open("sparse0").connected_pair().unwrap();
        let is_woken = |cq: &CompletionQueue| {
            cq.arm_solicited().unwrap();
            poll(&mut [PollFd::new(cq.descriptor().unwrap(), PollFlags::POLLIN)], 0_u8) == Ok(1)
        };
        assert!(!is_woken(a.recv_cq()));
        a.post_recv(0, ()).unwrap();
        assert!(is_woken(a.recv_cq()));
    });
}

fn command(arguments: &str) -> Output {
    run_on_mock(Command::new(env!("CARGO_BIN_EXE_bnxt-re")).args(arguments.split(' ')))
}

#[test]
fn the_command_describes_each_port_or_says_why_not() {
    let text = String::from_utf8(command("devices --nic ib0").stdout).unwrap();
    says(&text, "port 2  InfiniBand, up, LID 0x22, MTU 2048");
    says(&text, "also has ib0:1, vf0:1, sparse0:1, small0:1, iwarp0:1, locked0.");

    let all: Value =
        serde_json::from_slice(&command("devices --nic sparse0 --all --json").stdout).unwrap();
    let indices = all[0]["port"]["gids"].as_array().unwrap().iter().map(|it| it["index"].clone());
    assert_eq!(indices.collect::<Value>(), json!([0, 1, 5, 7, 9]));
    let is_usable = all.as_array().unwrap().iter().map(|it| it["error"].is_null());
    assert!(is_usable.eq([true, true, true, true, true, false, false]), "{all:#}");
    says(
        String::from_utf8_lossy(&command("bench faa --nic small0").stderr),
        "small0 has no atomics",
    );
}
