//! Runs programs on a fabric of the test's own, as a user who is not root, with `ulimit -l 64`.
//!
//! ```ignore
//! let (lab, port) = (Lab::new(Stack::Debian), free_port());
//! let line = format!("ibv_rc_pingpong -g 3 -p {port}");
//! let server = lab.start(&line).listening_on(port);
//! let client = lab.run(&format!("{line} 127.0.0.1"));
//! assert_eq!(client.counters.requested.sends, server.finish().counters.served.sends);
//! ```

use crate::activity::Activity;
use crate::network::Host;
use bnxt_re::Counters;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use std::env::consts::ARCH;
use std::fs::{self, File, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;

/// A distribution's build of rdma-core and the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    Debian,
    Conda,
    /// conda-forge's too, in a prefix of its own, since Open MPI has the same file names.
    Mpich,
}

impl Stack {
    pub const BOTH: [Self; 2] = [Self::Debian, Self::Conda];

    /// The folder above its `bin`, `lib` and `include`.
    pub fn prefix(self) -> PathBuf {
        match self {
            Self::Debian => "/usr".into(),
            Self::Conda => std::env::var_os("BNXT_RE_CONDA").expect("BNXT_RE_CONDA is set").into(),
            Self::Mpich => std::env::var_os("BNXT_RE_MPICH").expect("BNXT_RE_MPICH is set").into(),
        }
    }
}

/// A path from the root of the repository. Only the test can read it, not its programs.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A TCP port that is free, that no other test is given, and outside the kernel's ephemeral range.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || 10_000 + (std::process::id() * 211 + TAKEN.fetch_add(1, Relaxed)) % 20_000;
    let mut ports = std::iter::repeat_with(|| next() as u16);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// One test's fabric, and the working folder of its programs.
pub struct Lab {
    stack: Stack,
    folder: TempDir,
    options: Vec<String>,
    variables: Vec<(String, String)>,
    host: Option<Host>,
    /// The user that programs run as, if the test is root.
    user: u32,
    started: AtomicU32,
}

impl Lab {
    pub fn new(stack: Stack) -> Self {
        let folder = TempDir::with_prefix("bnxt-re-lab-").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let (options, variables) = Default::default();
        Self { stack, folder, options, variables, host: None, user: NOBODY, started: 0.into() }
            .with_built("bnxt-re")
    }

    /// Runs its programs on a host, and gives their device the host's address.
    pub fn on(self, host: &Host) -> Self {
        self.inside(host).options(&format!("--address {}", host.address()))
    }

    /// Runs its programs on a host, and gives their device no address.
    pub fn inside(self, host: &Host) -> Self {
        Self { host: Some(host.clone()), ..self }
    }

    /// Runs its programs as root, for a test that only root runs.
    pub fn run_as_root(self) -> Self {
        Self { user: 0, ..self }
    }

    /// A shell on the lab's host, as the lab's user.
    fn shell(&self) -> Command {
        let Some(host) = &self.host else {
            let mut command = Command::new("/bin/sh");
            if geteuid().is_root() {
                command.uid(self.user).gid(self.user);
            }
            return command;
        };
        let mut command = host.enter();
        command.args(["-S", "-G"].map(|option| format!("{option}{}", self.user)));
        command.args(["env", "-C"]).arg(self.path()).arg("/bin/sh");
        command
    }

    /// Copies in a program from the build folder, which the user may not be able to reach.
    pub fn with_built(self, path: &str) -> Self {
        let built = Path::new(env!("CARGO_BIN_EXE_bnxt-re")).with_file_name(path);
        self.bring(&built, built.file_name().unwrap());
        self
    }

    /// Copies in any program, as `./NAME`.
    pub fn bring(&self, built: &Path, name: impl AsRef<Path>) {
        let here = self.path().join(name);
        // A copy made by this process could be held open by another thread's child, and executing
        // it would then fail with ETXTBSY.
        if fs::hard_link(built, &here).is_err() {
            assert!(Command::new("cp").arg(built).arg(here).status().unwrap().success());
        }
    }

    /// Adds options of `bnxt-re run`, such as `--driver stock`.
    pub fn options(mut self, options: &str) -> Self {
        self.options.extend(options.split_whitespace().map(String::from));
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    /// The programs' working folder and home.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Compiles C or C++ files of the repository against this stack, as `./NAME`.
    pub fn compile(&self, name: &str, sources: &[&str], flags: &str) {
        let is_c = sources.iter().all(|file| file.ends_with(".c"));
        let mut compiler = Command::new(if is_c { "cc" } else { "c++" });
        compiler.args(["-O1", "-g", "-pthread", "-o"]).arg(self.path().join(name));
        compiler.args(sources.iter().map(|file| source(file)));
        if self.stack != Stack::Debian {
            let prefix = self.stack.prefix().display().to_string();
            compiler.args([format!("-I{prefix}/include"), format!("-L{prefix}/lib")]);
            compiler.arg(format!("-Wl,--disable-new-dtags,-rpath,{prefix}/lib"));
        }
        let output = compiler.args(flags.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    /// Starts a command line, which is split as a shell would. The stack's programs come first.
    pub fn start(&self, line: &str) -> Running {
        let number = self.started.fetch_add(1, Relaxed);
        let [log, stats] = ["log", "json"].map(|kind| self.path().join(format!("{number}.{kind}")));
        let output = File::create(&log).unwrap();
        let mut command = self.shell();
        command.args(["-c", "ulimit -l 64 && exec ./bnxt-re run \"$@\"", "sh"]);
        command.args(&self.options).arg("--stats").arg(&stats).arg("--");
        command.args(shlex::split(line).expect("balanced quotes"));
        let path = format!("{}/bin:/usr/bin:/bin:/usr/sbin", self.stack.prefix().display());
        command.env_clear().env("PATH", path).env("HOME", self.path()).env("TMPDIR", self.path());
        command.env("BNXT_RE_FABRIC", self.path().join("fabric")).envs(self.variables.clone());
        sanitize(&mut command);
        command.current_dir(self.path()).process_group(0).stdin(Stdio::null());
        command.stdout(output.try_clone().unwrap()).stderr(output);
        let host = self.host.clone();
        Running { line: line.into(), child: command.spawn().unwrap(), log, stats, host }
    }

    /// Runs a command line, which must succeed.
    pub fn run(&self, line: &str) -> Finished {
        self.start(line).finish()
    }

    /// Whether a program holds an rdma_cm port: a lock on the lower half of the fabric's file.
    fn has_bound(&self) -> bool {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: 0, l_len: 1 << 62, l_pid: 0 };
        let Ok(ports) = File::open(self.path().join("fabric/ports")) else { return false };
        fcntl(ports, FcntlArg::F_OFD_GETLK(&mut lock)).unwrap();
        i32::from(lock.l_type) != libc::F_UNLCK
    }

    /// Compiles the self-checking MPI program, as `./mpi`.
    pub fn compile_mpi(&self) {
        self.compile_with_mpi("mpi");
    }

    /// Compiles a C file of `programs` against the stack's MPI, as `./NAME`.
    pub fn compile_with_mpi(&self, name: &str) {
        let flags = match self.stack {
            Stack::Debian => &format!("-I/usr/include/{ARCH}-linux-gnu/openmpi -lmpi"),
            Stack::Conda | Stack::Mpich => "-lmpi",
        };
        self.compile(name, &[&format!("tests/clients/programs/{name}.c")], flags);
    }

    /// Runs four ranks of it, with these options of `mpirun`.
    pub fn run_mpi(&self, options: &str) -> Finished {
        self.compile_mpi();
        let finished = self.run(&format!("mpirun -n 4 --oversubscribe {options} ./mpi"));
        assert_eq!(finished.output.matches("of 4 is right").count(), 4);
        finished
    }
}

/// A program under the launcher. Dropping it kills it.
pub struct Running {
    line: String,
    child: Child,
    log: PathBuf,
    stats: PathBuf,
    host: Option<Host>,
}

pub struct Finished {
    pub status: ExitStatus,
    /// Standard output and standard error together.
    pub output: String,
    /// The totals of all its processes and devices.
    pub counters: Counters,
}

impl Running {
    /// What it has written so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    fn poll<T>(&mut self, what: &str, mut check: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let has_ended = self.child.try_wait().unwrap().is_some();
            if let Some(found) = check(self) {
                return found;
            }
            assert!(!has_ended && Instant::now() < deadline, "`{}` did not {what}", self.line);
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits until something is true. The program must not end first.
    pub fn until(mut self, what: &str, mut is_true: impl FnMut(&Self) -> bool) -> Self {
        self.poll(what, |running| is_true(running).then_some(()));
        self
    }

    /// Waits until it listens on a TCP port, without connecting to it.
    pub fn listening_on(self, port: u16) -> Self {
        let suffix = format!(":{port:04X}");
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&suffix) && fields[3] == "0A"
        };
        let pid = self.host.as_ref().map_or_else(std::process::id, Host::pid);
        self.until("listen", |_| {
            let tables = ["tcp", "tcp6"].map(|name| format!("/proc/{pid}/net/{name}")).into_iter();
            tables.flat_map(fs::read_to_string).any(|table| table.lines().any(listens))
        })
    }

    /// Waits until it has bound an rdma_cm port, and has then slept or spun for a while. A bound
    /// port is not enough: a server has yet to listen, and riostream sets its options later still.
    pub fn listening_on_cm(self, lab: &Lab) -> Self {
        const SPINNING_TICKS: u64 = 5;
        let bound = self.until("bind", |_| lab.has_bound());
        let group = bound.child.id();
        let first = Activity::of_group(group);
        let mut last = first;
        bound.until("wait for a client", |_| {
            let before = std::mem::replace(&mut last, Activity::of_group(group));
            !(before.is_busy || last.is_busy) || last.ticks >= first.ticks + SPINNING_TICKS
        })
    }

    /// Waits for the program to exit, with any status.
    pub fn wait(mut self) -> Finished {
        let status = self.poll("end", |running| running.child.try_wait().unwrap());
        let stats: serde_json::Value =
            serde_json::from_slice(&fs::read(&self.stats).unwrap()).expect("the launcher's JSON");
        let counters = serde_json::from_value(stats["total"].clone()).unwrap();
        Finished { status, output: self.output(), counters }
    }

    /// Waits for the program to exit, which it must do successfully.
    pub fn finish(self) -> Finished {
        let (line, finished) = (self.line.clone(), self.wait());
        assert!(finished.status.success(), "`{line}` failed ({})", finished.status);
        finished
    }

    /// As [`Self::finish`], but it is stopped if it has not ended in a few seconds.
    pub fn finish_or_stop(mut self) -> Finished {
        let deadline = Instant::now() + Duration::from_secs(3);
        let has_ended = self.poll("end", |running| {
            let has_ended = running.child.try_wait().unwrap().is_some();
            (has_ended || Instant::now() > deadline).then_some(has_ended)
        });
        if has_ended { self.finish() } else { self.stop() }
    }

    /// Ends a server that would run for ever.
    pub fn stop(self) -> Finished {
        let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
        // The test runner shows this if the test fails.
        println!("$ {}\n{}", self.line, self.output());
    }
}

/// Loads the runtime that `scripts/sanitize` names. Other people's programs are not ours to check
/// for leaks.
pub fn sanitize(command: &mut Command) {
    if let Some(runtime) = std::env::var_os("BNXT_RE_SANITIZER") {
        let options = std::env::var("ASAN_OPTIONS").unwrap_or_default() + ":detect_leaks=0";
        command.env("LD_PRELOAD", runtime).env("ASAN_OPTIONS", options);
    }
}
