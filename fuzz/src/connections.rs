//! Three connection managers at two addresses, whose programs call in any order while datagrams
//! are lost, replayed, altered and made up.

#[path = "../../crates/cm/tests/connections/network.rs"]
mod network;

use crate::input::Input;
use bnxt_re::{Fabric, Mtu, QpNum, QpState, Transport};
use bnxt_re_cm::{
    Body, ConnParam, EventChannel, EventKind, Id, IdOption, Mad, Message, PortSpace, RejectReason,
};
use network::{Network, gid};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

/// The first two have managers.
const ADDRESSES: [&str; 3] = ["192.0.2.2", "192.0.2.3", "192.0.2.66"];
const SERVICES: [(PortSpace, Transport); 2] =
    [(PortSpace::Tcp, Transport::Rc), (PortSpace::Udp, Transport::Ud)];

struct Process {
    channel: EventChannel,
    ids: Vec<Id>,
    /// How far each id's events have taken it.
    progress: HashMap<Id, u8>,
}

impl Process {
    fn new(channel: EventChannel, port: u16) -> Self {
        let listen = |(space, transport)| {
            let id = channel.create(0, space, transport).unwrap();
            channel.bind(id, ([0; 4], port).into()).unwrap();
            channel.set(id, IdOption::Backlog(4)).unwrap();
            channel.listen(id).map(|()| id).unwrap()
        };
        Self { ids: SERVICES.map(listen).to_vec(), channel, progress: HashMap::new() }
    }

    fn read_events(&mut self) {
        while let Some(event) = self.channel.try_event().unwrap() {
            let rank = match event.kind {
                EventKind::Request(id, ..) => {
                    self.ids.push(id);
                    continue;
                }
                EventKind::AddressResolved => 1,
                EventKind::RouteResolved => 2,
                EventKind::Response(_) | EventKind::Established => 3,
                EventKind::Disconnected(_) => 4,
                _ => 5,
            };
            let before = self.progress.insert(event.id, rank);
            assert!(before < Some(rank), "{event:?} is repeated or out of order");
        }
    }

    fn call(&mut self, input: &mut Input) {
        let (space, transport) = input.pick(&SERVICES);
        let to =
            SocketAddr::new(input.pick(&ADDRESSES).parse().unwrap(), 1 + input.below(3) as u16);
        let id = self.channel.create(0, space, transport).unwrap();
        self.channel.resolve_address(id, None, to, Duration::ZERO).unwrap();
        self.channel.resolve_route(id, Duration::MAX).unwrap();
        self.channel.connect(id, &param(input)).unwrap();
        self.ids.push(id);
    }

    /// A call on one of its ids, most often the newest. It may be refused.
    fn act(&mut self, input: &mut Input) {
        self.read_events();
        let Some(&id) = self.ids.iter().rev().nth(input.below(4)) else { return };
        let channel = &self.channel;
        let _ = match input.below(8) {
            // The wrong one of these would reject the connection.
            0 | 1 if self.progress.contains_key(&id) => channel.establish(id),
            0 | 1 => channel.accept(id, 0, &param(input)),
            2 => channel.disconnect(id),
            3 => channel.reject(id, RejectReason::CONSUMER, b"no"),
            4 => channel.notify_established(id),
            5 => channel.qp_attributes(id, input.pick(&[QpState::Rtr, QpState::Rts])).map(drop),
            6 => channel.route(id).map(drop),
            _ => {
                self.ids.retain(|&other| other != id);
                channel.destroy(id).map(drop)
            }
        };
    }
}

fn param(input: &mut Input) -> ConnParam {
    ConnParam { qp: QpNum(input.mostly(2)), retry_count: input.mostly(7), ..ConnParam::default() }
}

/// Sends a changed copy of a recent datagram, or of its answer's outline.
fn forge(network: &Network, input: &mut Input) {
    let recent = network.state().sent.iter().rev().nth(input.below(8)).cloned();
    let Some((mut destination, mut mad)) = recent else { return };
    let own = [gid(ADDRESSES[0]), gid(ADDRESSES[1])];
    let mut source = if destination == own[0] { own[1] } else { own[0] };
    if input.any() {
        (source, destination, mad.from, mad.to) = (destination, source, mad.to, mad.from);
        mad.from = mad.from.max(input.any::<u8>().into());
    }
    mad.body = match input.below(10) {
        1 => Body::Mra(input.any()),
        2 => Body::Message(Message::Rep { param: param(input), psn: 0 }),
        3 => Body::Message(Message::Rtu),
        4 => Body::Message(Message::Dreq(param(input).qp)),
        5 => Body::Message(Message::Drep),
        6 | 7 => {
            let (_, transport) = input.pick(&SERVICES);
            Body::Message(Message::empty_rejection(
                transport,
                RejectReason(input.any::<u8>().into()),
            ))
        }
        _ => mad.body,
    };
    let mut bytes = mad.encode();
    for _ in 0..input.below(4) {
        bytes[input.below(Mad::BYTES)] ^= input.any::<u8>();
    }
    if input.rarely() {
        source = gid(input.pick(&ADDRESSES));
    }
    check_reading(&bytes);
    let length = if input.rarely() { input.below(Mad::BYTES) } else { Mad::BYTES };
    network.inject(source, destination, &bytes[..length]);
}

/// A process passes on what it has read, so writing that must lose nothing.
fn check_reading(bytes: &[u8]) {
    if let Some(mad) = Mad::decode(bytes).filter(|mad| !matches!(mad.body, Body::Unsupported(..))) {
        assert_eq!(Mad::decode(&mad.encode()), Some(mad));
    }
}

fn pass(network: &Network, processes: &mut [Process], time: Duration) {
    network.state().now += time;
    for _ in 0..2 {
        processes.iter_mut().for_each(Process::read_events);
    }
}

pub fn run(bytes: &[u8]) {
    check_reading(bytes);
    let input = &mut Input::new(bytes);
    let (network, shared) = (Network::new(input.any::<u8>().into()), Fabric::private().unwrap());
    let join = || network.join(&shared, ADDRESSES[1], Mtu::B1024, None);
    let mut processes = [(network.host(ADDRESSES[0]), 1), (join(), 1), (join(), 2)]
        .map(|(channel, port)| Process::new(channel, port));
    while input.goes_on() {
        let process = &mut processes[input.below(3)];
        match input.below(8) {
            0 => process.call(input),
            1..=3 => process.act(input),
            4 | 5 => forge(&network, input),
            6 => {
                let time = Duration::from_millis(input.pick(&[0, 10, 1100, 5000, 100_000]));
                pass(&network, &mut processes, time);
            }
            _ => network.state().fault_rate = input.pick(&[0.0, 0.3, 1.0]),
        }
    }
    // With every id gone, the repeats must end.
    for process in &mut processes {
        process.ids.drain(..).for_each(|id| _ = process.channel.destroy(id).unwrap());
    }
    (0..4).for_each(|_| pass(&network, &mut processes, Duration::from_secs(150)));
    network.state().sent.clear();
    pass(&network, &mut processes, Duration::from_secs(150));
    assert_eq!(network.state().sent, []);
}
