//! A guest with Linux's Soft-RoCE, which runs command lines as they are given to it.

use crate::harness::{Lab, source};
use crate::network::{Family, Host, MTU};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::cell::Cell;
use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

/// The guest's processor is emulated, and may be very slow.
const TIMEOUT: Duration = Duration::from_secs(240);

/// Runs each `guest/N.sh` as it appears.
const SERVER: &str = r#"n=0
while :; do
    until [ -e guest/$n.sh ]; do sleep 0.1; done
    (sh guest/$n.sh >guest/$n.log 2>&1; echo $? >guest/$n.status) &
    n=$((n + 1))
done"#;

pub struct Guest {
    machine: Child,
    folder: PathBuf,
    started: Cell<u32>,
}

impl Guest {
    /// Boots it at the other end of a new host's only interface, in the folder of a lab.
    pub fn boot(host: &Host, lab: &Lab) -> Self {
        host.administer("ip tuntap add eth0 mode tap");
        host.configure();
        let folder = lab.path().join("guest");
        fs::create_dir(&folder).unwrap();
        let (log, mut command) = (File::create(folder.join("boot.log")).unwrap(), host.enter());
        // The pingpongs give up after half a second, so other work must not hold it up.
        command
            .args(["nice", "-n", "-10", "env", "-C"])
            .arg(lab.path())
            .arg(source("scripts/soft-roce-guest"));
        command.args(["--tap", "eth0", "--timeout", "1800", "--", "sh", "-c", SERVER]);
        command.stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        let guest = Self { machine: command.spawn().unwrap(), folder, started: 0.into() };
        let address = Self::address(Family::V6);
        guest.run(&format!(
            "ip link set eth0 mtu {MTU} && ip address add {address}/64 dev eth0 &&
            until grep -qs 2001:0db8 /sys/class/infiniband/rxe0/ports/1/gids/2; do sleep 0.1; done"
        ));
        guest
    }

    pub fn address(family: Family) -> IpAddr {
        family.address(2)
    }

    pub fn gid_index(family: Family) -> u8 {
        match family {
            Family::V4 => 1,
            Family::V6 => 2,
        }
    }

    pub fn start(&self, line: &str) -> Job<'_> {
        let stem = self.folder.join(self.started.replace(self.started.get() + 1).to_string());
        fs::write(&stem, line).unwrap();
        fs::rename(&stem, stem.with_extension("sh")).unwrap();
        Job { guest: self, stem }
    }

    /// Runs a command line, which must succeed, and gives its output.
    pub fn run(&self, line: &str) -> String {
        self.start(line).finish()
    }

    /// Waits until a command prints something.
    pub fn until(&self, line: &str) {
        self.run(&format!("until {line} | grep -q .; do sleep 0.1; done"));
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.machine.id() as i32), Signal::SIGTERM);
        let _ = self.machine.wait();
        println!("{}", read(&self.folder.join("boot.log")));
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

/// A command line that the guest has been given.
pub struct Job<'a> {
    guest: &'a Guest,
    stem: PathBuf,
}

impl Job<'_> {
    fn read(&self, kind: &str) -> String {
        read(&self.stem.with_extension(kind))
    }

    /// Waits for the command to succeed, and returns its output.
    pub fn finish(self) -> String {
        let deadline = Instant::now() + TIMEOUT;
        while self.read("status").is_empty() {
            let boot = read(&self.guest.folder.join("boot.log"));
            assert!(!boot.contains("soft-roce-guest: "), "the guest has stopped");
            assert!(Instant::now() < deadline, "`{}` did not end", self.read("sh"));
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(self.read("status").trim(), "0", "`{}` failed", self.read("sh"));
        self.read("log")
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        println!("guest$ {}\n{}", self.read("sh"), self.read("log"));
    }
}
