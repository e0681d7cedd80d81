//! Connections by address.

use crate::backend::*;
use crate::support::fork::{forked, succeeds};
use crate::support::*;
use bnxt_re::*;
use nix::errno::Errno;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::thread::{JoinHandle, spawn};
use std::time::Duration;

/// Any free port at a device's own address.
pub fn any_port(pd: &ProtectionDomain) -> SocketAddr {
    (pd.device().gid().to_canonical(), 0).into()
}

pub fn listen(pd: &ProtectionDomain) -> Listener {
    Listener::bind(pd.device(), any_port(pd)).unwrap()
}

/// Connects a QP on another thread.
fn dial(
    settings: ConnectionBuilder,
    mut qp: QueuePair,
    to: &Listener,
) -> JoinHandle<(QueuePair, Result<Connection>)> {
    let address = to.local_addr();
    spawn(move || {
        let outcome = settings.connect(&mut qp, address);
        (qp, outcome)
    })
}

/// A client's QP, and the server's.
fn connected(net: &Net, client: ConnectionBuilder, listener: &Listener) -> (QueuePair, QueuePair) {
    let dialling = dial(client, net.near.qp().rc().unwrap(), listener);
    let (server, _) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
    let (client, outcome) = dialling.join().unwrap();
    outcome.unwrap();
    (client, server)
}

pub fn pair(net: &Net) -> (QueuePair, QueuePair) {
    connected(net, Connection::builder(), &listen(&net.far))
}

#[track_caller]
fn fails_with<T: std::fmt::Debug>(outcome: Result<T>, errno: Errno, part: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(Errno::from_raw(error.errno()), errno, "{error}");
    says(error, part);
}

/// Checks that the connection ends, and that the receive with id 7 and a later one are flushed.
#[track_caller]
fn is_disconnected(qp: &mut QueuePair) {
    assert!(completes(qp.recv_cq(), 7, Status::Flushed).into_buffer().is_some());
    qp.connection().unwrap().wait_disconnected(PATIENCE).unwrap();
    assert!(!qp.connection().unwrap().is_connected());
    receive(qp, 8, 8);
    completes(qp.recv_cq(), 8, Status::Flushed);
}

#[test]
fn both_ends_learn_the_addresses_and_private_data() {
    let net = net();
    let listener = listen(&net.far);
    let asked = pattern(1, Connection::MAX_REQUEST_DATA);
    let answer = pattern(2, Connection::MAX_REPLY_DATA);
    let dialling =
        dial(Connection::builder().private_data(&asked), net.near.qp().rc().unwrap(), &listener);

    let request = listener.request_timeout(PATIENCE).unwrap();
    assert_eq!(request.private_data(), asked);
    let (peer, mut server) = (request.peer_addr(), net.far.qp().rc().unwrap());
    let accepted = request.accept_with(&mut server, &answer).unwrap();
    accepted.wait_established(PATIENCE).unwrap();
    let (mut client, made) = dialling.join().unwrap();
    let made = made.unwrap();

    assert_eq!((made.private_data(), accepted.private_data()), (&answer[..], &asked[..]));
    assert_eq!((made.local_addr(), made.peer_addr()), (peer, listener.local_addr()));
    assert_eq!((accepted.local_addr(), accepted.peer_addr()), (listener.local_addr(), peer));
    assert!(made.is_connected() && accepted.is_connected());
    drop((listener, made, accepted));
    exchange(&mut server, &mut client);
    exchange(&mut client, &mut server);
}

#[test]
fn a_receive_on_an_srq_is_there_before_the_peer_can_send() {
    let net = net();
    // With no RNR retries, a SEND that came too early would fail.
    let listener = Connection::builder().rnr_retry(0).bind(net.far.device(), any_port(&net.far));
    let listener = listener.unwrap();
    let (srq, cq) = (net.far.srq(4, 1).unwrap(), net.far.device().create_cq(64).unwrap());
    srq.post_recv(5, net.far.buffer(8).unwrap()).unwrap();
    let dialling = dial(Connection::builder(), net.near.qp().rc().unwrap(), &listener);
    let (server, _) = listener.accept_timeout(&net.far.qp().srq(&srq).cq(&cq), PATIENCE).unwrap();

    let (mut client, _) = dialling.join().unwrap();
    run(&mut client, Request::send(b"first"));
    assert_eq!(completes(&cq, 5, Status::Success).qp(), server.number());
    fails(&mut client, Request::send(b"second"), Status::RnrRetriesExceeded);
}

#[test]
fn depths_and_retry_counts_are_negotiated() {
    let net = net();
    let region = net.far.region(8, Access::REMOTE).unwrap();
    for (asked, offered) in [(4, 2), (1, u8::MAX)] {
        let settings = Connection::builder().read_depth(offered).retry_count(1).rnr_retry(3);
        let listener = settings.bind(net.far.device(), any_port(&net.far)).unwrap();
        let settings = Connection::builder().read_depth(asked).retry_count(5).rnr_retry(6);
        let (mut client, server) = connected(&net, settings.ack_timeout(19), &listener);

        let [near, far] = [&client, &server].map(|qp| qp.query().unwrap());
        for end in [near, far] {
            let depth = Some(asked.min(offered));
            assert_eq!((end.max_rd_atomic, end.max_dest_rd_atomic), (depth, depth));
            assert_eq!((end.retry_count, end.min_rnr_timer), (Some(5), Some(12)));
            assert_eq!(end.path_mtu, Some(net.near.device().mtu()));
        }
        assert_eq!((near.rnr_retry, far.rnr_retry, near.timeout), (Some(3), Some(6), Some(19)));
        let into = room(&client, 8);
        run(&mut client, Request::read(into, region.remote()));
    }
}

#[test]
fn a_server_can_withhold_remote_access() {
    let net = net();
    let settings = Connection::builder().access(Access::REMOTE_READ);
    let listener = settings.bind(net.far.device(), any_port(&net.far)).unwrap();
    let (mut client, _server) = connected(&net, Connection::builder(), &listener);
    let region = net.far.region(8, Access::REMOTE).unwrap();
    client.post_send(Request::write(b"intruder", region.remote())).unwrap();
    assert_ne!(client.send_cq().wait(PATIENCE).unwrap().status(), Status::Success);
    assert_eq!(region.to_vec(), [0; 8]);
}

#[test]
fn a_rejection_carries_data_and_leaves_the_qp_usable() {
    let net = net();
    let (listener, mut client) = (listen(&net.far), net.near.qp().rc().unwrap());
    receive(&mut client, 3, 8);
    let why = pattern(3, Connection::MAX_REJECT_DATA);
    for data in [Some(&why), None] {
        let dialling = dial(Connection::builder(), client, &listener);
        let request = listener.request_timeout(PATIENCE).unwrap();
        match data {
            Some(data) => request.reject(data).unwrap(),
            None => drop(request),
        }
        let outcome;
        (client, outcome) = dialling.join().unwrap();
        let Err(Error::Rejected { peer, private_data }) = outcome else { panic!("{outcome:?}") };
        assert_eq!(*peer, listener.local_addr());
        assert_eq!(&private_data, data.unwrap_or(&vec![0; why.len()]));
    }

    let dialling = dial(Connection::builder(), client, &listener);
    let (mut server, _) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
    let (client, _) = dialling.join().unwrap();
    run(&mut server, Request::send(b"welcome"));
    assert_eq!(completes(client.recv_cq(), 3, Status::Success).data(), b"welcome");
}

#[test]
fn each_address_is_tried_in_turn() {
    let net = net();
    let (closed, listener) = (listen(&net.far).local_addr(), listen(&net.far));
    let mut client = net.near.qp().rc().unwrap();
    fails_with(client.connect_to(closed), Errno::ECONNREFUSED, "nobody listens");

    let addresses = [closed, listener.local_addr()];
    let dialling = spawn(move || client.connect_to(&addresses[..]).unwrap().peer_addr());
    listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
    assert_eq!(dialling.join().unwrap(), listener.local_addr());

    let second = Listener::bind(net.far.device(), &[listener.local_addr(), closed][..]).unwrap();
    assert_eq!(second.local_addr(), closed);
}

#[test]
fn loopback_and_wildcards_work_on_any_device() {
    let net = net();
    for address in ["127.0.0.1:0", "0.0.0.0:0"] {
        let listener = Listener::bind(net.far.device(), address).unwrap();
        let (mut client, port) = (net.near.qp().rc().unwrap(), listener.local_addr().port());
        let dialling =
            spawn(move || client.connect_to(("127.0.0.1", port)).map(|_| client).unwrap());
        let (mut server, _) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
        exchange(&mut dialling.join().unwrap(), &mut server);
    }
}

#[test]
fn a_client_can_choose_its_source() {
    let net = net();
    let (listener, own) = (listen(&net.far), any_port(&net.near).ip());
    let (_client, server) = connected(&net, Connection::builder().source(own), &listener);
    assert_eq!(server.connection().unwrap().peer_addr().ip(), own);

    let mut qp = net.near.qp().rc().unwrap();
    let foreign = Connection::builder().source([203, 0, 113, 1]);
    let port = listener.local_addr().port();
    says(foreign.connect(&mut qp, ("127.0.0.1", port)).unwrap_err(), "the source cannot be bound");
    fails_with(foreign.connect(&mut qp, ("::1", port)), Errno::EINVAL, "IP version of the source");
}

#[test]
fn a_failure_to_bind_names_its_cause() {
    let net = net();
    let (device, taken) = (net.near.device(), listen(&net.far));
    for ip in [taken.local_addr().ip(), [0; 4].into()] {
        let outcome = Listener::bind(device, (ip, taken.local_addr().port()));
        fails_with(outcome, Errno::EADDRINUSE, "has the port");
    }
    says(Listener::bind(device, "203.0.113.1:0").unwrap_err(), "no RDMA device of this host");
    says(Listener::bind(device, "no port").unwrap_err(), "host:port");
}

#[test]
fn bad_settings_are_refused_before_any_request() {
    let net = net();
    let (listener, mut qp) = (listen(&net.far), net.near.qp().rc().unwrap());
    let (address, settings) = (listener.local_addr(), Connection::builder);
    for (bad, part) in [
        (settings().private_data(&[1; 57]), "57, and the limit is 56"),
        (settings().retry_count(8), "retry_count"),
        (settings().timeout(Duration::ZERO), "zero"),
    ] {
        fails_with(bad.connect(&mut qp, address), Errno::EINVAL, part);
    }
    let wordy = settings().private_data(&[1; 197]);
    fails_with(wordy.bind(net.far.device(), any_port(&net.far)), Errno::EINVAL, "limit is 196");
    fails_with(qp.connect_to(&[][..] as &[SocketAddr]), Errno::EINVAL, "no address");
    fails_with(net.near.qp().ud(1).unwrap().connect_to(address), Errno::EINVAL, "needs an RC QP");
    fails_with(net.pair().0.connect_to(address), Errno::EINVAL, "in RTS");
    assert!(matches!(listener.request_timeout(QUIET), Err(Error::TimedOut(_))));

    let dialling = dial(settings(), qp, &listener);
    let foreign =
        listener.request_timeout(PATIENCE).unwrap().accept(&mut net.near.qp().rc().unwrap());
    fails_with(foreign, Errno::EINVAL, "the listener's device");
    assert!(matches!(dialling.join().unwrap().1, Err(Error::Rejected { .. })));
}

#[test]
fn a_client_that_timed_out_is_not_accepted() {
    let net = net();
    let (listener, client) = (listen(&net.far), net.near.qp().rc().unwrap());
    let dialling = dial(Connection::builder().timeout(Duration::from_secs(1)), client, &listener);
    let request = listener.request_timeout(PATIENCE).unwrap();
    let (client, outcome) = dialling.join().unwrap();
    fails_with(outcome, Errno::ETIMEDOUT, "did not answer in time");
    assert_eq!(client.state().unwrap(), QpState::Init);

    // The client's REJ may still be on its way.
    let mut server = net.far.qp().rc().unwrap();
    let outcome = request.accept(&mut server).and_then(|it| it.wait_established(PATIENCE));
    fails_with(outcome, Errno::ECONNABORTED, "given up");
}

#[test]
fn dropping_a_listener_rejects_its_requests() {
    let net = net();
    let listener = listen(&net.far);
    let dialling = dial(Connection::builder(), net.near.qp().rc().unwrap(), &listener);
    std::thread::sleep(QUIET);
    drop(listener);
    assert_eq!(dialling.join().unwrap().1.unwrap_err().errno(), Errno::ECONNREFUSED as i32);
}

#[test]
fn either_end_can_disconnect_drop_or_reset() {
    let net = net();
    let endings: [fn(QueuePair) -> Option<QueuePair>; 4] = [
        |mut qp| {
            qp.connection().unwrap().disconnect().unwrap();
            qp.connection().unwrap().disconnect().unwrap();
            is_disconnected(&mut qp);
            Some(qp)
        },
        |mut qp| {
            assert_eq!(move_to(&mut qp, QpState::Reset).count(), 1);
            assert!(qp.connection().is_none());
            Some(qp)
        },
        |qp| {
            assert_eq!(qp.destroy().count(), 1);
            None
        },
        |_| None,
    ];
    for (turn, end) in endings.into_iter().cycle().take(8).enumerate() {
        let (client, server) = pair(&net);
        let (mut leaving, mut staying) = if turn < 4 { (client, server) } else { (server, client) };
        [&mut leaving, &mut staying].into_iter().for_each(|qp| receive(qp, 7, 8));
        let connection = staying.connection().unwrap();
        assert!(matches!(connection.wait_disconnected(Duration::ZERO), Err(Error::TimedOut(_))));
        let _kept = end(leaving);
        is_disconnected(&mut staying);
    }
}

#[test]
fn a_qp_connects_again_after_a_reset() {
    let net = net();
    let (listener, (mut client, server)) = (listen(&net.far), pair(&net));
    drop(server);
    client.connection().unwrap().wait_disconnected(PATIENCE).unwrap();
    move_to(&mut client, QpState::Reset);
    let dialling = dial(Connection::builder(), client, &listener);
    let (mut server, _) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
    exchange(&mut server, &mut dialling.join().unwrap().0);
}

#[test]
fn threads_share_a_listener() {
    let net = net();
    let listener = listen(&net.far);
    let dial = |_| dial(Connection::builder(), net.near.qp().rc().unwrap(), &listener);
    std::thread::scope(|scope| {
        let accept = || listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
        let (servers, clients) = ([(); 6].map(|()| scope.spawn(accept)), [(); 6].map(dial));
        let servers = servers.map(|thread| thread.join().unwrap());
        let clients = clients.map(|thread| thread.join().unwrap());
        let mut accepted = servers.each_ref().map(|(_, it)| it.peer_addr());
        let mut made = clients.each_ref().map(|(_, it)| it.as_ref().unwrap().local_addr());
        accepted.sort();
        made.sort();
        assert_eq!(accepted, made);
    });
}

/// Runs the calling test again, as a client that connects and then waits for its input to end.
fn client_process(listener: &Listener, server: &Device) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact"]);
    on_the_emulator(|| _ = command.env(Fabric::VARIABLE, server.fabric().unwrap().path()));
    command.env(SERVER, listener.local_addr().to_string());
    command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()
}

const SERVER: &str = "BNXT_RE_TEST_SERVER";

#[test]
fn a_peer_that_exits_or_is_killed_disconnects() {
    if let Ok(server) = std::env::var(SERVER) {
        let mut qp = Device::open().unwrap().alloc_pd().unwrap().qp().rc().unwrap();
        qp.connect_to(server).unwrap();
        std::io::stdin().read_line(&mut String::new()).unwrap();
        std::process::exit(0);
    }
    let net = net();
    let listener = listen(&net.far);
    for is_killed in [false, true] {
        let mut client = client_process(&listener, net.far.device());
        let (mut server, _) = listener.accept_timeout(&net.far.qp(), PATIENCE).unwrap();
        receive(&mut server, 7, 8);
        if is_killed {
            client.kill().unwrap();
        }
        assert_eq!(client.wait().unwrap().success(), !is_killed);
        is_disconnected(&mut server);
    }
}

#[test]
fn a_fork_child_leaves_its_parents_ids_alone() {
    alone(&[], || {
        let net = net();
        let listener = listen(&net.far);
        let (client, server) = connected(&net, Connection::builder(), &listener);
        let (child, (net, listener, mut client, mut server)) =
            forked((net, listener, client, server), |(net, listener, client, _server)| {
                let errors = [
                    client.connection().unwrap().disconnect().err(),
                    listener.request_timeout(QUIET).err(),
                    listener.accept_timeout(&net.far.qp(), QUIET).err(),
                ];
                assert!(errors.iter().all(|error| matches!(error, Some(Error::Inherited))));
            });
        succeeds(child);
        exchange(&mut client, &mut server);
        assert!(server.connection().unwrap().is_connected());
        connected(&net, Connection::builder(), &listener);
    });
}
