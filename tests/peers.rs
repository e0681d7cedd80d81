//! Records, pairings, the registry of peers, and the fabric's key-value call.

use bnxt_re::comm::test_support::Directory;
use bnxt_re::comm::{Exchange, ExchangeError, FabricExchange, Pairings, Record, Unreachable};
use bnxt_re::{Fabric, QpNum};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

const LONG: Duration = Duration::from_secs(120);
const LOOPBACK: &str = "::ffff:127.0.0.1";

/// What each rank has published, with no waiting.
#[derive(Clone, Default)]
struct Board(Arc<Mutex<[Option<Vec<u8>>; 4]>>);

struct Seat(Board, usize);

impl Exchange for Seat {
    fn rank(&self) -> usize {
        self.1
    }

    fn size(&self) -> usize {
        4
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        self.0.put(self.1, records);
        Ok(())
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        self.0.0.lock().unwrap()[rank].clone().ok_or_else(|| ExchangeError::new("no answer"))
    }
}

impl Board {
    fn put(&self, rank: usize, bytes: &[u8]) {
        self.0.lock().unwrap()[rank] = Some(bytes.to_vec());
    }

    fn join(&self, rank: usize, own: &[Record], pairings: &Pairings) -> Directory {
        Directory::join(Box::new(Seat(self.clone(), rank)), own.to_vec(), pairings.clone()).unwrap()
    }
}

fn records(host: &str, gid: &str, devices: &[&str]) -> Vec<Record> {
    let record = |&name: &&str| Record {
        host: host.into(),
        device: name.into(),
        gid: gid.parse().unwrap(),
        lid: 0,
        is_emulated: true,
        qp: QpNum(0x01_0203),
        qkey: 0x0a0b_0c0d,
    };
    devices.iter().map(record).collect()
}

/// A host's one real device.
fn real(host: &str, gid: &str, lid: u16) -> Vec<Record> {
    vec![Record { lid, is_emulated: false, ..records(host, gid, &["r"]).remove(0) }]
}

fn sample() -> Vec<Record> {
    records("ab", LOOPBACK, &["d"])
}

const SAMPLE: &[u8] = b"BNXP\x00\x02\x01\
    \0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\x01\x00\x01\x02\x03\x0a\x0b\x0c\x0d\0\0\x01\x02ab\x01d";

fn on_threads<T: Send>(count: usize, each: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let each = &each;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || each(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, reason: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(reason), "{message}");
}

#[test]
fn records_have_these_bytes() {
    let board = Board::default();
    let directory = board.join(0, &sample(), &Pairings::default());
    assert_eq!(Seat(board.clone(), 0).fetch(0).unwrap(), SAMPLE);
    board.put(1, SAMPLE);
    assert_eq!(directory.peer(1).unwrap().route().unwrap().remote, sample()[0]);
}

#[test]
fn bad_records_make_one_peer_unreachable() {
    let board = Board::default();
    let directory = board.join(0, &sample(), &Pairings::default());
    let reason = |bytes: &[u8]| {
        board.put(1, bytes);
        directory.release(1);
        directory.peer(1).unwrap().route().unwrap_err().clone()
    };
    let with = |at: usize, byte| [&SAMPLE[..at], &[byte], &SAMPLE[at + 1..]].concat();
    assert_eq!(reason(b""), Unreachable::Empty);
    assert_eq!(reason(b"BNXP\x00\x02\x00"), Unreachable::Empty);
    assert_eq!(reason(b"BNXP\x01\x02"), Unreachable::OtherVersion(0x102));
    let mut malformed = vec![with(0, b'b'), with(6, 2), with(23, 1), with(35, 0xff)];
    malformed.push([SAMPLE, b"\0"].concat());
    malformed.extend((1..SAMPLE.len()).map(|length| SAMPLE[..length].to_vec()));
    for bytes in malformed {
        assert!(matches!(reason(&bytes), Unreachable::Malformed(_)), "{bytes:?}");
    }
    board.put(2, SAMPLE);
    assert!(directory.peer(2).unwrap().route().is_ok());
}

#[test]
fn what_peers_could_not_read_is_not_published() {
    let join = |rank, own| {
        Directory::join(Box::new(Seat(Board::default(), rank)), own, Pairings::default())
    };
    assert_refused(join(0, records(&"h".repeat(256), LOOPBACK, &["d"])), "1 to 255 bytes");
    assert_refused(join(0, records("h", "::", &["d"])), "the GID is zero");
    assert_refused(join(0, records("h", LOOPBACK, &["d"; 256])), "limit of 255");
    assert_refused(join(4, sample()), "a job of 4 has no rank 4");
}

#[test]
fn a_failed_fetch_is_an_error_and_is_tried_again() {
    let board = Board::default();
    let directory = board.join(0, &sample(), &Pairings::default());
    assert_refused(directory.peer(3), "no answer");
    assert!(directory.known().is_empty());
    board.put(3, SAMPLE);
    assert_eq!(directory.peer(3).unwrap().rank(), 3);
}

#[test]
fn racing_threads_share_a_peer_until_it_is_released() {
    let board = Board::default();
    let (directory, start) = (board.join(0, &sample(), &Pairings::default()), Barrier::new(8));
    board.put(2, SAMPLE);
    let peers = on_threads(8, |_| {
        start.wait();
        directory.peer(2).unwrap()
    });
    assert!(peers.iter().all(|peer| Arc::ptr_eq(peer, &peers[0])));
    assert_eq!(directory.known(), [2]);
    assert!(directory.release(2) && !directory.release(2) && directory.known().is_empty());
    assert!(!Arc::ptr_eq(&directory.peer(2).unwrap(), &peers[0]));
}

/// The devices of ranks 0 and 1 that talk, on which both must agree.
fn chosen(pairings: &Pairings, own: [&[Record]; 2]) -> Result<String, Unreachable> {
    let board = Board::default();
    let sides = [0, 1].map(|rank| board.join(rank, own[rank], pairings));
    let [there, back] = [0, 1].map(|rank| sides[rank].peer(1 - rank).unwrap());
    assert_eq!(there.route().is_ok(), back.route().is_ok());
    let (there, back) = (there.route().map_err(Clone::clone)?, back.route().unwrap());
    assert_eq!((&own[0][there.local], &own[1][back.local]), (&back.remote, &there.remote));
    Ok(format!("{}-{}", back.remote.device, there.remote.device))
}

#[test]
fn the_automatic_choice_prefers_equal_names_and_needs_a_way() {
    let auto = |a: &[Record], b: &[Record]| chosen(&Pairings::default(), [a, b]);
    let here = records("a", LOOPBACK, &["x", "y", "z"]);
    assert_eq!(auto(&here, &records("A", LOOPBACK, &["z", "y"])).unwrap(), "y-y");
    assert_eq!(auto(&here, &records("a", LOOPBACK, &["p", "q"])).unwrap(), "x-p");
    assert_refused(auto(&here, &records("b", LOOPBACK, &["x"])), "(x on b)");
    assert_refused(auto(&[], &here), "this rank has no device");
    let routable = records("a", "::ffff:192.0.2.1", &["x"]);
    assert_eq!(auto(&routable, &records("b", "::ffff:192.0.2.2", &["y"])).unwrap(), "x-y");
    assert_refused(auto(&routable, &records("b", "2001:db8::2", &["x"])), "one IP version");
}

#[test]
fn real_devices_need_one_kind_of_network() {
    let auto = |a: &[Record], b: &[Record]| chosen(&Pairings::default(), [a, b]);
    let (infiniband, roce) = (real("a", "fe80::1", 7), real("a", "::ffff:192.0.2.1", 0));
    assert_eq!(auto(&infiniband, &real("b", "fe80::2", 8)).unwrap(), "r-r");
    assert_refused(auto(&infiniband, &real("b", "fec0::2", 8)), "one InfiniBand subnet");
    assert_refused(auto(&infiniband, &real("a", "fe80::2", 0)), "one InfiniBand subnet");
    assert_eq!(auto(&roce, &roce).unwrap(), "r-r");
    assert_eq!(auto(&roce, &records("b", "::ffff:192.0.2.2", &["x"])).unwrap(), "r-x");
    assert_refused(auto(&roce, &records("a", LOOPBACK, &["x"])), "emulated device and a real one");
    let on_loopback = real("a", LOOPBACK, 0);
    assert_refused(auto(&on_loopback, &records("a", LOOPBACK, &["x"])), "emulated device and a");
    assert_eq!(auto(&on_loopback, &on_loopback).unwrap(), "r-r");
}

const PAIRS: &str = r#"[[pair]]
local = { host = "Beta", device = "x" }
remote = { host = "alpha", device = "y" }

[[pair]]
local = { device = "x" }
remote = { device = "z" }
"#;

#[test]
fn the_first_pair_that_fits_holds_both_ways() {
    let pairings = Pairings::parse(PAIRS).unwrap();
    let all = |host| records(host, LOOPBACK, &["x", "y", "z"]);
    assert_eq!(chosen(&pairings, [&all("alpha"), &all("beta")]).unwrap(), "y-x");
    assert_eq!(chosen(&pairings, [&all("beta"), &all("alpha")]).unwrap(), "x-y");
    assert_eq!(chosen(&pairings, [&all("alpha"), &all("alpha")]).unwrap(), "x-z");
    assert_refused(chosen(&pairings, [&all("alpha"), &sample()]), "no [[pair]]");
    let alone = Board::default().join(0, &sample(), &pairings);
    assert_eq!(alone.peer(0).unwrap().route().unwrap().remote, sample()[0]);
}

#[test]
fn bad_pairings_name_the_line_and_the_cause() {
    for (good, bad, line, cause) in [
        ("host = \"alpha\"", "hots = \"alpha\"", 3, "unknown field `hots`"),
        ("{ device = \"z\" }", "{}", 7, "missing field `device`"),
        ("{ device = \"z\" }", "\"z\"", 7, "a table such as"),
        ("\"Beta\"", "\"*\"", 2, "is no name"),
        ("\"y\"", "\"\"", 3, "is no name"),
        ("\"z\"", "z", 7, "quoted"),
    ] {
        let error = Pairings::parse(&PAIRS.replace(good, bad)).unwrap_err();
        assert!(error.line == Some(line) && error.cause.contains(cause), "{error}");
    }
    assert_refused(Pairings::parse("# none\n"), "there is no [[pair]]");
}

#[test]
fn files_of_pairings_read_as_they_are_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pairs.toml");
    assert_refused(Pairings::load(&path), "pairs.toml: No such file");
    let load = |bytes: &[u8]| fs::write(&path, bytes).map(|()| Pairings::load(&path)).unwrap();
    let windows = format!("\u{feff}{}\r\n", PAIRS.replace('\n', "\r\n"));
    assert_eq!(load(windows.as_bytes()), Pairings::parse(PAIRS));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(load(&wide), "UTF-16");
    assert_refused(load(b"\n# caf\xe9"), "line 2: the text is in another encoding");
    assert_refused(load(&vec![b'\n'; (1 << 20) + 1]), "1 MiB");
}

#[test]
fn ranks_gather_again_and_again_and_leave_nothing() {
    let fabric = Fabric::private().unwrap();
    on_threads(32, |rank| {
        for round in 0..10 {
            let value = |rank: usize| vec![round; rank];
            let values = fabric.gather("job", rank, 32, &value(rank), LONG).unwrap();
            assert_eq!(values, Vec::from_iter((0..32).map(value)));
        }
    });
    assert_eq!(fs::read_dir(fabric.path()).unwrap().count(), 0);
}

#[test]
fn jobs_share_a_fabric_whatever_its_path_and_a_killed_run_left() {
    let folder = tempfile::tempdir().unwrap();
    let fabric = Fabric::at(folder.path().join("long".repeat(40))).unwrap();
    drop(UnixListener::bind(folder.path().join("dead")).unwrap());
    fs::rename(folder.path().join("dead"), fabric.path().join("job-a")).unwrap();
    fs::write(fabric.path().join("job-a.0.exited"), "").unwrap();
    on_threads(4, |index| {
        let (job, rank) = (["a", "b"][index / 2], 1 - index % 2);
        let own = records("h", LOOPBACK, &[&format!("{job}{rank}")]);
        let exchange = Box::new(FabricExchange::new(&fabric, job, rank, 2));
        let peer = Directory::join(exchange, own, Pairings::default()).unwrap().peer(1 - rank);
        assert_eq!(peer.unwrap().route().unwrap().remote.device, format!("{job}{}", 1 - rank));
    });
}

#[test]
fn ranks_that_never_come_are_named() {
    let fabric = Fabric::private().unwrap();
    let join = |rank, timeout| {
        let exchange = FabricExchange::new(&fabric, "job", rank, 3).timeout(timeout);
        Directory::join(Box::new(exchange), sample(), Pairings::default())
    };
    assert_refused(join(0, Duration::from_millis(10)), "ranks 1, 2 did not join in 10ms");
    assert_refused(join(2, Duration::from_millis(10)), "rank 0 did not join");
    for (exited, waiting) in [(2, 0), (0, 1)] {
        let _notice = fabric.report_exit("job", exited).unwrap();
        assert_refused(join(waiting, LONG), &format!("rank {exited} exited without joining"));
    }
    assert_eq!(fs::read_dir(fabric.path()).unwrap().count(), 0);
}

#[test]
fn ranks_that_disagree_are_all_told() {
    let fabric = Fabric::private().unwrap();
    on_threads(2, |rank| {
        assert_refused(fabric.gather("a", rank, 2 + rank, b"", LONG), "rank 1 counts 3 ranks");
    });
    on_threads(3, |index| {
        assert_refused(fabric.gather("b", index.min(1), 3, b"", LONG), "rank 1 joined twice");
    });
}

#[test]
fn gathering_checks_its_arguments() {
    let fabric = Fabric::private().unwrap();
    for job in ["", "../up", "a.b", &"j".repeat(65)] {
        assert_refused(fabric.gather(job, 0, 1, b"", LONG), "cannot name a job");
    }
    assert_refused(fabric.gather("job", 2, 2, b"", LONG), "has no rank 2");
    assert_refused(fabric.gather("job", 0, 257, b"", LONG), "the limit is 256");
    assert_refused(fabric.gather("job", 0, 1, &[0; 65537], LONG), "the limit is 65536");
    let exchange = FabricExchange::new(&fabric, "job", 0, 1);
    assert_refused(exchange.fetch(0), "has not published");
    exchange.publish(b"once").unwrap();
    assert_refused(exchange.publish(b"twice"), "published already");
    assert_eq!(exchange.fetch(0).unwrap(), b"once");
}
