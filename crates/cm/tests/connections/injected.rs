//! MADs that the test builds: Linux's, invalid ones, and floods.

use crate::formats::{frame, rpings_request};
use crate::hosts::*;
use crate::network::{Network, gid};
use crate::*;

const THIRD_HOST: &str = "192.0.2.66";

fn send(network: &Network, source: &str, mad: &Mad) {
    network.inject(gid(source), gid(SERVER), &mad.encode());
}

fn answers(network: &Network) -> Vec<Mad> {
    network.state().sent.drain(..).map(|(_, mad)| mad).collect()
}

fn request_from(address: &str, from: u32) -> Mad {
    let source = SocketAddr::new(address.parse().unwrap(), 1);
    let body = Body::Message(Message::Req(ConnectRequest { source, ..rpings_request() }));
    Mad { from, body, ..Mad::decode(&frame(34)).unwrap() }
}

fn lone_server(backlog: u32) -> (Network, EventChannel) {
    let network = Network::new(0);
    let server = network.host(SERVER);
    server.set(server.listener(PortSpace::Tcp, REMOTE), IdOption::Backlog(backlog)).unwrap();
    (network, server)
}

#[test]
fn linuxs_request_is_answered_with_its_own_timeout() {
    let (network, server) = lone_server(0);
    let asked = Mad::decode(&frame(34)).unwrap();
    (0..2).for_each(|_| send(&network, CLIENT, &asked));
    let passive = request(&network, &server, &[]);
    server.accept(passive, ACCEPTED, &param(0x13, b"")).unwrap();
    // It asks for 4.3 s between tries.
    assert_eq!(pass(&network, 9.0, [&server], &[]), [[]]);
    let [wait, replies @ ..] = &answers(&network)[..] else { panic!("no answer") };
    assert_eq!((&wait.body, replies.len()), (&Body::Mra(24), 3));
    assert!(replies.iter().all(|it| (it.transaction, it.to) == (asked.transaction, asked.from)));

    for number in [36, 49] {
        send(&network, CLIENT, &Mad { to: wait.from, ..Mad::decode(&frame(number)).unwrap() });
    }
    let brief = [EventKind::Established, EventKind::Disconnected(None)];
    assert_eq!(pass(&network, 0.1, [&server], &[]), [brief]);
    server.disconnect(passive).unwrap();
    assert_eq!(answers(&network), [Mad { from: wait.from, ..Mad::decode(&frame(50)).unwrap() }]);
}

#[test]
fn a_connection_accepts_only_its_peers_address_and_ids() {
    let (network, client, server) = two_hosts(0);
    connect_qps(&network, [&client, &server], [70, 80], REMOTE, &[]);
    let rtu = answers(&network).pop().unwrap();
    let with = |message| Mad { body: Body::Message(message), ..rtu.clone() };
    let dreq = with(Message::Dreq(QpNum(80)));
    for mad in [&dreq, &with(Message::empty_rejection(Transport::Rc, RejectReason::CONSUMER))] {
        send(&network, THIRD_HOST, mad);
        send(&network, CLIENT, &Mad { to: 0, ..mad.clone() });
        send(&network, CLIENT, &Mad { from: mad.from ^ 1, ..mad.clone() });
        send(&network, CLIENT, &Mad { to: mad.to ^ 1, ..mad.clone() });
    }
    send(&network, CLIENT, &with(Message::Dreq(QpNum(81))));
    assert_eq!(pass(&network, 0.1, [&server], &[]), [[]]);
    send(&network, CLIENT, &dreq);
    assert_eq!(pass(&network, 0.1, [&server], &[]), [[EventKind::Disconnected(None)]]);
}

#[test]
fn a_request_that_cannot_be_served_is_told_why() {
    let (network, server) = lone_server(0);
    for (source, at, value, reason) in [
        (THIRD_HOST, 0, 0x1c, RejectReason::INVALID_GID),
        (CLIENT, 140 + 35, 4, RejectReason::INVALID_GID),
        (CLIENT, 8, 0x10, RejectReason::INVALID_SERVICE_ID),
        (CLIENT, 140 + 1, 0x50, RejectReason::INVALID_SERVICE_ID),
        (CLIENT, 43, 0xa2, RejectReason::INVALID_TRANSPORT),
        (CLIENT, 50, 0x07, RejectReason::INVALID_MTU),
    ] {
        let mut bytes = frame(34);
        bytes[24 + at] = value;
        network.inject(gid(source), gid(SERVER), &bytes);
        assert_eq!(pass(&network, 0.1, [&server], &[]), [[]]);
        let bodies: Vec<_> = answers(&network).into_iter().map(|mad| mad.body).collect();
        assert_eq!(bodies, [Body::Message(Message::empty_rejection(Transport::Rc, reason))]);
    }
    for own in [SERVER, "127.0.0.1"] {
        send(&network, own, &request_from(own, 1));
    }
    assert_eq!((pass(&network, 0.1, [&server], &[]), answers(&network)), ([vec![]], vec![]));
}

#[test]
fn a_late_copy_of_a_refused_request_does_not_reach_a_new_listener() {
    let network = Network::new(0);
    let server = network.host(SERVER);
    let ask = |id| {
        send(&network, CLIENT, &request_from(CLIENT, id));
        let [events] = pass(&network, 0.1, [&server], &[]);
        (events.len(), answers(&network))
    };
    let refused = ask(1);
    let nobody = Message::empty_rejection(Transport::Rc, RejectReason::INVALID_SERVICE_ID);
    assert_eq!(refused.1[0].body, Body::Message(nobody));
    server.listener(PortSpace::Tcp, REMOTE);
    assert_eq!(ask(1), refused);
    assert_eq!(ask(2), (1, vec![]));
}

#[test]
fn requests_to_an_unbound_port_do_not_evict_a_programs_rejection() {
    let (network, server) = lone_server(0);
    let unwanted = request_from(CLIENT, 1);
    send(&network, CLIENT, &unwanted);
    server.reject(request(&network, &server, &[]), RejectReason::CONSUMER, b"").unwrap();
    let refusal = answers(&network);
    for id in 2..1200 {
        let mut astray = request_from(CLIENT, id);
        let Body::Message(Message::Req(request)) = &mut astray.body else { unreachable!() };
        request.destination.set_port(1);
        send(&network, CLIENT, &astray);
    }
    assert_eq!((pass(&network, 0.5, [&server], &[]), answers(&network).len()), ([vec![]], 1198));
    send(&network, CLIENT, &unwanted);
    assert_eq!((pass(&network, 0.1, [&server], &[]), answers(&network)), ([vec![]], refusal));
}

#[test]
fn requests_past_the_backlog_wait_for_their_retransmissions() {
    let (network, server) = lone_server(3);
    for expected in [3, 3, 1, 0] {
        (1..=7).for_each(|id| send(&network, THIRD_HOST, &request_from(THIRD_HOST, id)));
        assert_eq!(pass(&network, 0.1, [&server], &[])[0].len(), expected);
    }
    assert!(answers(&network).iter().all(|mad| mad.body == Body::Mra(24)), "none is refused");
}

#[test]
fn unconfirmed_connections_are_bounded_and_their_ids_follow_no_order() {
    let (network, server) = lone_server(0);
    let mut requests = Vec::new();
    for round in 0..5 {
        (1..=500)
            .for_each(|id| send(&network, THIRD_HOST, &request_from(THIRD_HOST, round * 500 + id)));
        requests.extend(pass(&network, 0.1, [&server], &[]).concat());
    }
    assert_eq!(requests.len(), 2048);
    for request in &requests[..64] {
        let &EventKind::Request(id, ..) = request else { panic!("{request:?}") };
        server.destroy(id).unwrap();
    }
    let ids: Vec<_> = answers(&network).iter().map(|mad| mad.from).collect();
    let steps: std::collections::HashSet<_> =
        ids.windows(2).map(|it| it[1].wrapping_sub(it[0]) >> 16).collect();
    assert!(steps.len() > 55, "{ids:x?}");
    send(&network, THIRD_HOST, &request_from(THIRD_HOST, 9999));
    request(&network, &server, &[]);
}
