//! Connections between hosts, on virtual time.

use crate::network::{Network, gid};
use crate::*;
use bnxt_re::{Mtu, QpState};
use bnxt_re_emulator::transport::roce::Capture;

pub const CLIENT: &str = "192.0.2.2";
pub const SERVER: &str = "192.0.2.3";
pub const REMOTE: &str = "192.0.2.3:7174";
const TICK: Duration = Duration::from_millis(100);

/// Advances the time, and returns the events of `channels`. The managers of the `busy` channels run
/// too, but their events stay unread.
pub fn pass<const N: usize>(
    network: &Network,
    seconds: f32,
    channels: [&EventChannel; N],
    busy: &[&EventChannel],
) -> [Vec<EventKind>; N] {
    let mut events = [const { Vec::new() }; N];
    for _ in 0..(seconds / TICK.as_secs_f32()).ceil() as u32 {
        network.state().now += TICK;
        for (channel, events) in channels.iter().zip(&mut events) {
            events.extend(std::iter::from_fn(|| channel.try_event().unwrap()).map(|it| it.kind));
        }
        busy.iter().for_each(|channel| _ = channel.destroy(channel.id(PortSpace::Tcp)));
    }
    events
}

/// The next event of a channel, while the managers of the others run with their events unread.
#[track_caller]
pub fn next(network: &Network, channel: &EventChannel, others: &[&EventChannel]) -> EventKind {
    for _ in 0..1000 {
        if let Some(event) = channel.try_event().unwrap() {
            return event.kind;
        }
        pass(network, 0.1, [], others);
    }
    panic!("no event came")
}

#[track_caller]
pub fn request(network: &Network, server: &EventChannel, others: &[&EventChannel]) -> Id {
    match next(network, server, others) {
        EventKind::Request(id, ..) => id,
        other => panic!("{other:?} is not a request"),
    }
}

/// Connects to an address at which `server` listens. Returns the client's id and the server's.
pub fn connect(
    network: &Network,
    [client, server]: [&EventChannel; 2],
    address: &str,
    all: &[&EventChannel],
) -> (Id, Id) {
    connect_qps(network, [client, server], [new_qp(), new_qp()], address, all)
}

/// The same, for the client's QP and the server's.
pub fn connect_qps(
    network: &Network,
    [client, server]: [&EventChannel; 2],
    [near, far]: [u32; 2],
    address: &str,
    all: &[&EventChannel],
) -> (Id, Id) {
    let active = client.resolved(PortSpace::Tcp, address);
    client.connect(active, &param(near, b"")).unwrap();
    let passive = request(network, server, all);
    server.accept(passive, ACCEPTED, &param(far, b"welcome")).unwrap();
    assert_eq!(
        next(network, client, all),
        EventKind::Response(param(far, &padded(b"welcome", 196)))
    );
    client.establish(active).unwrap();
    assert_eq!(next(network, server, all), EventKind::Established);
    (active, passive)
}

pub fn two_hosts(seed: u64) -> (Network, EventChannel, EventChannel) {
    let network = Network::new(seed);
    let (client, server) = (network.host(CLIENT), network.host(SERVER));
    server.listener(PortSpace::Tcp, "0.0.0.0:7174");
    (network, client, server)
}

#[test]
fn each_side_gets_a_path_to_the_other_with_the_active_sides_mtu() {
    for (near, far, address) in
        [(CLIENT, SERVER, REMOTE), ("2001:db8::2", "2001:db8::3", "[2001:db8::3]:7174")]
    {
        let (network, fabric) = (Network::new(0), Fabric::private().unwrap());
        let client = network.host(near);
        let server = network.join(&fabric, far, Mtu::B4096, None);
        server.listener(PortSpace::Tcp, address);
        let (active, passive) = connect_qps(&network, [&client, &server], [70, 80], address, &[]);
        let sides = [(&client, active, far, 80), (&server, passive, near, 70)];
        let psns = sides.map(|(channel, id, other, qp)| {
            let [ready, sending] =
                [QpState::Rtr, QpState::Rts].map(|to| channel.qp_attributes(id, to).unwrap());
            let path = ready.path.unwrap();
            assert_eq!((path.gid, path.emulated_source()), (gid(other), 3));
            assert_eq!((ready.path_mtu, ready.dest_qp), (Some(Mtu::B1024), Some(QpNum(qp))));
            (ready.rq_psn, sending.sq_psn)
        });
        assert_eq!(psns[0], (psns[1].1, psns[1].0));
        let (here, there) = (client.route(active).unwrap(), server.route(passive).unwrap());
        assert_eq!((here.source, here.destination), (there.destination, there.source));
        assert_eq!((here.gid, there.gid), (Some(gid(near)), Some(gid(far))));

        client.listener(PortSpace::Tcp, "[::]:9");
        server.connect_to(&SocketAddr::new(near.parse().unwrap(), 9).to_string());
        assert_eq!(next(&network, &server, &[&client]), rejected(RejectReason::INVALID_MTU));
    }
}

#[test]
fn only_the_devices_address_reaches_other_hosts() {
    let client = Network::new(0).host(CLIENT);
    for (source, destination) in [
        (None, "[2001:db8::3]:1"),
        (None, "224.0.0.1:1"),
        (None, "255.255.255.255:1"),
        (Some("127.0.0.1:0"), REMOTE),
    ] {
        client
            .resolve_address(client.id(PortSpace::Tcp), source.map(at), at(destination), DEADLINE)
            .unwrap();
        assert_eq!(client.next().kind, EventKind::AddressError(Errno::EHOSTUNREACH));
    }
}

#[test]
fn every_event_comes_once_and_in_order_under_loss_duplicates_and_delays() {
    for seed in 0..200 {
        println!("seed {seed}");
        let (network, client, server) = two_hosts(seed);
        network.state().fault_rate = 0.2;
        let both = [&client, &server];
        let (active, passive) = connect(&network, both, REMOTE, &both);

        let refused = client.connect_to(REMOTE);
        let unwanted = request(&network, &server, &both);
        server.reject(unwanted, RejectReason::CONSUMER, b"busy").unwrap();
        server.destroy(unwanted).unwrap();
        let busy = EventKind::Rejected(RejectReason::CONSUMER, padded(b"busy", 148));
        assert_eq!(next(&network, &client, &both), busy);
        client.destroy(refused).unwrap();

        server.listener(PortSpace::Udp, REMOTE);
        client.connect(client.resolved(PortSpace::Udp, REMOTE), &param(0, b"")).unwrap();
        server.accept(request(&network, &server, &both), ACCEPTED, &param(90, b"")).unwrap();
        let EventKind::ServiceFound(found, path) = next(&network, &client, &both) else { panic!() };
        assert_eq!((found.qp, found.qkey, path.gid), (QpNum(90), UDP_QKEY, gid(SERVER)));

        // The DREQ is retransmitted even though its id has gone.
        client.destroy(active).unwrap();
        assert_eq!(next(&network, &server, &both), EventKind::Disconnected(None));
        server.disconnect(passive).unwrap();
        assert_eq!(pass(&network, 6.0, both, &[]), [vec![], vec![EventKind::TimewaitExit]]);
    }
}

#[test]
fn a_silent_host_is_asked_16_times_and_then_unreachable() {
    let (network, client, server) = two_hosts(0);
    client.connect_to("192.0.2.9:1");
    assert_eq!(pass(&network, 17.0, [&client], &[]), [[]]);
    assert_eq!(pass(&network, 1.0, [&client], &[]), [[EventKind::TimedOut]]);
    let sent = std::mem::take(&mut network.state().sent);
    let is_request = |mad: &Mad| matches!(mad.body, Body::Message(Message::Req(_)));
    assert_eq!(sent.iter().filter(|(_, mad)| is_request(mad)).count(), 16);

    client.connect_to(REMOTE);
    let passive = request(&network, &server, &[]);
    network.state().losses = usize::MAX;
    server.accept(passive, ACCEPTED, &param(80, b"")).unwrap();
    assert_eq!(pass(&network, 18.0, [&server], &[]), [[EventKind::TimedOut]]);
}

#[test]
fn a_program_may_take_minutes_to_answer() {
    let (network, client, server) = two_hosts(0);
    let both = [&client, &server];
    let (active, passive) = (client.connect_to(REMOTE), request(&network, &server, &[]));
    assert_eq!(pass(&network, 150.0, both, &[]), [[], []]);
    server.accept(passive, ACCEPTED, &param(80, b"")).unwrap();
    assert!(matches!(next(&network, &client, &both), EventKind::Response(_)));
    assert_eq!(pass(&network, 150.0, both, &[]), [[], []]);
    client.establish(active).unwrap();
    assert_eq!(next(&network, &server, &both), EventKind::Established);
}

#[test]
fn a_lost_rtu_is_made_up_for() {
    let (network, client, server) = two_hosts(0);
    let unconfirmed = || {
        let (active, passive) = (client.connect_to(REMOTE), request(&network, &server, &[]));
        server.accept(passive, ACCEPTED, &param(80, b"")).unwrap();
        assert!(matches!(next(&network, &client, &[]), EventKind::Response(_)));
        network.state().losses = 1;
        client.establish(active).unwrap();
        (active, passive)
    };
    unconfirmed();
    assert_eq!(pass(&network, 1.5, [&server], &[&client]), [[EventKind::Established]]);

    client.destroy(unconfirmed().0).unwrap();
    let brief = [EventKind::Established, EventKind::Disconnected(None)];
    assert_eq!(pass(&network, 0.1, [&server], &[]), [brief]);

    let (_, passive) = unconfirmed();
    server.notify_established(passive).unwrap();
    assert_eq!(pass(&network, 30.0, [&server], &[]), [[EventKind::Established]]);
    server.disconnect(passive).unwrap();
    assert_eq!(next(&network, &client, &[]), EventKind::Disconnected(None));
}

#[test]
fn an_unbound_port_rejects_and_a_request_may_be_withdrawn() {
    let (network, client, server) = two_hosts(0);
    client.connect_to("192.0.2.3:1");
    assert_eq!(next(&network, &client, &[&server]), rejected(RejectReason::INVALID_SERVICE_ID));
    let (active, passive) = (client.connect_to(REMOTE), request(&network, &server, &[]));
    client.destroy(active).unwrap();
    assert_eq!(server.accept(passive, ACCEPTED, &param(80, b"")), Err(Errno::EINVAL));
}

#[test]
fn processes_share_an_address_and_outlive_each_other() {
    for seed in 0..20 {
        println!("seed {seed}");
        let (network, fabric) = (Network::new(seed), Fabric::private().unwrap());
        let [first, second, third] =
            [(); 3].map(|()| network.join(&fabric, SERVER, Mtu::B1024, None));
        let client = network.host(CLIENT);
        network.state().fault_rate = 0.1;
        let listener = first.listener(PortSpace::Tcp, REMOTE);
        second.listener(PortSpace::Tcp, "0.0.0.0:2");
        client.listener(PortSpace::Tcp, "0.0.0.0:3");
        let all = [&client, &first, &second, &third];
        let (active, _) = connect(&network, [&client, &first], REMOTE, &all);
        first.destroy(listener).unwrap();
        connect(&network, [&client, &second], "192.0.2.3:2", &all);
        connect(&network, [&third, &client], "192.0.2.2:3", &all);

        drop(third);
        let all = [&client, &first, &second];
        network.state().fault_rate = 0.0;
        pass(&network, 3.0, [&client], &all);
        client.destroy(active).unwrap();
        assert_eq!(next(&network, &first, &all), EventKind::Disconnected(None));
        connect(&network, [&client, &second], "192.0.2.3:2", &all);

        let sent = network.state().sent.len();
        for address in ["192.0.2.3:2", "127.0.0.1:2"] {
            let (active, _) = connect(&network, [&first, &second], address, &[]);
            assert_eq!(first.route(active).unwrap().path.unwrap().gid, gid(SERVER));
        }
        assert_eq!(network.state().sent.len(), sent, "one fabric's processes send no packets");
    }
}

#[test]
fn a_capture_has_the_messages_between_hosts_and_within_one() {
    let (network, _, server) = two_hosts(0);
    let (fabric, file) = (Fabric::private().unwrap(), tempfile::NamedTempFile::new().unwrap());
    Capture::create(file.path()).unwrap();
    let client = network.join(&fabric, CLIENT, Mtu::B1024, Some(file.path()));
    connect(&network, [&client, &server], REMOTE, &[]);
    let neighbour = EventChannel::open(&start(&fabric, Vec::new(), Some(file.path()))).unwrap();
    neighbour.listener(PortSpace::Tcp, SERVICE);
    connect(&network, [&client, &neighbour], SERVICE, &[]);

    const MAD_AT: usize = 16 + 14 + 20 + 8 + 12 + 8;
    let bytes = std::fs::read(file.path()).unwrap();
    let attributes: Vec<_> =
        bytes[24..].chunks(MAD_AT + 256 + 4).map(|it| it[MAD_AT + 17]).collect();
    assert_eq!(attributes, [0x10, 0x13, 0x14].repeat(2));
}

#[test]
fn junk_for_qp_1_does_not_fill_a_capture() {
    let (network, fabric) = (Network::new(0), Fabric::private().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    Capture::create(file.path()).unwrap();
    let (client, server) =
        (network.host(CLIENT), network.join(&fabric, SERVER, Mtu::B1024, Some(file.path())));
    server.listener(PortSpace::Tcp, REMOTE);
    for _ in 0..Capture::MAX_STRAY_BYTES / 2048 {
        network.inject(gid(CLIENT), gid(SERVER), &[0; 4096]);
        assert_eq!(pass(&network, 0.1, [&server], &[]), [[]]);
    }
    let size = || file.path().metadata().unwrap().len() as usize;
    let before = size();
    assert!((Capture::MAX_STRAY_BYTES * 9 / 10..=Capture::MAX_STRAY_BYTES).contains(&before));
    connect(&network, [&client, &server], REMOTE, &[]);
    assert_eq!((size() - before) / Mad::BYTES, 3);
}
