//! Peers that stop, die and fork.
#![allow(unsafe_code)]

use crate::*;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use std::io::Read;
use std::process::{Child, Command, Stdio};

const IS_PEER: &str = "BNXT_RE_TEST_PEER";
/// Where the test listens, so that its peer can say that it is ready.
const HOME: &str = "127.0.0.1:7000";

/// This test binary run again, which lives until it is killed or dropped.
struct Peer {
    child: Child,
    fabric: Fabric,
}

fn await_the_tests_end() -> ! {
    let _ = std::io::stdin().read(&mut [0]);
    // SAFETY: it takes no pointers.
    unsafe { nix::libc::_exit(0) }
}

impl Peer {
    /// This must be a test's first call. The peer listens on [`SERVICE`], connects to [`HOME`],
    /// and then runs `part`. Returns the test's channel, and its id for that connection.
    fn start(part: impl FnOnce(&EventChannel)) -> (Self, EventChannel, Id) {
        if std::env::var_os(IS_PEER).is_some() {
            let channel = channel_on(&Fabric::from_env().unwrap());
            channel.listener(PortSpace::Tcp, SERVICE);
            channel.confirm(channel.connect_to(HOME));
            part(&channel);
            await_the_tests_end();
        }
        let fabric = Fabric::private().unwrap();
        let channel = channel_on(&fabric);
        channel.listener(PortSpace::Tcp, HOME);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env(IS_PEER, "1").env(Fabric::VARIABLE, fabric.path());
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let (peer, id) = (Self { child, fabric }, channel.accept_next());
        assert_eq!(channel.next().kind, EventKind::Established);
        (peer, channel, id)
    }

    fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.child.id() as i32);
        kill(pid, signal).unwrap();
        let change = WaitPidFlag::WUNTRACED | WaitPidFlag::WCONTINUED;
        waitpid(pid, Some(change)).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(Signal::SIGKILL);
        }
    }
}

#[test]
fn a_killed_process_frees_its_ports_and_disconnects_its_peers() {
    let (peer, channel, established) = Peer::start(|_| ());
    let unanswered = channel.connect_to(SERVICE);
    assert_eq!(channel.bind(channel.id(PortSpace::Tcp), at(SERVICE)), Err(Errno::EADDRINUSE));
    peer.signal(Signal::SIGKILL);
    let mut events = [channel.next(), channel.next()].map(|event| (event.id, event.kind));
    events.sort_by_key(|event| event.0);
    let refused = (unanswered, rejected(RejectReason::CONSUMER));
    assert_eq!(events, [(established, EventKind::Disconnected(None)), refused]);

    channel.connect_to(SERVICE);
    assert_eq!(channel.next().kind, rejected(RejectReason::INVALID_SERVICE_ID));
    // It takes the dead process's instance number, and replaces its socket.
    let successor = channel_on(&peer.fabric);
    successor.listener(PortSpace::Tcp, SERVICE);
    connection(&channel, &successor);
    assert_eq!(std::fs::read_dir(peer.fabric.path()).unwrap().count(), 3);
}

#[test]
fn a_stopped_listener_delays_requests_and_loses_none() {
    // More than a socket holds.
    const CALLS: usize = 1000;
    let (peer, channel, _) =
        Peer::start(|channel| (0..CALLS).for_each(|_| _ = channel.accept_next()));
    peer.signal(Signal::SIGSTOP);
    let ids: Vec<_> = (0..CALLS).map(|_| channel.connect_to(SERVICE)).collect();
    peer.signal(Signal::SIGCONT);
    for id in ids {
        let event = channel.next();
        assert!(event.id == id && matches!(event.kind, EventKind::Response(_)));
    }
}

#[test]
fn a_fork_child_starts_afresh_and_hides_no_death() {
    let (peer, channel, parents) = Peer::start(|inherited| {
        // SAFETY: the child takes no lock that the manager's or the harness's thread may hold.
        if let ForkResult::Child = unsafe { fork() }.unwrap() {
            assert_eq!(inherited.try_event(), Err(Errno::EACCES));
            let own = channel_on(&Fabric::from_env().unwrap());
            own.confirm(own.connect_to(HOME));
            assert_eq!(own.next().kind, EventKind::Disconnected(None));
            own.connect_to(HOME);
            await_the_tests_end();
        }
    });
    let childs = channel.accept_next();
    assert_eq!(channel.next().kind, EventKind::Established);
    peer.signal(Signal::SIGKILL);
    let Event { id, kind, .. } = channel.next();
    assert_eq!((id, kind), (parents, EventKind::Disconnected(None)));
    channel.listener(PortSpace::Tcp, SERVICE);
    // The child has been alive all along.
    channel.destroy(childs).unwrap();
    channel.request();
}
