//! A second process, which is this test binary run again, and a control socket to it.

use crate::support::*;
use bnxt_re::*;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

const IS_PEER: &str = "BNXT_RE_TEST_PEER";

/// One end of the socket between a test and its peer.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn tell(&mut self, value: impl Serialize) {
        let text = serde_json::to_string(&value).unwrap() + "\n";
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// The next value, unless the other end has gone.
    #[track_caller]
    pub fn listen<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut text = String::new();
        loop {
            match self.0.read_line(&mut text) {
                Ok(0) => return None,
                Ok(_) => return Some(serde_json::from_str(&text).unwrap()),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => panic!("the other process said nothing: {error}"),
            }
        }
    }

    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&mut self) -> T {
        self.listen().expect("the other process has gone")
    }

    /// A barrier: returns once both ends have called it.
    #[track_caller]
    pub fn meet(&mut self) {
        self.tell(());
        self.hear()
    }

    /// Makes a QP, connected to the one that the other end makes.
    pub fn connect(&mut self, pd: &ProtectionDomain) -> QueuePair {
        self.connect_with(&pd.qp(), ConnectOptions::default())
    }

    pub fn connect_with(&mut self, builder: &QpBuilder, options: ConnectOptions) -> QueuePair {
        let mut qp = builder.rc().unwrap();
        self.tell(qp.endpoint());
        qp.connect_with(self.hear(), options).unwrap();
        self.meet();
        qp
    }

    /// Connects these QPs to as many that the other end has made.
    pub fn connect_all(&mut self, qps: &mut [QueuePair], options: ConnectOptions) {
        // Both ends write before they read, so a batch must fit in the socket's buffer.
        for batch in qps.chunks_mut(500) {
            self.tell(batch.iter().map(QueuePair::endpoint).collect::<Vec<_>>());
            let peers: Vec<_> = self.hear();
            batch.iter_mut().zip(peers).for_each(|(qp, to)| qp.connect_with(to, options).unwrap());
        }
    }

    /// Makes a region, and tells the other end of it.
    pub fn offer(&mut self, pd: &ProtectionDomain, memory: Memory, len: usize) -> Region {
        let region = memory.region(pd, len, Access::REMOTE);
        self.tell((memory, region.remote()));
        region
    }

    /// Receives an offered region. If it is shared, the QP uses a direct mapping of it from now on.
    pub fn accept(&mut self, qp: &mut QueuePair) -> RemoteAddress {
        let (memory, remote): (Memory, _) = self.hear();
        if memory == Memory::Shared {
            go_direct(qp, remote);
        }
        remote
    }
}

/// In a peer: opens a device on the test's fabric, which the environment names.
pub fn open() -> ProtectionDomain {
    Device::open().unwrap().alloc_pd().unwrap()
}

/// A private fabric, with the test's own domain on it.
pub struct Stage {
    pub pd: ProtectionDomain,
}

impl Stage {
    /// This must be a test's first call. In a peer it runs `part` and exits.
    pub fn with_peer(part: impl FnOnce(&mut Line)) -> Self {
        if std::env::var_os(IS_PEER).is_some() {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
            let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
            part(&mut Line(BufReader::new(socket.into())));
            std::process::exit(0);
        }
        Self { pd: Device::private().unwrap().alloc_pd().unwrap() }
    }

    /// Starts a peer, with the other chip profile than the test's own device.
    pub fn start(&self) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(3 * PATIENCE)).unwrap();
        let device = self.pd.device();
        let chip =
            Profile::ALL.into_iter().find(|&chip| chip != device.profile().unwrap()).unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(IS_PEER, "1")
            .env(Fabric::VARIABLE, device.fabric().unwrap().path())
            .env(Device::PROFILE_VARIABLE, chip.name())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Peer { child, line: Line(BufReader::new(ours)) }
    }

    /// Starts a peer, and connects to the QP that it makes first.
    pub fn connected(&self) -> (Peer, QueuePair) {
        let mut peer = self.start();
        let qp = peer.connect(&self.pd);
        (peer, qp)
    }
}

/// Runs a test in a process of its own. This must be its first call.
pub fn alone(test: impl FnOnce()) {
    let stage = Stage::with_peer(|line| {
        test();
        line.meet();
    });
    let mut peer = stage.start();
    peer.meet();
    peer.finish();
}

/// A running peer, which is killed when this is dropped.
pub struct Peer {
    child: Child,
    line: Line,
}

impl Peer {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Returns once all of its threads have stopped.
    pub fn stop(&self) {
        kill(self.pid(), Signal::SIGSTOP).unwrap();
        let status = waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
        assert_eq!(status, WaitStatus::Stopped(self.pid(), Signal::SIGSTOP));
    }

    pub fn resume(&self) {
        kill(self.pid(), Signal::SIGCONT).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Closes the socket, and waits for the peer to exit successfully.
    #[track_caller]
    pub fn finish(mut self) {
        self.line.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        eventually("the peer exits", || self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success(), "the peer failed");
    }
}

impl Deref for Peer {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Line {
        &mut self.line
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A peer's role: connects, offers a region of the kind that it is told, and sleeps with 64
/// receives posted.
pub fn sleeping_target(line: &mut Line) {
    let mut qp = line.connect(&open());
    (0..64).for_each(|id| receive(&mut qp, id, 8));
    let memory = line.hear();
    let _region = line.offer(qp.pd(), memory, TARGET_BYTES);
    line.listen::<()>();
}

/// The size of a target's region, which is more than a link holds.
pub const TARGET_BYTES: usize = 4 << 20;

/// Starts a peer that plays [`sleeping_target`], and checks that it serves.
pub fn start_target(
    stage: &Stage,
    memory: Memory,
    options: ConnectOptions,
) -> (Peer, QueuePair, RemoteAddress) {
    let mut peer = stage.start();
    let mut qp = peer.connect_with(&stage.pd.qp(), options);
    peer.tell(memory);
    let remote = peer.accept(&mut qp);
    use_every_one_sided_opcode(&mut qp, remote);
    (peer, qp, remote)
}

/// Checks WRITE, READ and both atomics on a region of [`TARGET_BYTES`].
pub fn use_every_one_sided_opcode(qp: &mut QueuePair, at: RemoteAddress) {
    let (pd, bytes) = (qp.pd().clone(), pattern(at.address, TARGET_BYTES));
    let buffer = |len| pd.buffer(len).unwrap();
    run(qp, Request::write(holding(qp, &bytes), at));
    same_bytes(run(qp, Request::read(buffer(TARGET_BYTES), at)).data(), &bytes);
    run(qp, Request::write(&1_u64.to_ne_bytes(), at));
    assert_eq!(run(qp, Request::fetch_add(buffer(8), at, 2)).fetched(), Some(1));
    assert_eq!(run(qp, Request::compare_swap(buffer(8), at, 3, 4)).fetched(), Some(3));
    assert_eq!(run(qp, Request::read(buffer(8), at)).data(), 4_u64.to_ne_bytes());
}
