//! The resources that a device uses. Each figure is measured in a peer, where no other test runs.
//! `--nocapture` prints them.

use crate::peer::*;
use crate::support::procfs::{descriptors, status, threads};
use crate::support::*;
use bnxt_re::*;
use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

fn kib(peer: &Peer, field: &str) -> u64 {
    status(peer.pid(), field)
}

/// A peer's role: waits to be measured, then connects, echoes a message and sleeps.
fn echo_once(line: &mut Line) {
    line.meet();
    line.meet();
    let mut qp = line.connect(&open());
    receive(&mut qp, 0, 8);
    let message = done(qp.recv_cq()).into_buffers();
    run(&mut qp, Request::send(message));
    line.meet();
    line.listen::<()>();
}

/// Starts a peer that plays [`echo_once`], and measures it before it opens its device.
fn after_one_echo<T>(stage: &Stage, measure: impl Fn(&Peer) -> T) -> (Peer, QueuePair, T) {
    let mut peer = stage.start();
    peer.meet();
    let before = measure(&peer);
    peer.meet();
    let mut qp = peer.connect(&stage.pd);
    run(&mut qp, Request::send(b"one echo"));
    receive(&mut qp, 0, 8);
    assert_eq!(done(qp.recv_cq()).data(), b"one echo");
    peer.meet();
    (peer, qp, before)
}

#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer's own memory is counted")]
fn a_device_with_one_connected_qp_takes_under_4_mib() {
    let stage = Stage::with_peer(echo_once);
    let (peer, _qp, before) = after_one_echo(&stage, |peer| kib(peer, "VmRSS"));
    let taken = kib(&peer, "VmRSS") - before;
    println!("{taken} KiB resident, with the code, on top of {before} KiB");
    assert!(taken < 4096);
}

/// A later device gets recycled heap memory, which the allocator has to touch in order to zero it.
#[test]
#[cfg_attr(sanitized, ignore = "the sanitizer's own memory is counted")]
fn a_later_device_takes_as_little_as_the_first() {
    let stage = Stage::with_peer(|line| {
        line.meet();
        line.meet();
        (0..4).for_each(|_| drop(open().connected_pair().unwrap()));
        let pd = open();
        let _pair = pd.connected_pair().unwrap();
        line.meet();
        line.listen::<()>();
    });
    let mut peer = stage.start();
    peer.meet();
    let before = kib(&peer, "VmRSS");
    peer.meet();
    peer.meet();
    let taken = kib(&peer, "VmHWM") - before;
    assert!(taken < 4096, "{taken} KiB");
}

#[test]
fn an_idle_device_is_never_scheduled() {
    let stage = Stage::with_peer(echo_once);
    let (peer, _qp, ()) = after_one_echo(&stage, |_| ());
    let switches = || -> Option<u64> {
        let of_thread = |task: String| {
            let asleep =
                fs::read_to_string(format!("/proc/{task}/status")).unwrap().contains("State:\tS");
            asleep.then(|| {
                status(&task, "voluntary_ctxt_switches")
                    + status(&task, "nonvoluntary_ctxt_switches")
            })
        };
        threads(peer.pid()).into_iter().map(of_thread).sum()
    };
    eventually("it sleeps through a whole second", || {
        let before = switches();
        before.is_some() && {
            std::thread::sleep(Duration::from_secs(1));
            switches() == before
        }
    });
}

#[test]
fn its_only_sockets_are_unix_ones_in_the_fabrics_directory() {
    let stage = Stage::with_peer(echo_once);
    let sockets = |peer: &Peer| -> BTreeSet<String> {
        let inode =
            |target: &String| Some(target.strip_prefix("socket:[")?.strip_suffix(']')?.into());
        descriptors(peer.pid()).iter().filter_map(inode).collect()
    };
    let (peer, _qp, inherited) = after_one_echo(&stage, sockets);
    let opened = &sockets(&peer) - &inherited;
    assert!(!opened.is_empty());
    for inode in opened {
        // The table is not read in one step, so an entry may be missed while others come and go.
        let mut name = None;
        eventually("the socket is listed as a Unix one", || {
            let table = fs::read_to_string("/proc/net/unix").unwrap();
            let mut rows =
                table.lines().map(|row| row.split_whitespace().skip(6).collect::<Vec<_>>());
            name = rows.find(|row| row[0] == inode).map(|row| row[1..].join(" "));
            name.is_some()
        });
        let name = std::path::PathBuf::from(name.unwrap());
        assert!(
            name.as_os_str().is_empty()
                || name.starts_with(stage.pd.device().fabric().unwrap().path()),
            "{name:?}"
        );
    }
}

#[test]
fn ten_thousand_idle_qps_take_no_descriptor_and_little_memory() {
    const QPS: u64 = 10_000;
    let connect = |line: &mut Line, pd: &ProtectionDomain, cq: &CompletionQueue, count| {
        let mut qps: Vec<_> = (0..count).map(|_| pd.qp().cq(cq).rc().unwrap()).collect();
        line.connect_all(&mut qps, ConnectOptions::default());
        qps
    };
    let stage = Stage::with_peer(|line| {
        let pd = open();
        let (cq, mut kept) = (pd.device().create_cq(64).unwrap(), Vec::new());
        while let Some(count) = line.listen() {
            kept.extend(connect(line, &pd, &cq, count));
            line.meet();
            line.meet();
        }
    });
    let (mut peer, cq) = (stage.start(), stage.pd.device().create_cq(64).unwrap());
    let [(open_before, before), (open_after, after)] = [1, QPS].map(|count| {
        peer.tell(count);
        let mut qps = connect(&mut peer, &stage.pd, &cq, count);
        peer.meet();
        for qp in qps.iter_mut().step_by(10) {
            run(qp, Request::write((), RemoteAddress::default()));
        }
        let figures = (descriptors(peer.pid()), kib(&peer, "VmRSS"));
        peer.meet();
        figures
    });
    let each = (after - before) * 1024 / QPS;
    println!("{each} bytes resident for each QP; descriptors {open_before:?}, then {open_after:?}");
    // The peer gets this device's eventfd only when it first has to wake it.
    assert!(open_after.len() <= open_before.len() + 1);
    assert!(each < 16 << 10);
    peer.finish();
}

#[test]
fn a_message_of_1_gib_takes_no_memory_in_proportion() {
    const GIB: usize = 1 << 30;
    // A length that shares no factor with a fragment's, so that a misplaced one shows.
    let piece = pattern(1, (1 << 20) + 1);
    let slowly = |qp: &QueuePair| qp.send_cq().wait(10 * PATIENCE).unwrap().ok().unwrap();
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let mut buffer = room(&qp, GIB);
        buffer.fill(0xff);
        line.meet();
        line.meet();
        qp.post_recv(0, buffer).unwrap();
        let received = slowly(&qp);
        assert_eq!(received.byte_len(), GIB);
        qp.post_send(Request::send(received.into_buffers())).unwrap();
        slowly(&qp);
        line.meet();
        line.listen::<()>();
    });
    let (mut peer, mut qp) = stage.connected();
    let mut buffer = room(&qp, GIB);
    buffer.chunks_mut(piece.len()).for_each(|part| part.copy_from_slice(&piece[..part.len()]));
    peer.meet();
    let before = kib(&peer, "VmRSS");
    peer.meet();
    qp.post_send(Request::send(buffer)).unwrap();
    let mut buffer = slowly(&qp).into_buffer().unwrap();
    buffer.fill(0);
    qp.post_recv(0, buffer).unwrap();
    let echo = slowly(&qp);
    assert_eq!(echo.byte_len(), GIB);
    echo.data().chunks(piece.len()).for_each(|part| same_bytes(part, &piece[..part.len()]));
    peer.meet();
    let extra = kib(&peer, "VmHWM") - before;
    println!("{extra} KiB beyond the buffer, to receive 1 GiB and send it back");
    assert!(extra < 16 << 10);
    peer.finish();
}

/// Starting a thread calls `mmap`, and programs may patch that function right after opening a
/// device.
#[test]
fn its_thread_has_started_when_the_open_returns() {
    alone(|| {
        let is_ours = |task: &fs::DirEntry| {
            fs::read(task.path().join("comm")).is_ok_and(|name| name == b"bnxt-re\n")
        };
        let ours = || fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_ours).count();
        let mut devices = Vec::new();
        for count in 1..=20 {
            devices.push(Device::private().unwrap());
            assert_eq!(ours(), count);
        }
    });
}
