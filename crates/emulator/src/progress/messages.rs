//! The progress thread's work on sockets: accepting peers, and routing their control messages.

use super::Engines;
use crate::fabric::EngineAddress;
use crate::links::Wake;
use crate::transport::shm::{Channel, Connection, LinkId, Message, Received, ShmRing};
use bnxt_re_backend::Refusal;
use nix::libc::{EMFILE, ENOTSUP, EPROTO};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The most messages taken from one peer in one go. A socket holds several times as many.
const MAX_MESSAGES: usize = 64;

/// Whether the connection stays open. If not, the reason for the requests that were on it.
type Outcome = ControlFlow<Refusal>;

impl Engines {
    /// Accepts peers, and says whether any is left waiting for lack of descriptors.
    pub(super) fn accept(&self) -> bool {
        loop {
            match self.common.member.accept(|errno| self.explain_declining(errno)).map(Arc::new) {
                Ok(connection) => {
                    if let Err(error) = self.common.add_connection(connection.clone()) {
                        self.decline(&connection, None, &error);
                    }
                }
                Err(error) => return error.kind() != ErrorKind::WouldBlock,
            }
        }
    }

    /// Tells a peer why its link cannot be accepted. Its QPs try again, as after a timeout.
    fn decline(&self, connection: &Connection, link: Option<LinkId>, error: &io::Error) {
        let errno = error.raw_os_error().unwrap_or(EPROTO);
        self.explain_declining(errno);
        _ = connection.send(link, &Message::Declined(errno), &[]);
    }

    fn explain_declining(&self, errno: i32) {
        self.common.link_failures.record(None, Refusal::LinkFailed { errno });
        self.common.journal.record(("declined", errno), || {
            let error = io::Error::from_raw_os_error(errno);
            format!("A peer's link could not be taken, so its requests did not arrive: {error}")
        });
    }

    /// Reads the connection with this index.
    pub(super) fn read_messages(&self, index: usize) {
        let Some(connection) = self.common.connection(index) else { return };
        for _ in 0..MAX_MESSAGES {
            let outcome = match connection.receive() {
                Received::Nothing => return,
                Received::Closed => ControlFlow::Break(Refusal::PeerGone),
                Received::Message(None, message, file) => self.on_last(&connection, message, file),
                Received::Message(Some(link), message, file) => {
                    self.on_link_message(&connection, link, message, file)
                }
            };
            if let ControlFlow::Break(refusal) = outcome {
                self.common.remove_connection(index);
                // Each link holds a reference.
                if Arc::strong_count(&connection) > 1 {
                    self.each(|engine| engine.on_disconnect(&connection, refusal));
                }
                return;
            }
        }
        // A socket that was full may have refused a wake-up.
        self.cells.iter().for_each(|cell| cell.waker.wake(Wake::REQUEST | Wake::RESPONSE));
    }

    /// Takes a message that is about no link, and so ends its connection.
    fn on_last(&self, connection: &Connection, message: Message, file: Option<OwnedFd>) -> Outcome {
        match (message, file.map(File::from)) {
            (Message::Declined(errno), _) => {
                return Outcome::Break(Refusal::LinkDeclined { errno });
            }
            // The kernel leaves out a descriptor for which there is no room.
            (Message::AdminRequest, None) => {
                self.decline(connection, None, &io::Error::from_raw_os_error(EMFILE));
            }
            (Message::AdminRequest, Some(_)) if self.common.hooks.get().is_none() => {
                _ = connection.send(None, &Message::Declined(ENOTSUP), &[]);
            }
            (Message::AdminRequest, Some(file)) => {
                self.common.observe(|hooks| hooks.on_admin_request(&file));
            }
            _ => {}
        }
        Outcome::Break(Refusal::PeerGone)
    }

    fn on_link_message(
        &self,
        connection: &Arc<Connection>,
        link: LinkId,
        message: Message,
        file: Option<OwnedFd>,
    ) -> Outcome {
        let is_requester = connection.callee().is_some();
        let engine = if is_requester { link.requester } else { link.responder };
        let Some(cell) = self.cells.get(usize::from(engine)) else {
            return Outcome::Break(Refusal::PeerGone);
        };
        match message {
            Message::Wake(reason) => cell.waker.wake(reason),
            _ if is_requester => {
                cell.engine.lock().on_responder_message(connection, link, message, file)
            }
            Message::Hello { member, identity } => {
                let place = EngineAddress { member, engine: link.requester };
                let file = file.ok_or(io::Error::from_raw_os_error(EMFILE));
                let admitted = file.and_then(|it| ShmRing::attach(&it.into())).map(|ring| {
                    let channel = Channel::new(connection.clone(), link, Some(identity));
                    cell.engine.lock().links.admit(ring, channel, place, &self.common);
                });
                match admitted {
                    // Requests may have been written before this.
                    Ok(()) => cell.waker.wake(Wake::REQUEST),
                    // With no link on it, the connection would only waste a scarce descriptor.
                    Err(error) if Arc::strong_count(connection) == 2 => {
                        self.decline(connection, None, &error);
                        return Outcome::Break(Refusal::PeerGone);
                    }
                    Err(error) => self.decline(connection, Some(link), &error),
                }
            }
            _ => cell.engine.lock().on_requester_message(connection, link, message, file),
        }
        Outcome::Continue(())
    }
}
