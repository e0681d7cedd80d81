//! Configures the interfaces of one network namespace, through rtnetlink.

use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer,
    NetlinkMessage,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InetDevConf, LinkAttribute, LinkFlags,
    LinkHeader, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpf, TcFilterBpfOption, TcHandle, TcMessage, TcOption,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::libc;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, SocketFlags, SocketType};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};

const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// A socket to the namespace that the process was in when it opened the socket.
pub struct Netlink(File);

/// A socket that becomes readable when an interface changes, in the namespace where it was opened.
pub struct LinkMonitor(File);

impl LinkMonitor {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        Ok(Self(socket.into()))
    }

    /// Discards the notifications so far.
    pub fn clear(&self) {
        while (&self.0).read(&mut [0]).is_ok() {}
    }
}

impl AsFd for LinkMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A message about the interface with this index.
pub fn link(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes);
    message
}

/// Treats one error as success.
pub fn allow(errno: i32, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (net::AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?.into()))
    }

    /// Sends a request that has one reply, and returns the start of the reply's payload.
    fn exchange(&self, request: Message, flags: u16) -> io::Result<Vec<u8>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        (&self.0).write_all(&bytes)?;
        let mut bytes = vec![0; 16 << 10];
        let length = (&self.0).read(&mut bytes)?;
        let reply = NetlinkBuffer::new_checked(&bytes[..length]).map_err(io::Error::other)?;
        match reply.payload().first_chunk().map(|&code| i32::from_ne_bytes(code)) {
            Some(code @ ..0) if reply.message_type() == NLMSG_ERROR => {
                Err(io::Error::from_raw_os_error(-code))
            }
            _ => Ok(reply.payload().into()),
        }
    }

    fn change(&self, request: Message, flags: u16) -> io::Result<()> {
        self.exchange(request, NLM_F_ACK | flags).map(drop)
    }

    pub fn add_link(&self, link: LinkMessage) -> io::Result<()> {
        self.change(Message::NewLink(link), CREATE)
    }

    pub fn delete_link(&self, index: u32) -> io::Result<()> {
        self.change(Message::DelLink(link(index, Vec::new())), 0)
    }

    pub fn flags(&self, index: u32) -> io::Result<LinkFlags> {
        let reply = self.exchange(Message::GetLink(link(index, Vec::new())), 0)?;
        Ok(LinkHeader::parse(&reply).map_err(io::Error::other)?.flags)
    }

    pub fn set_up(&self, index: u32, is_up: bool) -> io::Result<()> {
        let mut message = link(index, Vec::new());
        message.header.change_mask = LinkFlags::Up;
        message.header.flags.set(LinkFlags::Up, is_up);
        self.change(Message::SetLink(message), 0)
    }

    /// Gives an interface no IPv6 link-local address, whose announcements would reach every host.
    pub fn disable_link_local(&self, index: u32) -> io::Result<()> {
        let mode = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let message = link(index, vec![LinkAttribute::AfSpecUnspec(vec![mode])]);
        allow(libc::EAFNOSUPPORT, self.change(Message::SetLink(message), 0))
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let mut message = AddressMessage::default();
        let header = &mut message.header;
        (header.family, header.index, header.prefix_len) = (AddressFamily::Inet, index, prefix);
        let broadcast = Ipv4Addr::from_bits(address.to_bits() | u32::MAX >> prefix);
        message.attributes =
            vec![AddressAttribute::Local(address.into()), AddressAttribute::Broadcast(broadcast)];
        self.change(Message::NewAddress(message), CREATE)
    }

    /// Forwards the IPv4 packets that arrive on an interface.
    pub fn enable_forwarding(&self, index: u32) -> io::Result<()> {
        let mut settings = InetDevConf::default();
        settings.forwarding = 1;
        let settings = AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(settings)]);
        let message = link(index, vec![LinkAttribute::AfSpecUnspec(vec![settings])]);
        self.change(Message::SetLink(message), 0)
    }

    /// Adds a route through an interface, to the network that has `address`.
    pub fn add_route(
        &self,
        table: u8,
        (address, prefix): (Ipv4Addr, u8),
        index: u32,
        gateway: Option<Ipv4Addr>,
    ) -> io::Result<()> {
        let mut message = RouteMessage::default();
        let header = &mut message.header;
        (header.address_family, header.table) = (AddressFamily::Inet, table);
        (header.kind, header.protocol) = (RouteType::Unicast, RouteProtocol::Static);
        header.scope = if gateway.is_some() { RouteScope::Universe } else { RouteScope::Link };
        header.destination_prefix_length = prefix;
        let network = Ipv4Addr::from_bits(address.to_bits() & !(u32::MAX >> prefix));
        message.attributes = vec![
            RouteAttribute::Destination(RouteAddress::Inet(network)),
            RouteAttribute::Oif(index),
        ];
        message.attributes.extend(gateway.map(RouteAddress::Inet).map(RouteAttribute::Gateway));
        self.change(Message::NewRoute(message), CREATE)
    }

    /// Looks in `table`, before the main one, for the routes of packets from `source`.
    pub fn add_source_rule(&self, source: Ipv4Addr, table: u8) -> io::Result<()> {
        let mut message = RuleMessage::default();
        let header = &mut message.header;
        (header.family, header.src_len) = (AddressFamily::Inet, Ipv4Addr::BITS as u8);
        (header.action, header.table) = (RuleAction::ToTable, table);
        message.attributes = vec![RuleAttribute::Source(source.into())];
        self.change(Message::NewRule(message), CREATE)
    }

    pub fn add_permanent_neighbour(
        &self,
        index: u32,
        ip: Ipv4Addr,
        mac: Vec<u8>,
    ) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        let header = &mut message.header;
        (header.family, header.ifindex) = (AddressFamily::Inet, index);
        header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)),
            NeighbourAttribute::LinkLayerAddress(mac),
        ];
        self.change(Message::NewNeighbour(message), CREATE)
    }

    /// Drops the frames that leave an interface if their source MAC address ends with `source`, or their
    /// source IP address differs from it only in the third byte, as those that the router forwards do.
    /// `id` names the filter among the interface's, and is not 0.
    pub fn add_drop_filter(&self, index: u32, id: u16, source: [u8; 4]) -> io::Result<()> {
        let mut qdisc = TcMessage::with_index(index as i32);
        qdisc.header.parent = TcHandle::CLSACT;
        qdisc.header.handle = TcHandle { major: TcHandle::CLSACT.major, minor: 0 };
        qdisc.attributes = vec![TcAttribute::Kind("clsact".into())];
        allow(libc::EEXIST, self.change(Message::NewQueueDiscipline(qdisc), CREATE))?;
        let mut filter = egress_filter(index, id);
        filter.attributes = vec![
            TcAttribute::Kind(TcFilterBpf::KIND.into()),
            TcAttribute::Options(drop_program(source).map(TcOption::Bpf).into()),
        ];
        self.change(Message::NewTrafficFilter(filter), CREATE)
    }

    pub fn delete_filter(&self, index: u32, id: u16) -> io::Result<()> {
        self.change(Message::DelTrafficFilter(egress_filter(index, id)), 0)
    }
}

fn egress_filter(index: u32, priority: u16) -> TcMessage {
    let mut filter = TcMessage::with_index(index as i32);
    filter.header.parent = TcHandle { minor: TcHandle::MIN_EGRESS, ..TcHandle::CLSACT };
    filter.header.info = u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    filter
}

/// A classic BPF program, which unlike eBPF needs no privilege on the machine.
fn drop_program(source: [u8; 4]) -> [TcFilterBpfOption; 3] {
    const TCA_BPF_OPS_LEN: u16 = 4;
    const TCA_BPF_OPS: u16 = 5;
    const TC_ACT_UNSPEC: u32 = u32::MAX;
    const TC_ACT_SHOT: u32 = 2;
    const END_OF_SOURCE_MAC: u32 = 8;
    const ETHER_TYPE: u32 = 12;
    const SOURCE_IP: u32 = 26;
    const ANY_SWITCH: u32 = 0xffff_00ff;
    // `skips` counts the instructions to skip if a test is true, and if it is false.
    let instruction = |code: u32, skips: [u8; 2], operand: u32| {
        [&(code as u16).to_ne_bytes()[..], &skips, &operand.to_ne_bytes()].concat()
    };
    let load = |size, offset| instruction(libc::BPF_LD | size | libc::BPF_ABS, [0, 0], offset);
    let equals = |value, skips| instruction(libc::BPF_JMP | libc::BPF_JEQ, skips, value);
    let source = u32::from_be_bytes(source);
    let program = [
        load(libc::BPF_W, END_OF_SOURCE_MAC),
        equals(source, [5, 0]),
        load(libc::BPF_H, ETHER_TYPE),
        equals(libc::ETH_P_IP as u32, [0, 4]),
        load(libc::BPF_W, SOURCE_IP),
        instruction(libc::BPF_ALU | libc::BPF_AND, [0, 0], ANY_SWITCH),
        equals(source & ANY_SWITCH, [0, 1]),
        instruction(libc::BPF_RET, [0, 0], TC_ACT_SHOT),
        instruction(libc::BPF_RET, [0, 0], TC_ACT_UNSPEC),
    ];
    let length = (program.len() as u16).to_ne_bytes();
    [
        TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_OPS_LEN, length.into())),
        TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_OPS, program.concat())),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ]
}
