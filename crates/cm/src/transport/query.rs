//! Asks every CM of a fabric for its ids. The asking process needs no CM of its own.

use super::local::{Frame, MAX_FRAME_BYTES, socket_name};
use crate::protocol::IdResource;
use bnxt_re_emulator::fabric::{Fabric, Listener, Socket, peer_process};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, recv, send};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

/// The ids of one process's CM.
pub struct ProcessIds {
    /// The CM's number, which no other live CM on the fabric has.
    pub instance: u16,
    /// The process, as the caller's PID namespace numbers it.
    pub process: Option<u32>,
    /// The ids that it listed in time.
    pub ids: Vec<IdResource>,
}

/// The next id of a list, or `None` at its end, on an error, or at the deadline.
fn next_id(socket: &Socket, deadline: Instant) -> Option<IdResource> {
    let mut bytes = [0; MAX_FRAME_BYTES];
    loop {
        match recv(socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
            Err(Errno::EAGAIN | Errno::EINTR) if Instant::now() < deadline => {
                let mut readable = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
                let _ = ppoll(&mut readable, Some((deadline - Instant::now()).into()), None);
            }
            length => {
                let frame = postcard::from_bytes(&bytes[..length.ok()?]).ok()?;
                return if let Frame::Listed(id) = frame { id } else { None };
            }
        }
    }
}

/// Lists the ids of each process on a fabric, waiting up to `timeout` for each process.
pub fn list_ids(fabric: &Fabric, timeout: Duration) -> io::Result<Vec<ProcessIds>> {
    let instance_of = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        name.rsplit('-').next()?.parse().ok().filter(|&instance| socket_name(instance) == name)
    };
    let instances: BTreeSet<_> =
        fabric.path().read_dir()?.flatten().filter_map(instance_of).collect();
    let ask = |instance| {
        // A dead instance's socket refuses the connection.
        let socket = Listener::call(fabric, &socket_name(instance)).ok()?;
        send(socket.as_raw_fd(), &Frame::ListIds.encode(), MsgFlags::MSG_NOSIGNAL).ok()?;
        let deadline = Instant::now() + timeout;
        let ids = std::iter::from_fn(|| next_id(&socket, deadline)).collect();
        Some(ProcessIds { instance, process: peer_process(&socket), ids })
    };
    Ok(instances.into_iter().filter_map(ask).collect())
}
