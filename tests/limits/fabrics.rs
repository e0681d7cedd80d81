//! Directories that can hold a fabric, and those that cannot. Other users are in `tests/clients`.

use crate::support::*;
use bnxt_re::*;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use std::fs::{self, File};
use std::os::unix::fs::symlink;

#[test]
fn a_path_far_too_long_for_a_socket_works() {
    let folder = tempfile::tempdir().unwrap();
    let deep = folder.path().join(vec!["a long name ".repeat(20); 12].join("/"));
    fs::create_dir_all(&deep).unwrap();
    let fabric = Fabric::at(deep.join("fabric")).unwrap();
    let [near, far] = [(); 2].map(|()| Device::open_on(&fabric).unwrap().alloc_pd().unwrap());
    let (mut a, mut b) = join(near.qp(), far.qp());
    exchange(&mut a, &mut b);
    let gather = |rank: u8| fabric.gather("job", rank.into(), 2, &[rank], PATIENCE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| gather(1));
        assert_eq!(gather(0), [[0], [1]]);
    });
    says(Fabric::at(deep.join("a".repeat(4096))).unwrap_err(), "File name too long");
}

#[test]
fn no_link_is_followed() {
    let folder = tempfile::tempdir().unwrap();
    let [real, link, outside] = ["real", "link", "outside"].map(|name| folder.path().join(name));
    let fabric = Fabric::at(&real).unwrap();
    symlink(&real, &link).unwrap();
    for path in [link.clone(), link.join(""), link.join(".")] {
        says(Fabric::at(path).unwrap_err(), "it is a file or a link");
    }
    symlink(&outside, real.join("numbers")).unwrap();
    says(Device::open_on(&fabric).unwrap_err(), "symbolic links");
    assert!(!outside.exists());
}

/// Every build advertises its link format in its socket's name, and holds a lock at its id while it
/// is alive.
#[test]
fn a_build_with_another_link_format_is_refused_while_it_lives() {
    const ID: i64 = 1 << 47;
    let fabric = Fabric::private().unwrap();
    let socket = fabric.path().join(format!("nic-999-{ID:x}"));
    File::create(&socket).unwrap();
    let numbers = File::create(fabric.path().join("numbers")).unwrap();
    let lock = |kind: i32| {
        let range = libc::flock { l_type: kind as _, l_whence: 0, l_start: ID, l_len: 8, l_pid: 0 };
        fcntl(&numbers, FcntlArg::F_OFD_SETLK(&range)).unwrap();
    };
    lock(libc::F_WRLCK);
    let error = Device::open_on(&fabric).unwrap_err();
    says(&error, "a process there has link format 999, and this build has");
    says(&error, "use one version of bnxt-re, or separate fabrics");
    lock(libc::F_UNLCK);
    Device::open_on(&fabric).unwrap();
    assert!(!socket.exists());
}
