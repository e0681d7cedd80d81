//! `/dev/infiniband/rdma_cm`: translates librdmacm's `write()` commands for the connection manager.

mod abi;
mod caller;
mod options;
mod replies;

pub use abi::Address;

use super::nodes::{self, Node};
use crate::descriptors::internal::publish;
use crate::device::failure::errno;
use crate::device::{codes, delayed_acks, removal};
use crate::runtime::per_process::PerProcess;
use crate::runtime::system_call::{as_system_call, await_event};
use abi::{Header, IdCommand, command, event};
use bnxt_re::{Error, Fabric, Identity, QpNum, Transport};
use bnxt_re_cm::{
    Config, ConnParam, ConnectionManager, EventChannel, Id, IdOption, PortSpace, RejectReason,
    Uplink,
};
use bnxt_re_diag::{Diagnostics, check_port, is_port_down};
use bnxt_re_emulator::transport::roce::{Addresses, Capture, Interface, UdpHost};
use bnxt_re_emulator::{Journal, Outputs};
use bnxt_re_os::ReadyFlag;
use caller::ReplyTo;
use nix::errno::Errno;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use zerocopy::FromBytes;

/// `IBV_EVENT_COMM_EST` and `IBV_EVENT_PATH_MIG`.
const COMMUNICATION_ESTABLISHED: u32 = 4;
const PATH_MIGRATED: u32 = 6;

/// An uplink for each address. NICs that share one are all reached through the first.
fn uplinks(fabric: &Fabric) -> bnxt_re::Result<Vec<Uplink>> {
    let (mut uplinks, mut failure) = (Vec::new(), None);
    for (device, &address) in (0..).zip(Addresses::from_env()?.all()) {
        match Interface::with(address) {
            // A NIC that has lost its address must not take the others with it.
            Err(error @ Error::Invalid(_)) => failure = Some(error),
            _ => {
                let host = UdpHost::start(fabric, address)?;
                let (fabric, faults) = (fabric.clone(), Diagnostics::from_env()?.faults);
                let identity = Identity::here(device);
                let is_down_by_rule = Box::new(move || is_port_down(&faults, &fabric, identity));
                uplinks.push(Uplink::open(device, host, is_down_by_rule)?);
            }
        }
    }
    failure.filter(|_| uplinks.is_empty()).map_or(Ok(uplinks), Err)
}

static MANAGER: PerProcess<Arc<ConnectionManager>> = PerProcess::empty();

/// Tells this process's ids, if it has any, that a device has been removed.
pub fn remove_device(device: u8) {
    // After the DREQ, the peer would flush a send that has succeeded.
    delayed_acks::send_all();
    MANAGER.own().inspect(|manager| manager.remove_device(device));
}

fn manager() -> bnxt_re::Result<&'static Arc<ConnectionManager>> {
    MANAGER.own_or_make(|| {
        let fabric = crate::device::settings::fabric()?;
        let uplinks = uplinks(&fabric)?;
        let (check, outputs) = (Diagnostics::from_env()?.check, Outputs::from_env());
        let journal = Journal::new(Identity::here(0), &outputs)?;
        let capture = outputs.pcap.as_deref().map(Capture::join).transpose()?;
        let on_bind = Box::new(move |port| _ = check.then(|| check_port(port, &outputs)));
        let is_removed = |device| removal::removed().contains(&device);
        ConnectionManager::start(Config { fabric, uplinks, is_removed, journal, capture, on_bind })
    })
}

/// Opens an event channel.
pub fn open() -> Result<RawFd, Errno> {
    as_system_call(|| {
        let manager = manager().map_err(errno)?;
        let channel = EventChannel::with_flag(manager, ReadyFlag::new()?.map_descriptor(publish))?;
        let descriptor = channel.as_fd().as_raw_fd();
        let file = ChannelFile { channel: Some(channel), uses_programs_number: true.into() };
        nodes::attach(descriptor, Arc::new(file));
        Ok(descriptor)
    })
}

/// An open `rdma_cm` file. It costs one descriptor, as on Linux, unless the program duplicates that.
struct ChannelFile {
    /// It is `None` only during `drop`.
    channel: Option<EventChannel>,
    uses_programs_number: AtomicBool,
}

impl ChannelFile {
    fn channel(&self) -> Result<&EventChannel, Errno> {
        self.channel.as_ref().ok_or(Errno::EBADF)
    }
}

impl Drop for ChannelFile {
    fn drop(&mut self) {
        delayed_acks::send_all();
        as_system_call(|| self.channel = None);
    }
}

impl Node for ChannelFile {
    fn stop_using_number(&self, is_open: bool) {
        if let (true, Ok(channel)) = (self.uses_programs_number.swap(false, SeqCst), self.channel())
        {
            let duplicate = is_open.then(|| channel.as_fd().try_clone_to_owned().ok());
            channel.disown_descriptor(duplicate.flatten());
        }
    }

    fn write(&self, _descriptor: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
        let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| Errno::EINVAL)?;
        let body = rest.get(..header.length.into()).ok_or(Errno::EINVAL)?;
        let channel = self.channel()?;
        if matches!(header.command, command::DESTROY_ID | command::DISCONNECT) {
            // After the DREQ, the peer would flush a send that has succeeded.
            delayed_acks::send_all();
        }
        if header.command != command::GET_EVENT {
            return as_system_call(|| serve(channel, header, body)).map(|()| bytes.len());
        }
        let reply = ReplyTo::new(parse(body)?, header.reply_room)?;
        let wait = || channel.wait().and_then(|()| as_system_call(|| channel.notify()));
        let event = await_event(wait, || channel.try_event())?;
        as_system_call(|| reply.put(replies::event(event)));
        Ok(bytes.len())
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T, Errno> {
    T::read_from_prefix(body).map(|(command, _)| command).map_err(|_| Errno::EINVAL)
}

fn conn_param(param: abi::RawConnParam) -> Option<ConnParam> {
    (param.valid != 0).then(|| ConnParam {
        qp: QpNum(param.qp_num & 0xff_ffff),
        qkey: param.qkey,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry_count,
        srq: param.srq != 0,
        private_data: param.private_data[..param.private_data_len.into()].to_vec(),
    })
}

fn service(space: u16, qp_type: u8) -> Result<(PortSpace, Transport), Errno> {
    let space = PortSpace::from_code(space).ok_or(Errno::EINVAL)?;
    let transport = match space {
        PortSpace::Tcp => Transport::Rc,
        PortSpace::Udp | PortSpace::Ipoib => Transport::Ud,
        PortSpace::Ib => codes::transport(qp_type.into()).or(Err(Errno::EOPNOTSUPP))?,
    };
    Ok((space, transport))
}

fn serve(channel: &EventChannel, header: Header, body: &[u8]) -> Result<(), Errno> {
    let room = header.reply_room;
    match header.command {
        command::CREATE_ID => {
            let abi::CreateId { uid, reply, space, qp_type } = parse(body)?;
            let (reply, (space, transport)) =
                (ReplyTo::new(reply, room)?, service(space, qp_type)?);
            reply.put(channel.create(uid, space, transport)?.0);
        }
        command::DESTROY_ID => {
            let IdCommand { reply, id, .. } = parse(body)?;
            ReplyTo::new(reply, room)?.put(channel.destroy(Id(id))?);
        }
        command::MIGRATE_ID => {
            let IdCommand { reply, id, argument: from } = parse(body)?;
            nodes::find(from as RawFd).ok_or(Errno::ENOENT)?;
            let from = nodes::find_as::<ChannelFile>(from as RawFd).ok_or(Errno::EINVAL)?;
            ReplyTo::new(reply, room)?.put(from.channel()?.migrate(Id(id), channel)?);
        }
        command::QUERY_ROUTE => {
            let IdCommand { reply, id, .. } = parse(body)?;
            // An older librdmacm has no room for the index, and finds the device by its GUID.
            match (ReplyTo::new(reply, room), ReplyTo::new(reply, room)?) {
                (Ok(long), _) => long.put(replies::indexed_route(channel.route(Id(id))?)),
                (_, short) => short.put(replies::route(channel.route(Id(id))?)),
            }
        }
        command::INIT_QP_ATTR => {
            let IdCommand { reply, id, argument: qp_state } = parse(body)?;
            let state = codes::state(qp_state).or(Err(Errno::EINVAL))?;
            ReplyTo::new(reply, room)?.put(replies::qp(&channel.qp_attributes(Id(id), state)?));
        }
        command::BIND_IP => {
            let abi::BindIp { address, id, .. } = parse(body)?;
            channel.bind(Id(id), address.decode()?.ok_or(Errno::EINVAL)?)?;
        }
        command::RESOLVE_IP => {
            let abi::ResolveIp { source, destination, id, millis } = parse(body)?;
            let destination = destination.decode()?.ok_or(Errno::EINVAL)?;
            let timeout = Duration::from_millis(millis.into());
            channel.resolve_address(Id(id), source.decode()?, destination, timeout)?;
        }
        command::RESOLVE_ROUTE => {
            let [id, millis]: [u32; 2] = parse(body)?;
            channel.resolve_route(Id(id), Duration::from_millis(millis.into()))?;
        }
        command::LISTEN => {
            let [id, backlog] = parse(body)?;
            channel.set(Id(id), IdOption::Backlog(backlog))?;
            channel.listen(Id(id))?;
        }
        command::DISCONNECT => channel.disconnect(Id(parse(body)?))?,
        command::CONNECT => {
            let abi::Connect { param, id } = parse(body)?;
            channel.connect(Id(id), &conn_param(param).ok_or(Errno::EINVAL)?)?;
        }
        command::ACCEPT => {
            let abi::Accept { uid, param, id } = parse(body)?;
            match conn_param(param) {
                Some(conn_param) => channel.accept(Id(id), uid, &conn_param)?,
                None => channel.establish(Id(id))?,
            }
        }
        command::REJECT => {
            let abi::Reject { id, length, reason, private_data, .. } = parse(body)?;
            let reason = match reason {
                0 | 28 => RejectReason::CONSUMER,
                35 => RejectReason::VENDOR_OPTION,
                _ => return Err(Errno::EINVAL),
            };
            channel.reject(Id(id), reason, &private_data[..length.into()])?;
        }
        command::NOTIFY => match parse(body)? {
            abi::Notify { id, event: COMMUNICATION_ESTABLISHED } => {
                channel.notify_established(Id(id))?;
            }
            abi::Notify { id, event: PATH_MIGRATED } => channel.notify_migrated(Id(id))?,
            _ => return Err(Errno::EINVAL),
        },
        command::SET_OPTION => {
            let option: abi::SetOption = parse(body)?;
            channel.set(Id(option.id), options::setting(option)?)?;
        }
        command::WRITE_CM_EVENT => {
            let abi::WriteEvent { id, event: code, status, argument, .. } = parse(body)?;
            if !matches!(code, event::USER | event::INTERNAL) {
                return Err(Errno::EINVAL);
            }
            channel.post(Id(id), code, status, argument)?;
        }
        command::JOIN_IP_MCAST => {
            let abi::JoinIp { group, id, .. } = parse(body)?;
            group.decode()?.ok_or(Errno::EINVAL)?;
            channel.join_multicast(Id(id))?;
        }
        command::LEAVE_MCAST => return Err(Errno::ENOENT),
        command::GET_OPTION => return Err(Errno::ENOSYS),
        command::FIRST_UNKNOWN.. => return Err(Errno::EINVAL),
        // The commands that were added for AF_IB. If they fail, librdmacm uses only those above.
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}
