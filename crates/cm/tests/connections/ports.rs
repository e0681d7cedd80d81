//! Addresses and ports, within one manager and between two.

use crate::*;
use std::path::Path;

/// Runs a test with two channels of one manager, and then of two.
fn together_and_apart(test: impl Fn(&EventChannel, &EventChannel)) {
    let manager = start(&Fabric::private().unwrap(), Vec::new(), None);
    test(&EventChannel::open(&manager).unwrap(), &EventChannel::open(&manager).unwrap());
    let [first, second] = managers();
    test(&first, &second);
}

fn bound(channel: &EventChannel, address: &str, options: &[IdOption]) -> nix::Result<Id> {
    let id = channel.id(PortSpace::Tcp);
    options.iter().for_each(|&option| channel.set(id, option).unwrap());
    channel.bind(id, at(address)).map(|()| id)
}

fn is_free(channel: &EventChannel, address: &str) -> bool {
    match bound(channel, address, &[]) {
        Err(Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => false,
        id => channel.destroy(id.unwrap()).is_ok(),
    }
}

#[test]
fn a_binding_excludes_the_addresses_that_it_covers() {
    const ADDRESSES: [&str; 5] = ["127.0.0.1:9", "127.0.0.2:9", "0.0.0.0:9", "[::1]:9", "[::]:9"];
    together_and_apart(|first, second| {
        for (address, af_only, free) in [
            ("127.0.0.1:9", true, [false, true, false, true, false]),
            ("0.0.0.0:9", true, [false, false, false, false, false]),
            ("[::1]:9", true, [true, true, true, false, false]),
            ("[::]:9", true, [true, true, true, false, false]),
            ("[::]:9", false, [false; 5]),
            ("[::]:8", false, [true; 5]),
        ] {
            let id = bound(first, address, &[IdOption::AfOnly(af_only)]).unwrap();
            assert_eq!(ADDRESSES.map(|other| is_free(second, other)), free, "beside {address}");
            second.destroy(second.listener(PortSpace::Udp, address)).unwrap();
            first.destroy(id).unwrap();
        }
    });
}

#[test]
fn a_reused_address_is_shared_until_one_wants_to_listen() {
    let reuse = [IdOption::ReuseAddress(true)];
    together_and_apart(|first, second| {
        let wide = bound(first, "0.0.0.0:7471", &reuse).unwrap();
        let narrow = bound(first, SERVICE, &reuse).unwrap();
        let other = bound(second, SERVICE, &reuse).unwrap();
        assert!(!is_free(second, "127.0.0.2:7471"));
        first.destroy(wide).unwrap();
        assert!(is_free(second, "127.0.0.2:7471"));
        assert_eq!(second.listen(other), Err(Errno::EADDRINUSE));
        first.destroy(narrow).unwrap();
        second.listen(other).unwrap();
        assert_eq!(bound(first, SERVICE, &reuse), Err(Errno::EADDRINUSE));
        assert_eq!(second.set(other, reuse[0]), Err(Errno::EINVAL));
        connection(first, second);
    });
}

#[test]
fn a_request_goes_to_the_listener_for_its_address() {
    let [client, one, two, six] = managers();
    one.listener(PortSpace::Tcp, SERVICE);
    two.listener(PortSpace::Tcp, "127.0.0.2:7471");
    six.listen(bound(&six, "[::]:7471", &[IdOption::AfOnly(true)]).unwrap()).unwrap();
    for (server, address) in [(one, SERVICE), (two, "127.0.0.2:7471"), (six, "[::1]:7471")] {
        client.connect_to(address);
        assert_eq!(server.route(server.request().0).unwrap().source, Some(at(address)));
        drop(server);
        assert_eq!(client.next().kind, rejected(RejectReason::CONSUMER));
    }
}

#[test]
fn ephemeral_ports_are_distinct_and_held() {
    let [first, second] = managers();
    let mut ports = std::collections::HashSet::new();
    for channel in [&first, &second].repeat(400) {
        let id = channel.id(PortSpace::Tcp);
        channel.listen(id).unwrap();
        let route = channel.route(id).unwrap();
        let address = route.source.unwrap();
        assert!(address.port() >= 1024 && ports.insert(address.port()));
        assert!(!is_free(&first, &address.to_string()));
        assert_eq!(route.gid, None, "a wildcard belongs to no device");
    }
}

/// Linux searches a file's locks linearly, so they must not multiply with the ids.
#[test]
fn many_bindings_take_no_more_file_locks_than_one() {
    let fabric = Fabric::private().unwrap();
    let (channel, file) =
        (channel_on(&fabric), fabric.path().join("ports").canonicalize().unwrap());
    let locks = || -> usize {
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let on_file = descriptors.filter(|it| it.path().read_link().is_ok_and(|to| to == file));
        let info = |name| std::fs::read_to_string(Path::new("/proc/self/fdinfo").join(name));
        on_file.map(|it| info(it.file_name()).unwrap().matches("lock:").count()).sum()
    };
    bound(&channel, SERVICE, &[]).unwrap();
    assert_eq!(locks(), 3);
    for port in 1..=1000 {
        bound(&channel, &format!("127.0.0.1:{}", 2 * port), &[]).unwrap();
        bound(&channel, "127.0.0.2:0", &[]).unwrap();
    }
    assert_eq!(locks(), 3);
}

#[test]
fn a_foreign_address_is_neither_bound_nor_reached() {
    // These are reserved for documentation. Nothing is sent to find out.
    let [channel] = managers();
    for foreign in ["203.0.113.7:7471", "[2001:db8::7]:7471"] {
        assert_eq!(bound(&channel, foreign, &[]), Err(Errno::EADDRNOTAVAIL));
        let id = channel.id(PortSpace::Tcp);
        channel.resolve_address(id, None, at(foreign), DEADLINE).unwrap();
        assert_eq!(channel.next().kind, EventKind::AddressError(Errno::EHOSTUNREACH));
        assert_eq!(channel.resolve_route(id, DEADLINE), Err(Errno::EINVAL));
    }
}

#[test]
fn steps_out_of_order_are_refused() {
    let [channel] = managers();
    let id = bound(&channel, SERVICE, &[]).unwrap();
    let refusals = [
        channel.bind(id, at("127.0.0.1:9")),
        channel.resolve_address(id, None, at("[::1]:9"), DEADLINE),
        channel.resolve_route(id, DEADLINE),
        channel.connect(id, &param(70, b"")),
        channel.accept(id, ACCEPTED, &param(70, b"")),
        channel.establish(id),
        channel.reject(id, RejectReason::CONSUMER, b""),
        channel.disconnect(id),
        channel.set(channel.id(PortSpace::Udp), IdOption::AckTimeout(1)),
    ];
    assert_eq!(refusals, [Err(Errno::EINVAL); 9]);
    channel.destroy(id).unwrap();
    assert_eq!(channel.listen(id), Err(Errno::ENOENT));
}

#[test]
fn fabrics_do_not_share_ports_and_a_long_path_works() {
    let [elsewhere] = managers();
    elsewhere.listener(PortSpace::Tcp, SERVICE);
    let folder = tempfile::tempdir().unwrap();
    let fabric = Fabric::at(folder.path().join("long".repeat(40))).unwrap();
    let (client, server) = (channel_on(&fabric), channel_on(&fabric));
    server.listener(PortSpace::Tcp, SERVICE);
    connection(&client, &server);
    assert_eq!(elsewhere.try_event(), Ok(None));
}
