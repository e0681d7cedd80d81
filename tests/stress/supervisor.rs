//! Kills, stops, forks and replaces workers, and checks that all the others make progress.

use crate::board::*;
use crate::peer::{Peer, Stage};
use crate::setting;
use crate::support::PATIENCE;
use crate::usage::files;
use crate::worker::{Part, SURVIVOR, work};
use fastrand::Rng;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// The sanitizer's allocator can be left locked in the child of a process that has threads.
const FORKS: bool = !cfg!(sanitized);

struct Supervisor {
    workers: Vec<Option<Peer>>,
    stage: Stage,
    folder: tempfile::TempDir,
    board: Board,
    rng: Rng,
    kills: u64,
    stops: u64,
    departures: u64,
}

impl Supervisor {
    /// Kills the worker in a slot. It must not have exited by itself.
    fn kill(&mut self, slot: usize) {
        let Some(worker) = self.workers[slot].take() else { return };
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        assert_eq!(waitid(Id::Pid(worker.pid()), flags), Ok(WaitStatus::StillAlive));
        drop(worker);
        // Its child lives on.
        (0..CHILD).for_each(|thread| self.board.heartbeat(slot, thread).store(0, SeqCst));
        self.kills += 1;
    }

    fn fill_slots(&mut self) {
        for (slot, place) in self.workers.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let part = Part { folder: self.folder.path().into(), slot, seed: self.rng.u64(..) };
            place.insert(self.stage.start()).tell(part);
        }
    }

    /// A few kills, stops and forks in quick succession. A stopped worker may be killed before it
    /// resumes.
    fn disturb(&mut self) {
        if self.rng.u8(..16) == 0 {
            self.workers[self.rng.usize(SURVIVOR + 1..SLOTS)].take().unwrap().finish();
            self.departures += 1;
        }
        let mut stopped = [false; SLOTS];
        for _ in 0..self.rng.usize(1..=5) {
            let slot = self.rng.usize(..SLOTS);
            match (self.rng.u8(..8), &self.workers[slot]) {
                (0, _) if FORKS => self.board.fork_order(slot).store(1, SeqCst),
                (1..=2, Some(worker)) if !std::mem::replace(&mut stopped[slot], true) => {
                    worker.stop();
                    self.stops += 1;
                }
                _ if slot != SURVIVOR => self.kill(slot),
                _ => {}
            }
            std::thread::sleep(Duration::from_micros(self.rng.u64(..2000)));
        }
        if stopped.contains(&true) {
            // Longer than deregistration and retries wait, and sometimes longer than a datagram
            // waits.
            let millis = if self.rng.u8(..100) == 0 { 300 } else { self.rng.u64(..8) };
            std::thread::sleep(Duration::from_millis(millis));
        }
        self.workers.iter().flatten().for_each(Peer::resume);
        self.fill_slots();
    }

    /// Waits until every thread has made progress, so that no kill can hide a stuck one.
    fn await_progress(&self) {
        let (round, start) = (self.board.round().fetch_add(1, SeqCst), Instant::now());
        loop {
            std::thread::sleep(Duration::from_millis(1));
            assert_eq!(self.board.panics().load(SeqCst), 0, "a worker failed in round {round}");
            let stuck_threads = self.board.stuck_threads();
            if stuck_threads.is_empty() {
                return;
            }
            let is_patient = start.elapsed() < 2 * PATIENCE;
            assert!(
                is_patient,
                "these seats and threads are stuck in round {round}: {stuck_threads:?}"
            );
        }
    }
}

#[test]
fn traffic_stays_whole_among_processes_that_are_killed_stopped_and_forked() {
    let stage = Stage::with_peer(work);
    let (kills, seed) = (setting("BNXT_RE_KILLS", 150), setting("BNXT_RE_STRESS_SEED", 1));
    let (folder, files_before) =
        (tempfile::tempdir().unwrap(), files(stage.pd.device().fabric().unwrap()));
    let (board, rng) = (Board::in_folder(folder.path()), Rng::with_seed(seed));
    let workers = (0..SLOTS).map(|_| None).collect();
    let mut run =
        Supervisor { workers, stage, folder, board, rng, kills: 0, stops: 0, departures: 0 };
    println!("seed {seed}");
    run.await_progress();
    run.fill_slots();
    let needed = Tally::ALL
        .into_iter()
        .filter(|&tally| tally != Tally::CrossMemoryWrites && (FORKS || tally != Tally::Forks));
    let is_missing = |board: &Board| needed.clone().any(|it| board.tally(it).load(SeqCst) == 0);
    while run.kills < kills || is_missing(&run.board) && run.kills < kills + 1000 {
        run.disturb();
        run.await_progress();
    }
    (SURVIVOR + 1..SLOTS).for_each(|slot| run.kill(slot));
    // Wait for the killed workers' children to exit too.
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
    assert_eq!(files(run.stage.pd.device().fabric().unwrap()), files_before);
}
