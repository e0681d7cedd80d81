//! Cases that need the emulator's faults, or a table in a state that only Linux gives it.

use super::*;
use crate::api::cm::manager::Handle;
use crate::{Connection, Device, Error, Fabric, Listener, ProtectionDomain, QpNum, Result};

const PATIENCE: Duration = Duration::from_secs(20);

/// A listener, its PD, and a PD of another device for its clients.
fn listening(address: &str) -> (Listener, ProtectionDomain, ProtectionDomain) {
    let fabric = Fabric::private().unwrap();
    let builder = Device::builder().fabric(&fabric).faults("".parse().unwrap());
    let [server, clients] = [(); 2].map(|()| builder.clone().open().unwrap().alloc_pd().unwrap());
    (Listener::bind(server.device(), address).unwrap(), server, clients)
}

fn connect(pd: &ProtectionDomain, listener: &Listener) -> Result<Connection> {
    let address = ("127.0.0.1", listener.local_addr().port());
    Connection::builder().timeout(PATIENCE).connect(&mut pd.qp().rc()?, address)
}

#[track_caller]
fn fails_with(error: Error, errno: Errno, part: &str) {
    assert!(matches!(error, Error::Connection { .. }), "{error:?}");
    assert!(error.errno() == errno as i32 && error.to_string().contains(part), "{error:?}");
}

#[test]
fn a_listener_on_loopback_admits_only_its_own_host() {
    let admitted = |listener: &str, peer: &str| {
        let [listener, local, peer] = [listener, "192.0.2.2:1", peer].map(|it| it.parse().unwrap());
        admits(listener, Addresses { local, peer })
    };
    assert!(admitted("127.0.0.1:1", "192.0.2.2:2") && admitted("0.0.0.0:1", "192.0.2.3:2"));
    assert!(!admitted("127.0.0.1:1", "192.0.2.3:2"));
}

#[test]
fn a_client_with_a_larger_mtu_is_told_so_and_never_queued() {
    let (listener, server, clients) = listening("127.0.0.1:0");
    server.device().manager().unwrap().table().mtu = Mtu::B1024;
    fails_with(connect(&clients, &listener).unwrap_err(), Errno::ECONNREFUSED, "an MTU of 4096");
    assert!(matches!(listener.request_timeout(Duration::ZERO), Err(Error::TimedOut(_))));
}

#[test]
fn accept_skips_a_request_whose_path_the_qp_refuses() {
    let (listener, server, clients) = listening("127.0.0.1:0");
    // The move to RTR follows two to INIT.
    server.device().inject(&"on=modify_qp nth=3 errno=ETIMEDOUT".parse().unwrap()).unwrap();
    std::thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept_timeout(&server.qp(), PATIENCE).unwrap());
        assert!(matches!(connect(&clients, &listener), Err(Error::Rejected { .. })));
        let second = connect(&clients, &listener).unwrap();
        assert_eq!(accepting.join().unwrap().1.peer_addr(), second.local_addr());
    });
}

#[test]
fn only_a_wrong_state_is_blamed_on_the_peer() {
    let handle = Handle::create(&Device::private().unwrap(), &Arc::default()).unwrap();
    let cause = |errno| handle.table().unwrap().cause(handle.id, "rdma_accept", errno);
    assert!(matches!(cause(Errno::EINVAL), Failure::Withdrawn));
    assert!(matches!(cause(Errno::ENOMEM), Failure::Call("rdma_accept", Errno::ENOMEM)));
    handle.close(Failure::DeviceRemoved);
    assert!(matches!(cause(Errno::EINVAL), Failure::DeviceRemoved));
}

#[test]
fn withdrawn_requests_make_room_in_a_full_backlog() {
    let (listener, server, clients) = listening("127.0.0.1:0");
    let ask = |number: usize| {
        let handle = Handle::create(clients.device(), &Arc::default()).unwrap();
        let param = Param { qp: QpNum(0x10_0000 + number as u32), ..Param::default() };
        handle.table().unwrap().connect(handle.id, (None, listener.local_addr()), param, PATIENCE);
        handle
    };
    let until_queued = |count| {
        let has_count = |entry: &Entry| matches!(&entry.phase, Phase::Listening { requests, .. } if requests.len() == count);
        let start = Instant::now();
        while !server.device().manager().unwrap().table().entries.values().any(has_count) {
            assert!(start.elapsed() < PATIENCE, "the backlog never had {count} requests");
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let mut waiting = Vec::from_iter((0..BACKLOG).map(ask));
    until_queued(BACKLOG);
    waiting.truncate(1);
    waiting.push(ask(BACKLOG));
    until_queued(2);
}

#[test]
fn a_removal_ends_a_wildcard_listener_too() {
    let (wildcard, server, _) = listening("0.0.0.0:0");
    let other = Handle::create(server.device(), &Arc::default()).unwrap();
    other.table().unwrap().handle(other.id, Event::DeviceRemoved);
    fails_with(wildcard.request_timeout(PATIENCE).unwrap_err(), Errno::ENODEV, "been removed");
}
