//! Admin requests to the live NICs of a fabric, as sent by `bnxt-re top`, `bnxt-re fault` and the
//! netlink resource dump.
//!
//! The client connects to a NIC's socket and passes a memfd that holds the request. The NIC's
//! progress thread overwrites the request with the response, and closes the connection.

use crate::{Injector, SharedRules};
use bnxt_re_backend::{Identity, OsContext, Result};
use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_emulator::hooks::Hooks;
use bnxt_re_emulator::transport::shm::{Connection, Message, Received};
use bnxt_re_emulator::{Nic, Resources, Snapshot};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Weak;
use std::time::{Duration, Instant};

const MAX_BYTES: u64 = 256 << 20;
/// The most requests in flight. Each needs two descriptors.
const BATCH: usize = 128;

/// A request to a live NIC.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdminRequest {
    /// Adds fault rules, in the one-line syntax of [`Faults`](crate::Faults).
    Inject(String),
    /// Removes the NIC's own fault rules, and has it read the shared ones again.
    ClearFaults,
    /// Asks for the state of the queues.
    Snapshot,
    /// Asks for the list of objects.
    Resources,
    /// Asks only for the identity that comes with every response.
    Identify,
    /// Says that the fabric's shared fault rules have changed.
    FollowShared(SharedRules),
}

/// A NIC's response to an [`AdminRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdminResponse {
    /// The request succeeded.
    Done,
    /// The request failed, for this reason.
    Failed(String),
    /// The state of the queues.
    Snapshot(Box<Snapshot>),
    /// The list of objects.
    Resources(Resources),
}

/// The outcome of a request at one NIC.
#[derive(Clone, Debug)]
pub struct AdminOutcome {
    /// The NIC's id on the fabric.
    pub member: u64,
    /// The NIC's PID, in the client's PID namespace.
    pub process: Option<u32>,
    /// `None` after a timeout. A stopped process carries out the request when it continues.
    pub response: Option<(Identity, AdminResponse)>,
    /// Why the NIC will never carry out the request, if it has said so.
    pub declined: Option<String>,
}

impl AdminOutcome {
    /// Whether the NIC has refused the request.
    pub fn has_failed(&self) -> bool {
        self.declined.is_some() || matches!(self.response, Some((_, AdminResponse::Failed(_))))
    }
}

/// The contents of the memfd.
#[derive(Serialize, Deserialize)]
enum Payload {
    Request(AdminRequest),
    Response(Identity, AdminResponse),
}

impl Payload {
    fn store(&self, file: &File) -> io::Result<()> {
        let bytes = postcard::to_extend(self, Vec::new()).map_err(io::Error::other)?;
        file.write_all_at(&bytes, 0)?;
        file.set_len(bytes.len() as u64)
    }

    fn load(file: &File) -> Option<Self> {
        let mut bytes = vec![0; file.metadata().ok()?.len().min(MAX_BYTES) as usize];
        file.read_exact_at(&mut bytes, 0).ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}

/// Serves one NIC's admin requests.
pub(crate) struct AdminServer(pub Weak<Nic>);

fn serve(nic: &Nic, request: AdminRequest) -> Result<AdminResponse, Box<dyn std::error::Error>> {
    match request {
        AdminRequest::Inject(line) => Injector::of(nic)?.inject(&line.parse()?)?,
        AdminRequest::ClearFaults => {
            Injector::of(nic)?.follow_shared(nic, None)?;
            Injector::of(nic)?.clear();
        }
        AdminRequest::FollowShared(rules) => Injector::of(nic)?.follow_shared(nic, Some(rules))?,
        AdminRequest::Identify => {}
        AdminRequest::Snapshot => return Ok(AdminResponse::Snapshot(Box::new(nic.snapshot()))),
        AdminRequest::Resources => return Ok(AdminResponse::Resources(nic.resources()?)),
    }
    Ok(AdminResponse::Done)
}

impl Hooks for AdminServer {
    fn observes_traffic(&self) -> bool {
        false
    }

    fn on_admin_request(&self, file: &File) {
        let Some(nic) = self.0.upgrade() else { return };
        let Some(Payload::Request(request)) = Payload::load(file) else { return };
        let response =
            serve(&nic, request).unwrap_or_else(|error| AdminResponse::Failed(error.to_string()));
        // On failure, the client finds no response.
        let _ = Payload::Response(nic.identity(), response).store(file);
    }
}

/// Sends admin requests to the NICs of one fabric.
///
/// A NIC that has timed out gets no new broadcast until it has served the old one. Requests would
/// otherwise fill a stopped process's listen backlog, and its peers could not connect.
#[derive(Default)]
pub struct AdminClient {
    timed_out: HashMap<u64, Connection>,
}

fn request_file(request: &AdminRequest) -> io::Result<File> {
    let file = File::from(memfd_create("bnxt-re-admin", MFdFlags::MFD_CLOEXEC)?);
    Payload::Request(request.clone()).store(&file).map(|()| file)
}

/// Returns whether the server closes the connection before the deadline.
fn wait_for_close(connection: &Connection, deadline: Instant) -> bool {
    loop {
        let mut descriptors = [PollFd::new(connection.as_fd(), PollFlags::POLLIN)];
        match ppoll(&mut descriptors, Some((deadline - Instant::now()).into()), None) {
            Err(nix::Error::EINTR) => {}
            ready => return ready == Ok(1),
        }
    }
}

impl AdminClient {
    /// Sends a request to every NIC on a fabric, and waits up to `timeout` for the responses.
    pub fn broadcast(
        &mut self,
        fabric: &Fabric,
        request: &AdminRequest,
        timeout: Duration,
    ) -> Result<Vec<AdminOutcome>> {
        self.send(fabric, request, timeout, false)
    }

    /// As [`Self::broadcast`], for a change that no NIC may miss. One that has timed out gets it too,
    /// but is not waited for again.
    pub(crate) fn deliver(
        &mut self,
        fabric: &Fabric,
        request: &AdminRequest,
        timeout: Duration,
    ) -> Result<Vec<AdminOutcome>> {
        self.send(fabric, request, timeout, true)
    }

    fn send(
        &mut self,
        fabric: &Fabric,
        request: &AdminRequest,
        timeout: Duration,
        must_deliver: bool,
    ) -> Result<Vec<AdminOutcome>> {
        self.timed_out.retain(|_, connection| !wait_for_close(connection, Instant::now()));
        let action = format!("ask {}", fabric.path().display());
        let (mut outcomes, mut in_flight) = (Vec::new(), Vec::new());
        let no_response =
            |member, process| AdminOutcome { member, process, response: None, declined: None };
        for batch in fabric.members().in_order_to(&action)?.chunks(BATCH) {
            for &member in batch {
                if let Some(connection) = self.timed_out.get(&member).filter(|_| !must_deliver) {
                    outcomes.push(no_response(member, connection.process()));
                    continue;
                }
                match fabric.call(member) {
                    Ok(connection) => {
                        let file = request_file(request).in_order_to(&action)?;
                        let sent = connection.send(None, &Message::AdminRequest, &[file.as_fd()]);
                        in_flight.extend(sent.map(|()| (member, connection, file)));
                    }
                    // The NIC's listen backlog is full.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        outcomes.push(no_response(member, None));
                    }
                    // The NIC has closed.
                    Err(_) => {}
                }
            }
            let deadline = Instant::now() + timeout;
            for (member, connection, file) in in_flight.drain(..) {
                let mut outcome = no_response(member, connection.process());
                let is_silent = self.timed_out.contains_key(&member);
                if !wait_for_close(&connection, if is_silent { Instant::now() } else { deadline }) {
                    self.timed_out.insert(member, connection);
                } else if let Some(Payload::Response(identity, response)) = Payload::load(&file) {
                    outcome.response = Some((identity, response));
                } else if let Received::Message(_, Message::Declined(errno), _) =
                    connection.receive()
                {
                    outcome.declined = Some(match errno {
                        nix::libc::ENOTSUP => "it was built without the `diag` feature".into(),
                        _ => io::Error::from_raw_os_error(errno).to_string(),
                    });
                }
                outcomes.push(outcome);
            }
        }
        Ok(outcomes)
    }
}
