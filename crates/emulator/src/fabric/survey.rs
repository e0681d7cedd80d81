//! Puts a question to every connection manager of a fabric, from a process that need not have one.

use super::Fabric;
use super::cm_transport::{MAX_MESSAGE_BYTES, socket_name};
use super::listener::Listener;
use crate::transport::shm::channel::Channel;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, recv, send};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

/// What one station has said.
pub struct Surveyed<T> {
    /// Its number on the fabric.
    pub station: u16,
    /// Its process, as this one's PID namespace numbers it.
    pub process: Option<u32>,
    /// Its answers, in order.
    pub answers: Vec<T>,
}

fn next_message(channel: &Channel, deadline: Instant) -> Option<Vec<u8>> {
    let mut bytes = [0; MAX_MESSAGE_BYTES];
    loop {
        match recv(channel.as_fd().as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Ok(length @ 1..) => return Some(bytes[..length].into()),
            Err(Errno::EAGAIN | Errno::EINTR) if Instant::now() < deadline => {
                let mut readable = [PollFd::new(channel.as_fd(), PollFlags::POLLIN)];
                let _ = ppoll(&mut readable, Some((deadline - Instant::now()).into()), None);
            }
            _ => return None,
        }
    }
}

/// Takes each station's messages until one does not `parse`. Each gets `patience` to finish.
pub fn survey<T>(
    fabric: &Fabric,
    question: &[u8],
    patience: Duration,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<Surveyed<T>>> {
    let station_at = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        name.rsplit('-').next()?.parse().ok().filter(|&station| socket_name(station) == name)
    };
    let mut stations =
        Vec::from_iter(std::fs::read_dir(fabric.path())?.flatten().filter_map(station_at));
    stations.sort_unstable();
    let ask = |station| {
        // A dead station's socket refuses the call.
        let channel = Channel::new(Listener::call(fabric, &socket_name(station)).ok()?);
        send(channel.as_fd().as_raw_fd(), question, MsgFlags::MSG_NOSIGNAL).ok()?;
        let deadline = Instant::now() + patience;
        let answers = std::iter::from_fn(|| parse(&next_message(&channel, deadline)?)).collect();
        Some(Surveyed { station, process: channel.process(), answers })
    };
    Ok(stations.into_iter().filter_map(ask).collect())
}
