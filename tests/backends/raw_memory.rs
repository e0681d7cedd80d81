//! Memory that the program manages, and the local key checks that only raw posts can fail.
#![allow(unsafe_code)]

use crate::backend::*;
use crate::support::raw::{post, register};
use crate::support::*;
use bnxt_re::*;
use memmap2::{MmapMut, MmapOptions};
use std::os::unix::fs::FileExt;

fn write_into(net: &Net, memory: &mut [u8]) {
    let (mut a, _b) = net.pair();
    let region = register(&net.far, memory, Access::LOCAL_WRITE | Access::REMOTE);
    run(&mut a, Request::write(b"written", region.remote().at(1)));
    drop(region);
    assert_eq!(&memory[..9], b"\0written\0");
}

fn write_into_file(net: &Net, file: std::fs::File) {
    file.set_len(4096).unwrap();
    let stored = || {
        let mut bytes = [0; 7];
        file.read_exact_at(&mut bytes, 1).unwrap();
        bytes
    };
    // SAFETY: the file has no name, so nothing else changes it.
    write_into(net, &mut unsafe { MmapOptions::new().map_copy(&file) }.unwrap());
    assert_eq!(stored(), [0; 7]);
    // SAFETY: as above.
    write_into(net, &mut unsafe { MmapMut::map_mut(&file) }.unwrap());
    assert_eq!(&stored(), b"written");
}

#[test]
fn the_stack_and_mapped_files_can_be_registered() {
    each_net(|net| {
        write_into(net, &mut [0; 9]);
        write_into_file(net, tempfile::tempfile_in("/dev/shm").unwrap());
        // Linux refuses to pin the pages of a file on disk for writing.
        on_the_emulator(|| write_into_file(net, tempfile::tempfile().unwrap()));
    });
}

#[test]
fn peers_may_write_only_what_the_owner_may() {
    each_net(|net| {
        for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
            let mut bytes = [0; 8];
            // SAFETY: no request is posted while the bytes live.
            let error = unsafe { net.far.register_raw(bytes.as_mut_ptr(), 8, access) }.unwrap_err();
            says(error, format!("{access} also needs LOCAL_WRITE"));
        }
    });
}

#[test]
fn local_keys_are_checked() {
    each_net(|net| {
        let target = net.far.region(200, Access::REMOTE).unwrap();
        let mut bytes = [1; 100];
        let stale = register(&net.near, &mut bytes, Access::empty()).sge(0, 8);
        let own = register(&net.near, &mut bytes, Access::empty());
        let RemoteAddress { address, key } = own.remote();
        let cases = [
            (false, Sge::new(address, key.0 ^ 1, 8), "is unknown"),
            (false, stale, "has been deregistered"),
            (false, own.sge(1, 100), "ends 1 byte past the 100-byte region"),
            (true, own.sge(0, 8), "lacks LOCAL_WRITE"),
        ];
        for (reads, sge, message) in cases {
            let (mut a, _b) = net.pair();
            let request = if reads { Request::read } else { Request::write };
            post(&mut a, request(&[sge][..], target.remote()));
            explains(
                completes_badly(a.send_cq(), 0, Status::LocalProtection).error().unwrap(),
                message,
            );
        }
        drop(own);
        assert_eq!((bytes, target.to_vec()), ([1; 100], vec![0; 200]));
    });
}

#[test]
fn a_receive_needs_local_write() {
    each_net(|net| {
        let (mut bytes, (mut a, mut b)) = ([1; 8], net.pair());
        let own = register(&net.near, &mut bytes, Access::empty());
        // SAFETY: no reference covers the bytes until `own` is dropped.
        unsafe { a.post_recv_raw(1, &[own.sge(0, 8)]) }.unwrap();
        explains(fails(&mut b, Request::send(b"x"), Status::RemoteOperation), "lacks LOCAL_WRITE");
        explains(completes(a.recv_cq(), 1, Status::LocalProtection).error().unwrap(), "lacks");
        drop(own);
        assert_eq!(bytes, [1; 8]);
    });
}

#[test]
fn a_registered_vector_comes_back_without_a_copy() {
    each_net(|net| {
        let (mut a, _b) = net.pair();
        let bytes = vec![0; 4];
        let address = bytes.as_ptr();
        let region = net.far.register(bytes, Access::REMOTE).unwrap();
        let remote = region.remote();
        run(&mut a, Request::write(b"mine", remote));
        let bytes = region.revoke();
        fails(&mut a, Request::write(b"late", remote), Status::RemoteAccess);
        assert_eq!((bytes.as_ptr(), &bytes[..]), (address, &b"mine"[..]));
    });
}
