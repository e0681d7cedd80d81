//! Connecting, rejecting and disconnecting.

use crate::*;
use bnxt_re::{Access, Device, QpAttributes, QpState, Request};

#[test]
fn each_side_gets_the_others_parameters_and_padded_data() {
    let [client, server] = client_and_server();
    let active = client.id(PortSpace::Tcp);
    client.set(active, IdOption::TypeOfService(0x28)).unwrap();
    client.set(active, IdOption::AckTimeout(19)).unwrap();
    client.resolve_address(active, None, at(SERVICE), DEADLINE).unwrap();
    client.resolve_route(active, DEADLINE).unwrap();
    let resolved = [EventKind::AddressResolved, EventKind::RouteResolved];
    assert_eq!([client.next().kind, client.next().kind], resolved);
    assert_eq!(client.connect(active, &param(70, &[1; 57])), Err(Errno::EINVAL));
    let asked = ConnParam { responder_resources: 3, initiator_depth: 5, ..param(70, b"hello") };
    client.connect(active, &ConnParam { retry_count: 200, rnr_retry: 6, ..asked }).unwrap();

    let (passive, seen) = server.request();
    assert_eq!((seen.qp, seen.responder_resources, seen.initiator_depth), (QpNum(70), 5, 3));
    assert_eq!(seen.private_data, padded(b"hello", 56));
    let (near, far) = (client.route(active).unwrap(), server.route(passive).unwrap());
    assert_eq!((near.source, near.destination), (far.destination, far.source));
    let given = ConnParam { responder_resources: 4, rnr_retry: 2, ..param(80, b"welcome") };
    server.accept(passive, ACCEPTED, &given).unwrap();
    let EventKind::Response(seen) = client.next().kind else { panic!("no response") };
    assert_eq!(seen.private_data, padded(b"welcome", 196));

    let all = |channel: &EventChannel, id| {
        let moves = [QpState::Init, QpState::Rtr, QpState::Rts];
        let moves = moves.map(|state| channel.qp_attributes(id, state).unwrap());
        moves.iter().fold(QpAttributes::default(), |all, next| next.or(&all))
    };
    let (near, far) = (all(&client, active), all(&server, passive));
    assert_eq!((near.dest_qp, far.dest_qp), (Some(QpNum(80)), Some(QpNum(70))));
    assert_eq!((near.sq_psn, near.rq_psn), (far.rq_psn, far.sq_psn));
    assert_eq!((near.max_rd_atomic, far.max_dest_rd_atomic), (Some(4), Some(4)));
    assert_eq!((near.access, far.access), (Some(Access::REMOTE_WRITE), Some(Access::REMOTE)));
    assert_eq!((near.rnr_retry, far.rnr_retry), (Some(2), Some(6)));
    for side in [near, far] {
        assert_eq!((side.retry_count, side.timeout), (Some(7), Some(19)));
        assert_eq!(side.path.unwrap().traffic_class, 0x28);
    }
}

#[test]
fn the_attributes_connect_real_qps_over_either_family() {
    let pd = Device::private().unwrap().alloc_pd().unwrap();
    let [client, server] = managers();
    server.listener(PortSpace::Tcp, "[::]:7471");
    for address in [SERVICE, "127.1.2.3:7471", "[::1]:7471", "0.0.0.0:7471"] {
        let (mut near, mut far) = (pd.qp().rc().unwrap(), pd.qp().rc().unwrap());
        let active = client.resolved(PortSpace::Tcp, address);
        client.connect(active, &param(near.endpoint().qp.0, b"")).unwrap();
        let (passive, _) = server.request();
        server.accept(passive, ACCEPTED, &param(far.endpoint().qp.0, b"")).unwrap();
        client.confirm(active);
        assert_eq!(server.next().kind, EventKind::Established);
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            near.modify(&client.qp_attributes(active, state).unwrap()).unwrap();
            far.modify(&server.qp_attributes(passive, state).unwrap()).unwrap();
        }
        far.post_recv(1, pd.buffer(64).unwrap()).unwrap();
        near.post_send(Request::send(b"connected")).unwrap();
        assert_eq!(far.recv_cq().wait(DEADLINE).unwrap().ok().unwrap().data(), b"connected");
    }
}

#[test]
fn a_rejection_says_why() {
    let [client, server] = client_and_server();
    client.connect_to("127.0.0.1:7472");
    assert_eq!(client.next().kind, rejected(RejectReason::INVALID_SERVICE_ID));
    for other_address in ["127.0.0.2:7471", "[::1]:7471"] {
        client.connect_to(other_address);
        assert_eq!(client.next().kind, rejected(RejectReason::CONSUMER));
    }

    let (active, (passive, _)) = (client.connect_to(SERVICE), server.request());
    assert_eq!(server.reject(passive, RejectReason::CONSUMER, &[1; 149]), Err(Errno::EINVAL));
    server.reject(passive, RejectReason::CONSUMER, b"busy").unwrap();
    let busy = EventKind::Rejected(RejectReason::CONSUMER, padded(b"busy", 148));
    assert_eq!(client.next().kind, busy);
    assert_eq!(server.accept(passive, ACCEPTED, &param(80, b"")), Err(Errno::EINVAL));
    assert_eq!(client.connect(active, &param(70, b"")), Err(Errno::EINVAL));

    let (active, _) = (client.connect_to(SERVICE), server.accept_next());
    assert!(matches!(client.next().kind, EventKind::Response(_)));
    client.reject(active, RejectReason::VENDOR_OPTION, b"").unwrap();
    assert_eq!(server.next().kind, rejected(RejectReason::VENDOR_OPTION));
}

#[test]
fn destroying_an_id_tells_the_other_end_at_every_stage() {
    let [client, server] = managers();
    let listener = server.listener(PortSpace::Tcp, SERVICE);

    let (active, (passive, _)) = (client.connect_to(SERVICE), server.request());
    client.destroy(active).unwrap();
    assert_eq!(server.accept(passive, ACCEPTED, &param(80, b"")), Err(Errno::EINVAL));
    assert_eq!(server.try_event(), Ok(None), "an id has no events until it is accepted");

    client.connect_to(SERVICE);
    server.destroy(server.request().0).unwrap();
    assert_eq!(client.next().kind, rejected(RejectReason::CONSUMER));

    client.destroy(connection(&client, &server).0).unwrap();
    assert_eq!(server.next().kind, EventKind::Disconnected(None));

    client.connect_to(SERVICE);
    assert_eq!(server.destroy(listener), Ok(3), "the fourth request was never read");
    assert_eq!(client.next().kind, rejected(RejectReason::CONSUMER));
    assert!(!readable(server.as_fd(), Duration::ZERO));
}

#[test]
fn both_ends_disconnect_and_then_leave_timewait() {
    let [client, server] = client_and_server();
    let (active, passive) = connection(&client, &server);
    client.disconnect(active).unwrap();
    assert_eq!(server.next().kind, EventKind::Disconnected(None));
    server.disconnect(passive).unwrap();
    assert_eq!(client.next().kind, EventKind::Disconnected(None));
    for (channel, id) in [(client, active), (server, passive)] {
        assert_eq!(channel.next().kind, EventKind::TimewaitExit);
        assert_eq!((channel.disconnect(id), channel.try_event()), (Ok(()), Ok(None)));
    }
}

#[test]
fn a_disconnection_that_is_never_answered_times_out() {
    let [client, server] = client_and_server();
    client.disconnect(connection(&client, &server).0).unwrap();
    assert_eq!(client.next().kind, EventKind::Disconnected(Some(Errno::ETIMEDOUT)));
}

#[test]
fn a_call_does_not_overtake_an_rtu() {
    let [client, server] = client_and_server();
    for _ in 0..100 {
        let (active, passive) = (client.connect_to(SERVICE), server.accept_next());
        client.confirm(active);
        server.disconnect(passive).unwrap();
        assert_eq!(client.next().kind, EventKind::Disconnected(None));
        client.destroy(active).unwrap();
        server.destroy(passive).unwrap();
    }
}

#[test]
fn a_message_on_the_qp_stands_in_for_the_rtu() {
    let [client, server] = client_and_server();
    let (active, passive) = (client.connect_to(SERVICE), server.accept_next());
    server.notify_established(passive).unwrap();
    assert_eq!(server.next().kind, EventKind::Established);
    client.confirm(active);
    assert_eq!(server.notify_established(passive), Err(Errno::EISCONN));
    assert_eq!(server.try_event(), Ok(None));
}

#[test]
fn a_request_waits_a_while_for_a_bound_port_to_listen() {
    let [client, server] = managers();
    let listener = server.id(PortSpace::Tcp);
    server.bind(listener, at(SERVICE)).unwrap();
    client.connect_to(SERVICE);
    assert_eq!(client.next().kind, rejected(RejectReason::INVALID_SERVICE_ID));

    client.destroy(client.connect_to(SERVICE)).unwrap();
    let patient = client.connect_to(SERVICE);
    server.listen(listener).unwrap();
    server.accept_next();
    client.confirm(patient);
    assert_eq!(server.next().kind, EventKind::Established, "the withdrawn request never shows");
}

#[test]
fn a_request_is_repeated_for_a_server_that_binds_late() {
    let [client, server] = managers();
    // On a busy machine the server may bind after the last resend.
    eventually("a repeated request arrives", || {
        let active = client.connect_to(SERVICE);
        let listener = server.listener(PortSpace::Tcp, SERVICE);
        let arrived = readable(server.as_fd(), Duration::from_secs(1));
        client.destroy(active).unwrap();
        server.destroy(listener).unwrap();
        arrived
    });
}

#[test]
fn a_datagram_service_is_found_or_says_why_not() {
    let [client, server] = client_and_server();
    let ask =
        |data: &[u8]| client.connect(client.resolved(PortSpace::Udp, SERVICE), &param(0, data));
    ask(b"").unwrap();
    assert_eq!(client.next().kind, EventKind::Unreachable(SidrStatus::UNSUPPORTED, vec![0; 136]));

    server.listener(PortSpace::Udp, SERVICE);
    assert_eq!(ask(&[1; 181]), Err(Errno::EINVAL));
    ask(b"who").unwrap();
    let (passive, seen) = server.request();
    assert_eq!(seen.private_data, padded(b"who", 180));
    assert_eq!(server.qp_attributes(passive, QpState::Init).unwrap().qkey, Some(UDP_QKEY));
    server.accept(passive, ACCEPTED, &param(80, b"me")).unwrap();
    let EventKind::ServiceFound(found, path) = client.next().kind else { panic!("not found") };
    assert_eq!(found, ConnParam { qkey: UDP_QKEY, ..param(80, &padded(b"me", 136)) });
    assert_eq!((path.gid.to_string().as_str(), path.emulated_source()), ("::ffff:127.0.0.1", 3));

    ask(b"").unwrap();
    server.reject(server.request().0, RejectReason::CONSUMER, b"no").unwrap();
    let refused = EventKind::Unreachable(SidrStatus::REJECTED, padded(b"no", 136));
    assert_eq!(client.next().kind, refused);
}
