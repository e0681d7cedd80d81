//! Kills, stops, forks and replaces workers, and sees that all the others get on.

use crate::board::*;
use crate::holdings::files;
use crate::peer::{Peer, Stage};
use crate::setting;
use crate::support::PATIENCE;
use crate::worker::{Part, SURVIVOR, work};
use fastrand::Rng;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// The sanitizer's allocator can be left locked in the child of a process that has threads.
const FORKS: bool = !cfg!(sanitized);

struct Director {
    workers: Vec<Option<Peer>>,
    stage: Stage,
    folder: tempfile::TempDir,
    board: Board,
    rng: Rng,
    kills: u64,
    stops: u64,
    departures: u64,
}

impl Director {
    /// Ends the worker in a seat, which must not have ended by itself.
    fn kill(&mut self, seat: usize) {
        let Some(worker) = self.workers[seat].take() else { return };
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        assert_eq!(waitid(Id::Pid(worker.pid()), flags), Ok(WaitStatus::StillAlive));
        drop(worker);
        // Its child lives on.
        (0..CHILD).for_each(|thread| self.board.pulse(seat, thread).store(0, SeqCst));
        self.kills += 1;
    }

    fn fill_seats(&mut self) {
        for (seat, place) in self.workers.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let part = Part { folder: self.folder.path().into(), seat, seed: self.rng.u64(..) };
            place.insert(self.stage.start()).tell(part);
        }
    }

    /// A few blows in quick succession. Those that it stops may be killed before they go on.
    fn disturb(&mut self) {
        if self.rng.u8(..16) == 0 {
            self.workers[self.rng.usize(SURVIVOR + 1..SEATS)].take().unwrap().finish();
            self.departures += 1;
        }
        let mut stopped = [false; SEATS];
        for _ in 0..self.rng.usize(1..=5) {
            let seat = self.rng.usize(..SEATS);
            match (self.rng.u8(..8), &self.workers[seat]) {
                (0, _) if FORKS => self.board.fork_order(seat).store(1, SeqCst),
                (1..=2, Some(worker)) if !std::mem::replace(&mut stopped[seat], true) => {
                    worker.stop();
                    self.stops += 1;
                }
                _ if seat != SURVIVOR => self.kill(seat),
                _ => {}
            }
            std::thread::sleep(Duration::from_micros(self.rng.u64(..2000)));
        }
        if stopped.contains(&true) {
            // Longer than deregistration and retries wait, and at times than a datagram does.
            let millis = if self.rng.u8(..100) == 0 { 300 } else { self.rng.u64(..8) };
            std::thread::sleep(Duration::from_millis(millis));
        }
        self.workers.iter().flatten().for_each(Peer::resume);
        self.fill_seats();
    }

    /// Waits until every thread has got on, so that no kill can hide one that is stuck.
    fn await_progress(&self) {
        let (round, start) = (self.board.round().fetch_add(1, SeqCst), Instant::now());
        loop {
            std::thread::sleep(Duration::from_millis(1));
            assert_eq!(self.board.panics().load(SeqCst), 0, "a worker failed in round {round}");
            let laggards = self.board.laggards();
            if laggards.is_empty() {
                return;
            }
            let is_patient = start.elapsed() < 2 * PATIENCE;
            assert!(is_patient, "these seats and threads are stuck in round {round}: {laggards:?}");
        }
    }
}

#[test]
fn traffic_stays_whole_among_processes_that_are_killed_stopped_and_forked() {
    let stage = Stage::with_peer(work);
    let (kills, seed) = (setting("BNXT_RE_KILLS", 150), setting("BNXT_RE_STRESS_SEED", 1));
    let (folder, files_before) = (tempfile::tempdir().unwrap(), files(stage.pd.device().fabric()));
    let (board, rng) = (Board::in_folder(folder.path()), Rng::with_seed(seed));
    let workers = (0..SEATS).map(|_| None).collect();
    let mut run =
        Director { workers, stage, folder, board, rng, kills: 0, stops: 0, departures: 0 };
    println!("seed {seed}");
    run.await_progress();
    run.fill_seats();
    let needed = Tally::ALL
        .into_iter()
        .filter(|&tally| tally != Tally::InletWrites && (FORKS || tally != Tally::Forks));
    let is_missing = |board: &Board| needed.clone().any(|it| board.tally(it).load(SeqCst) == 0);
    while run.kills < kills || is_missing(&run.board) && run.kills < kills + 1000 {
        run.disturb();
        run.await_progress();
    }
    (SURVIVOR + 1..SEATS).for_each(|seat| run.kill(seat));
    // The children of the dead must go too.
    while run.board.register().try_lock().is_err() {
        run.await_progress();
    }
    run.workers[SURVIVOR].take().unwrap().finish();
    run.await_progress();

    let tallies = Tally::ALL.map(|tally| (tally, run.board.tally(tally).load(SeqCst)));
    println!(
        "{} kills, {} stops, {} departures, {tallies:?}",
        run.kills, run.stops, run.departures
    );
    assert!(!is_missing(&run.board));
    assert_eq!(files(run.stage.pd.device().fabric()), files_before);
}
