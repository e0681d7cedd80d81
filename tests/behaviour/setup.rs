//! Fabrics, limits and addresses.

use crate::support::*;
use bnxt_re::*;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

#[test]
fn a_fabric_must_be_a_directory_for_its_user_alone() {
    let home = tempfile::tempdir().unwrap();
    let [open, file, link, orphan] =
        ["open", "file", "link", "no/parent"].map(|name| home.path().join(name));
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, fs::Permissions::from_mode(0o750)).unwrap();
    fs::write(&file, "").unwrap();
    symlink(Fabric::at(home.path().join("good")).unwrap().path(), &link).unwrap();
    let cases = [
        (open, "its mode is 750, and must be 700"),
        (file, "it is a file or a link"),
        (link, "it is a file or a link"),
        (orphan, "cannot make the fabric directory"),
    ];
    for (path, message) in cases {
        let error = Fabric::at(&path).unwrap_err();
        says(&error, path.display());
        says(&error, message);
    }
}

#[test]
fn different_chips_meet_on_a_path_too_long_for_a_socket() {
    let home = tempfile::tempdir().unwrap();
    let fabric = Fabric::at(home.path().join("long".repeat(50))).unwrap();
    let [near, far] =
        Profile::ALL.map(|chip| Device::open_as(&fabric, chip).unwrap().alloc_pd().unwrap());
    let (mut a, mut b) = join(near.qp(), far.qp());
    exchange(&mut a, &mut b);
    exchange(&mut b, &mut a);
}

#[test]
fn a_private_fabric_goes_with_the_last_thing_made_on_it() {
    let device = Device::private().unwrap();
    let path = device.fabric().unwrap().path().to_owned();
    let (mut a, mut b) = device.alloc_pd().unwrap().connected_pair().unwrap();
    drop(device);
    exchange(&mut a, &mut b);
    // These buffers hold the device that holds them, until their QPs go.
    receive(&mut a, 1, 8);
    a.post_send(Request::send(room(&a, 8))).unwrap();
    assert!(path.is_dir());
    drop((a, b));
    assert!(!path.exists());
}

#[test]
fn each_limit_is_granted_and_one_more_is_refused() {
    each_profile(|net| {
        let (pd, limits) = (&net.near, net.near.device().limits());
        let qp = |change: &dyn Fn(&mut Capabilities)| {
            let mut capabilities = pd.qp().rc()?.capabilities();
            change(&mut capabilities);
            pd.qp().capabilities(capabilities).rc().map(drop)
        };
        type Make<'a> = &'a dyn Fn(u32) -> Result<()>;
        let cases: [(u32, Make); 8] = [
            (limits.max_qp_wr, &|n| qp(&|asked| asked.max_send_wr = n)),
            (limits.max_qp_wr, &|n| qp(&|asked| asked.max_recv_wr = n)),
            (limits.max_sge, &|n| qp(&|asked| asked.max_send_sge = n)),
            (limits.max_sge, &|n| qp(&|asked| asked.max_recv_sge = n)),
            (limits.max_inline, &|n| qp(&|asked| asked.max_inline = n)),
            (limits.max_cqe, &|n| pd.device().create_cq(n).map(drop)),
            (limits.max_srq_wr, &|n| pd.srq(n, 1).map(drop)),
            (limits.max_srq_sge, &|n| pd.srq(1, n).map(drop)),
        ];
        for (limit, make) in cases {
            make(limit).unwrap();
            for asked in [limit + 1, u32::MAX] {
                says(make(asked).unwrap_err(), format!("is {asked}, and the limit is {limit}"));
            }
        }
        says(pd.device().create_cq(0).unwrap_err(), "at least 1");
        says(pd.qp().cq(&net.far.device().create_cq(1).unwrap()).rc().unwrap_err(), "one device");
    });
}

#[test]
fn the_deepest_send_queue_fills_and_wraps() {
    each_profile(|net| {
        let depth = net.near.device().limits().max_qp_wr;
        let (mut a, _b) = join(widest(&net.near, depth), net.far.qp());
        let region = net.far.region(256, Access::REMOTE).unwrap();
        let bytes = vec![1; a.capabilities().max_inline as usize];
        for _ in 0..2 {
            for id in 0..depth.into() {
                a.post_send(Request::write(&bytes[..], region.remote()).id(id)).unwrap();
            }
            (0..depth.into()).for_each(|id| assert_eq!(done(a.send_cq()).id(), id));
        }
    });
}

#[test]
fn addresses_survive_text_and_bytes() {
    let endpoint = Endpoint::new("::ffff:127.0.0.1".parse().unwrap(), QpNum(0x10000), 42);
    assert_eq!(endpoint.to_string(), "::ffff:127.0.0.1/10000/2a");
    assert_eq!(format!(" {endpoint}\n").parse::<Endpoint>().unwrap(), endpoint);
    for text in ["", "::1/1", "::1/1/2/3", "::1/g/1", "::1/1000000/1", "::1/1/-1", "nonsense/1/1"] {
        says(text.parse::<Endpoint>().unwrap_err(), format!("{text:?} is not an endpoint"));
    }
    let remote = RemoteAddress { address: 0x0102_0304_0506_0708, key: Key(0x090a_0b0c) };
    assert_eq!(remote.to_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]);
    assert_eq!(RemoteAddress::from_bytes(remote.to_bytes()), remote);
}
