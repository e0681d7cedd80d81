//! Event channels, and threads.

use crate::*;

#[test]
fn migration_takes_unread_events_and_requests_along() {
    let manager = start(&Fabric::private().unwrap(), Vec::new(), None);
    let [client, old, new] = std::array::from_fn(|_| EventChannel::open(&manager).unwrap());
    let listener = old.listener(PortSpace::Tcp, SERVICE);
    let (first, _) = connection(&client, &old);
    let second = client.connect_to(SERVICE);

    assert_eq!(new.migrate(listener, &old), Err(Errno::EINVAL), "it is not that channel's");
    assert_eq!(old.migrate(listener, &new), Ok(1));
    assert!(!readable(old.as_fd(), Duration::ZERO));
    new.accept_next();
    client.confirm(second);
    assert_eq!(new.next().kind, EventKind::Established);

    drop(old);
    let Event { id, kind, .. } = client.next();
    assert_eq!((id, kind), (first, EventKind::Disconnected(None)));
    assert_eq!(new.destroy(listener), Ok(2));
}

#[test]
fn a_destroyed_id_counts_only_the_events_that_were_read() {
    let [channel] = managers();
    let (id, other) = (channel.resolved(PortSpace::Tcp, SERVICE), channel.id(PortSpace::Tcp));
    channel.post(id, 18, 0, 1).unwrap();
    channel.post(other, 18, -3, 2).unwrap();
    assert_eq!(channel.destroy(id), Ok(2));
    assert_eq!(channel.next().kind, EventKind::Posted { code: 18, status: -3, argument: 2 });
    assert!(!readable(channel.as_fd(), Duration::ZERO));
}

#[test]
fn threads_connect_at_once_through_one_manager() {
    const THREADS: usize = 4;
    const EACH: usize = 200;
    let fabric = Fabric::private().unwrap();
    let (manager, server) = (start(&fabric, Vec::new(), None), channel_on(&fabric));
    server.listener(PortSpace::Tcp, SERVICE);
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                let client = EventChannel::open(&manager).unwrap();
                let ids: Vec<_> =
                    (0..EACH).map(|_| client.resolved(PortSpace::Tcp, SERVICE)).collect();
                ids.iter().for_each(|&id| client.connect(id, &param(id.0, b"")).unwrap());
                for _ in 0..EACH {
                    let Event { id, kind, .. } = client.next();
                    assert!(matches!(kind, EventKind::Response(echo) if echo.qp.0 == id.0));
                    client.establish(id).unwrap();
                }
            });
        }
        let mut established = 0;
        for _ in 0..3 * THREADS * EACH {
            let Event { id, kind, .. } = server.next();
            match kind {
                EventKind::Request(new, _, seen) => server.accept(new, ACCEPTED, &seen).unwrap(),
                EventKind::Established => established += 1,
                EventKind::Disconnected(None) => assert_eq!(server.destroy(id), Ok(2)),
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(established, THREADS * EACH);
    });
}
