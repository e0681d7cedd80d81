//! Arbitrary records from a peer, and arbitrary files of pairings.

use arbitrary::Arbitrary;
use bnxt_re::comm::test_support::Directory;
use bnxt_re::comm::{Exchange, ExchangeError, Pairings, Record};
use bnxt_re::{Gid, QpNum};
use std::sync::{Arc, Mutex};

const NAMES: [&str; 4] = ["a", "A", "b", "é"];
const GIDS: [&str; 5] =
    ["::ffff:127.0.0.1", "::ffff:192.0.2.1", "::ffff:192.0.2.2", "fe80::1", "2001:db8::1"];

/// One of two ranks, and what both have published.
struct Seat(usize, Arc<Mutex<[Vec<u8>; 2]>>);

impl Exchange for Seat {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        2
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        self.1.lock().unwrap()[self.0] = records.to_vec();
        Ok(())
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        Ok(self.1.lock().unwrap()[rank].clone())
    }
}

/// A host, a device and a GID from the lists, a QP, a Q_Key, perhaps a LID, and whether the
/// device is emulated.
type RecordChoice = ([u8; 3], u16, u32, Option<u16>, bool);
/// Perhaps a host, and a device.
type EndChoice = (Option<u8>, u8);

#[derive(Arbitrary)]
struct Case {
    records: [[Option<RecordChoice>; 3]; 2],
    pairs: [Option<[EndChoice; 2]>; 3],
    damage_to_pairings: Damage,
    damage_to_records: Damage,
}

/// Places, how many bytes to remove at each, and what to put there.
#[derive(Arbitrary)]
struct Damage(Vec<(u16, u8, Vec<u8>)>);

impl Damage {
    fn apply(&self, bytes: &mut Vec<u8>) {
        for (at, removed, added) in &self.0 {
            let start = usize::from(*at) % (bytes.len() + 1);
            let end = bytes.len().min(start + usize::from(*removed));
            bytes.splice(start..end, added.iter().copied());
        }
    }
}

fn name(choice: u8) -> String {
    NAMES[usize::from(choice) % NAMES.len()].into()
}

fn record(([host, device, gid], qp, qkey, lid, is_emulated): RecordChoice) -> Record {
    let gid: Gid = GIDS[usize::from(gid) % GIDS.len()].parse().unwrap();
    let (host, device, lid) = (name(host), name(device), lid.unwrap_or(0));
    Record { host, device, gid, lid, is_emulated, qp: QpNum(qp.into()), qkey }
}

fn end((host, device): EndChoice) -> String {
    let host = host.map(|host| format!("host = '{}', ", name(host))).unwrap_or_default();
    format!("{{ {host}device = '{}' }}", name(device))
}

fn pairings(bytes: &[u8]) -> Pairings {
    let text = String::from_utf8_lossy(bytes);
    Pairings::parse(&text).unwrap_or_else(|error| {
        assert!(!error.cause.is_empty() && error.line <= Some(text.split('\n').count()));
        Pairings::default()
    })
}

pub fn run(bytes: &[u8]) {
    pairings(bytes);
    let Ok(case) = Case::arbitrary_take_rest(arbitrary::Unstructured::new(bytes)) else { return };
    let pairs = case.pairs.into_iter().flatten();
    let pairs = pairs.map(|[a, b]| format!("[[pair]]\nlocal = {}\nremote = {}\n", end(a), end(b)));
    let mut text = pairs.collect::<String>().into_bytes();
    case.damage_to_pairings.apply(&mut text);
    let (pairings, board) = (pairings(&text), Arc::new(Mutex::default()));
    let own = case.records.map(|records| Vec::from_iter(records.into_iter().flatten().map(record)));
    let [first, second] = [0, 1].map(|rank| {
        let seat = Box::new(Seat(rank, Arc::clone(&board)));
        Directory::join(seat, own[rank].clone(), pairings.clone()).unwrap()
    });
    match (first.peer(1).unwrap().route(), second.peer(0).unwrap().route()) {
        (Ok(there), Ok(back)) => {
            assert_eq!((&own[0][there.local], &own[1][back.local]), (&back.remote, &there.remote));
        }
        (there, back) => assert!(there.is_err() && back.is_err()),
    }

    case.damage_to_records.apply(&mut board.lock().unwrap()[1]);
    assert!(first.release(1));
    if let Ok(route) = first.peer(1).expect("bad records are an answer").route() {
        assert!(route.local < own[0].len());
        let seat = Box::new(Seat(1, board));
        Directory::join(seat, vec![route.remote.clone()], pairings).expect("it could be published");
    }
}
