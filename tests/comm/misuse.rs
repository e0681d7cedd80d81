//! Attempts to break `comm`: by forgetting, panicking, and dropping in any order.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::Fabric;
use bnxt_re::comm::{Error, Exchange, ExchangeError, FabricExchange, Job};
use std::any::Any;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

#[test]
fn what_is_forgotten_holds_up_nothing() {
    directed(|jobs: [Job; 2]| {
        let mut windows = windows::<u64, 2>(&jobs, 1000);
        at_once(&mut windows, |window| window.fence().unwrap());
        let [a, b] = &jobs;
        for length in LENGTHS {
            forget(windows[0].get(1, 0, length / 8).unwrap());
            forget(a.endpoint(1).unwrap().buffer(length).unwrap());
            a.send(1, &pattern(1, length)).unwrap();
            forget(b.recv().unwrap());
        }
        windows[0].put(1, 999, &[7]).unwrap();
        assert_eq!(at_once(windows, |window| window.free().unwrap())[1][999], 7);
        converse(a, b);
        let fabric = a.devices()[0].fabric().unwrap().clone();
        at_once(jobs, |job| job.leave().unwrap());
        sweep(&fabric);
    });
}

#[test]
fn a_forgotten_window_goes_on_serving() {
    directed(|jobs: [Job; 2]| {
        let mut windows = windows::<u64, 2>(&jobs, 1);
        at_once(&mut windows, |window| window.fence().unwrap());
        let [origin, target] = windows;
        target.write(0, &[9]).unwrap();
        let [a, b] = jobs;
        forget(target);
        drop(b);
        assert_eq!(origin.get(1, 0, 1).unwrap().wait().unwrap(), [9]);
        let fabric = a.devices()[0].fabric().unwrap().clone();
        drop((origin, a));
        sweep(&fabric);
    });
}

#[test]
fn handles_can_be_dropped_in_any_order_or_by_a_panic() {
    for seed in 0..6 {
        directed(move |jobs: [Job; 2]| {
            let mut windows = windows::<u64, 2>(&jobs, 1000);
            at_once(&mut windows, |window| window.fence().unwrap());
            let ([a, b], [own, _theirs]) = (jobs, windows);
            b.send(0, &pattern(1, 3000)).unwrap();
            let (message, endpoint) = (a.recv().unwrap(), a.endpoint(1).unwrap());
            let mut handles: Vec<Box<dyn Any + Send>> = vec![
                Box::new(own.get(1, 0, 1000).unwrap()),
                Box::new(endpoint.buffer(3000).unwrap()),
                Box::new(a.counter()),
                Box::new(endpoint),
                Box::new(own),
                Box::new(a),
            ];
            fastrand::Rng::with_seed(seed).shuffle(&mut handles);
            let end = move || {
                let _dropped = handles;
                (seed % 2 == 0).then(|| resume_unwind(Box::new(())))
            };
            assert_eq!(thread::spawn(end).join().is_err(), seed % 2 == 0);
            assert!(b.recv_from(0).is_err());
            same_bytes(&message, &pattern(1, 3000));
        });
    }
}

/// An exchange that panics at its first fetch, and misreports the job once it has published.
struct Fickle {
    honest: FabricExchange,
    has_published: AtomicBool,
    has_panicked: AtomicBool,
}

impl Exchange for Fickle {
    fn rank(&self) -> usize {
        if self.has_published.load(Relaxed) { 9 } else { self.honest.rank() }
    }

    fn size(&self) -> usize {
        if self.has_published.load(Relaxed) { 0 } else { self.honest.size() }
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        self.has_published.store(true, Relaxed);
        self.honest.publish(records)
    }

    fn fetch(&self, rank: usize) -> Result<Vec<u8>, ExchangeError> {
        if !self.has_panicked.swap(true, Relaxed) {
            resume_unwind(Box::new(()));
        }
        self.honest.fetch(rank)
    }
}

#[test]
fn an_exchange_that_panics_fails_one_lookup_on_any_thread() {
    let meeting = Fabric::private().unwrap();
    let fickle = move |rank| Fickle {
        honest: FabricExchange::new(&meeting, "fickle", rank, 2),
        has_published: false.into(),
        has_panicked: false.into(),
    };
    directed_with(
        move |rank, job| job.exchange(fickle(rank)),
        |[a, b]| {
            assert_fails!(a.send(1, b"lost"), Error::Exchange(_));
            // `b` makes no call, so its progress thread looks `a` up, and must survive the panic.
            a.send(1, b"kept").unwrap();
            a.endpoint(1).unwrap().flush().unwrap();
            assert_eq!(&*b.recv().unwrap(), b"kept");
            converse(&b, &a);
        },
    );
}
