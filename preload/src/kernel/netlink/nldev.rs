//! Dispatches the commands of Linux's `nldev.c`, and frames their replies.

use super::abi::{Attribute as A, COMMAND_MASK, Command, NLDEV};
use super::attributes::{Attributes, Request};
use super::devices;
use super::resources::{Inventory, Kind};
use crate::device::removal;
use bnxt_re_diag::{AdminClient, Capability};
use netlink_packet_core::{
    DefaultMessage, DoneMessage, Emitable, ErrorMessage, NLM_F_ACK, NLM_F_CAPPED, NLM_F_DUMP,
    NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use nix::errno::Errno;
use nix::libc::NLMSG_MIN_TYPE;

/// A longer request is not echoed in its error, so the error fits any reader's buffer.
const MAX_ECHOED_BYTES: usize = 2048;

/// The kernel's end of one socket.
#[derive(Default)]
pub struct Nldev {
    admin: AdminClient,
}

/// The commands that need `CAP_NET_ADMIN`, and how each fails for a caller that has it.
fn administration(command: Command) -> Option<Errno> {
    use Command as C;
    match command {
        // No driver supports `rdma link add`, no counter is bound, and there is no raw context.
        C::NEWLINK | C::DELLINK | C::STAT_DEL => Some(Errno::EINVAL),
        C::RES_QP_GET_RAW | C::RES_CQ_GET_RAW | C::RES_MR_GET_RAW | C::RES_SRQ_GET_RAW => {
            Some(Errno::EINVAL)
        }
        C::SET | C::SYS_SET | C::STAT_SET | C::NEWDEV | C::DELDEV => Some(Errno::EOPNOTSUPP),
        _ => None,
    }
}

/// The kind of object whose statistics a request asks for.
fn counted_kind(request: &Request<'_>) -> Result<Kind, Errno> {
    match request.number(A::STAT_RES)?.try_into().map(A) {
        Ok(A::RES_QP) => Ok(Kind::Qp),
        Ok(A::RES_MR) => Ok(Kind::Mr),
        _ => Err(Errno::EINVAL),
    }
}

impl Nldev {
    /// Serves a datagram from the socket with this port id, and returns the replies.
    pub fn serve(&mut self, mut datagram: &[u8], port_id: u32) -> Vec<Vec<u8>> {
        let mut replies = Vec::new();
        while let Ok(message) = NetlinkBuffer::new(datagram) {
            let (whole, sequence) =
                (&datagram[..message.length() as usize], message.sequence_number());
            for (flags, payload) in self.answer(&message, whole) {
                let reply =
                    NetlinkMessage::new(NetlinkHeader::new(flags, sequence, port_id), payload);
                let mut bytes = Vec::new();
                reply.emit(&mut bytes).expect("a reply is short and has no extended ACK");
                bytes.resize(bytes.len().next_multiple_of(4), 0);
                replies.push(bytes);
            }
            datagram = datagram.get(whole.len().next_multiple_of(4)..).unwrap_or_default();
        }
        replies
    }

    /// The flags and payload of each reply to a message.
    fn answer(
        &mut self,
        message: &NetlinkBuffer<&[u8]>,
        whole: &[u8],
    ) -> Vec<(u16, NetlinkPayload<DefaultMessage>)> {
        let (kind, flags) = (message.message_type(), message.flags());
        let command = Command(kind & COMMAND_MASK);
        let payload = |command: Command, attributes: Attributes| {
            NetlinkPayload::from(DefaultMessage::new(NLDEV | command.0, attributes.0))
        };
        let request = || Request::parse(message.payload());
        let outcome = if flags & NLM_F_REQUEST == 0 || i32::from(kind) < NLMSG_MIN_TYPE {
            Ok(None)
        } else if kind & !COMMAND_MASK != NLDEV {
            Err(Errno::EINVAL)
        } else if let Some(error) = administration(command) {
            Err(if Capability::NetAdmin.is_held() { error } else { Errno::EPERM })
        } else if flags & NLM_F_DUMP == 0 {
            // Linux answers a request for one port as if it had been for a device.
            let answered = if command == Command::PORT_GET { Command::GET } else { command };
            request().and_then(|it| self.get(command, &it)).map(|it| Some(payload(answered, it)))
        } else if let Some(dumped) = self.dump(command, request()) {
            // A dump is never acknowledged: its last message has the outcome.
            let code = dumped.as_ref().map_or_else(|&error| -(error as i32), |_| 0);
            let parts = dumped.into_iter().flatten().map(|part| payload(command, part));
            let done = NetlinkPayload::Done(DoneMessage::new(code));
            return parts.chain([done]).map(|part| (NLM_F_MULTIPART, part)).collect();
        } else {
            Err(Errno::EINVAL)
        };
        let code = outcome.as_ref().map_or_else(|&error| -(error as i32), |_| 0);
        let acknowledgement = (code != 0 || flags & NLM_F_ACK != 0).then(|| {
            let (flags, echo) = match code == 0 || whole.len() > MAX_ECHOED_BYTES {
                true => (NLM_F_CAPPED, &whole[..NetlinkHeader::LEN]),
                false => (0, whole),
            };
            (flags, NetlinkPayload::Error(ErrorMessage::new(code, echo.into(), Vec::new())))
        });
        outcome.ok().flatten().map(|reply| (0, reply)).into_iter().chain(acknowledgement).collect()
    }

    fn inventory(&mut self, device: usize, kinds: &[Kind]) -> Result<Inventory, Errno> {
        Inventory::take(device, kinds, &mut self.admin)
    }

    fn get(&mut self, command: Command, request: &Request<'_>) -> Result<Attributes, Errno> {
        match command {
            Command::GET => request.device().map(devices::device),
            Command::PORT_GET => request.device_with_port().map(devices::port),
            Command::SYS_GET => Ok(devices::system()),
            Command::GET_CHARDEV => devices::device_file(request),
            Command::RES_GET => Ok(self.inventory(request.device()?, &Kind::ALL)?.summary()),
            Command::STAT_GET_STATUS => request.device_with_port().map(devices::counter_names),
            Command::STAT_GET if !request.has(A::STAT_RES) => {
                devices::counters(request.device_with_port()?)
            }
            Command::STAT_GET => match counted_kind(request)? {
                // The driver binds no counter to a QP, so the mode is always "none".
                Kind::Qp => match request.device_with_port()? {
                    _ if request.has(A::STAT_COUNTER_ID) => Err(Errno::ENOENT),
                    _ if !request.has(A::STAT_MODE) => Err(Errno::EINVAL),
                    device => Ok(Attributes::of_port(device).put(A::STAT_MODE, 0_u32)),
                },
                kind => self.inventory(request.device()?, &[kind])?.one(kind, request),
            },
            _ => {
                let kind = Kind::of_command(command).ok_or(Errno::EINVAL)?;
                self.inventory(request.device()?, &[kind])?.one(kind, request)
            }
        }
    }

    /// Returns `None` for a command that does not support `NLM_F_DUMP`.
    fn dump(
        &mut self,
        command: Command,
        request: Result<Request<'_>, Errno>,
    ) -> Option<Result<Vec<Attributes>, Errno>> {
        let all = removal::present();
        Some(match command {
            Command::GET => Ok(all.map(devices::device).collect()),
            Command::PORT_GET => request.and_then(|it| Ok(vec![devices::port(it.device()?)])),
            Command::RES_GET => {
                all.map(|device| Ok(self.inventory(device, &Kind::ALL)?.summary())).collect()
            }
            Command::STAT_GET => request.and_then(|it| match (counted_kind(&it)?, it.device()?) {
                (Kind::Qp, _) => it.names_port().map(|_| Vec::new()),
                (kind, device) => self.inventory(device, &[kind])?.all(kind, &it),
            }),
            _ => {
                let kind = Kind::of_command(command)?;
                request.and_then(|it| self.inventory(it.device()?, &[kind])?.all(kind, &it))
            }
        })
    }
}
