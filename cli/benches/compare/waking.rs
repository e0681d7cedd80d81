//! How long it takes to wake a thread on another core.

use crate::cores::Pinned;
use crate::plan::Rig;
use anyhow::{Result, anyhow};
use nix::sys::eventfd::EventFd;
use std::time::Instant;

const ROUND_TRIPS: usize = 5000;

/// Half of the median round trip of two threads that sleep on eventfds, in nanoseconds.
pub fn nanoseconds(rig: Rig) -> Result<f64> {
    let (ping, pong) = (EventFd::new()?, EventFd::new()?);
    std::thread::scope(|scope| {
        let answering = scope.spawn(|| {
            let _pinned = Pinned::to(rig.cpus[1])?;
            (0..ROUND_TRIPS).try_for_each(|_| ping.read().and_then(|_| pong.write(1)).map(drop))
        });
        let _pinned = Pinned::to(rig.cpus[0])?;
        let trip = |_| {
            let start = Instant::now();
            ping.write(1).and_then(|_| pong.read()).map(|_| start.elapsed())
        };
        let mut trips = (0..ROUND_TRIPS).map(trip).collect::<Result<Vec<_>, _>>()?;
        answering.join().map_err(|_| anyhow!("the other thread panicked"))??;
        Ok(trips.select_nth_unstable(ROUND_TRIPS / 2).1.as_nanos() as f64 / 2.0)
    })
}
