//! Finding and running UCX's and libfabric's own benchmarks.

use crate::case::{Metric, Ours, Rig};
use crate::cores::Pinned;
use crate::loopback;
use anyhow::{Context, Result, ensure};
use bnxt_re::Fabric;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const FROM_DEBIAN: &str = "run `apt-get install ucx-utils libfabric-bin libopenmpi-dev`";
const FROM_CONDA: &str = "install conda-forge's with `micromamba create -p PREFIX -c conda-forge \
    ucx libfabric openmpi`, and give PREFIX as --conda or BNXT_RE_CONDA";
const DEBIAN: &str = "/usr/bin";
pub const UCX_ON_VERBS: &str = "rc_verbs,ud_verbs,self";
const PATIENCE: Duration = Duration::from_secs(120);

/// One build of a peer.
#[derive(Clone)]
pub struct Build {
    pub version: String,
    bin: PathBuf,
    /// Where its library is, if that is not where the program would look.
    lib: Option<PathBuf>,
    /// The transports that UCX may use.
    transports: &'static str,
    /// The fabric that it runs on, if it is to use our device.
    fabric: Option<Fabric>,
}

/// Debian's and conda-forge's build of each peer.
pub struct Builds {
    pub ucx: [Build; 2],
    pub libfabric: [Build; 2],
    /// The prefix that holds conda-forge's builds.
    pub conda: PathBuf,
}

impl Builds {
    pub fn find(conda: Option<&Path>) -> Result<Self> {
        let conda = conda.with_context(|| format!("a peer is missing: {FROM_CONDA}"))?;
        let debian = Path::new(DEBIAN);
        for (file, advice) in [
            (debian.join("ucx_perftest"), FROM_DEBIAN),
            (debian.join("fi_pingpong"), FROM_DEBIAN),
            (debian.join("mpicc"), FROM_DEBIAN),
            (conda.join("bin/mpicc"), FROM_CONDA),
            (conda.join("bin/ucx_perftest"), FROM_CONDA),
            (conda.join("lib/libfabric.so.1"), FROM_CONDA),
        ] {
            ensure!(file.exists(), "{} is missing: {advice}", file.display());
        }
        // conda-forge has libfabric's library without its programs.
        let libfabric = |lib| Build::identify(debian, lib, ["fi_info", "--version"], "libfabric:");
        Ok(Self {
            ucx: [Build::of_ucx(debian)?, Build::of_ucx(&conda.join("bin"))?],
            libfabric: [libfabric(None)?, libfabric(Some(conda.join("lib")))?],
            conda: conda.into(),
        })
    }
}

impl Build {
    fn of_ucx(bin: &Path) -> Result<Self> {
        Self::identify(bin, None, ["ucx_info", "-v"], "ersion")
    }

    /// Debian's UCX, on our device.
    pub fn ucx_on_device() -> Result<Self> {
        let build = Self::of_ucx(Path::new(DEBIAN)).context(FROM_DEBIAN)?;
        Ok(Self { transports: UCX_ON_VERBS, fabric: Some(Fabric::private()?), ..build })
    }

    /// Reads the version from the end of the first line that has `label`.
    fn identify(bin: &Path, lib: Option<PathBuf>, ask: [&str; 2], label: &str) -> Result<Self> {
        let (version, fabric) = Default::default();
        let build = Self { version, bin: bin.to_owned(), lib, transports: "sm,self", fabric };
        let text = Running::start(build.command(ask[0]).arg(ask[1]))?.output()?;
        let version =
            text.lines().find(|line| line.contains(label)).and_then(|l| l.rsplit(' ').next());
        let version = version.with_context(|| format!("{} gave no version: {text}", ask[0]))?;
        Ok(Self { version: version.to_owned(), ..build })
    }

    /// The same UCX, on TCP.
    pub fn on_tcp(&self) -> Self {
        Self { transports: "tcp", ..self.clone() }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = match &self.fabric {
            Some(fabric) => on_device(fabric, self.bin.join(program)),
            None => Command::new(self.bin.join(program)),
        };
        command.env("UCX_TLS", self.transports).env_remove("LD_LIBRARY_PATH");
        command.envs(self.lib.iter().map(|lib| ("LD_LIBRARY_PATH", lib)));
        command
    }

    /// Runs a server and a client, each on its core, and gives what the client printed.
    fn duet(&self, program: &str, port: u16, arguments: [String; 2], rig: Rig) -> Result<String> {
        let start = |side: usize| {
            let _pinned = Pinned::to(rig.cpus[side])?;
            Running::start(self.command(program).args(arguments[side].split(' ')))
        };
        let mut server = start(1)?;
        server.wait_until(|| loopback::is_listening(port))?;
        let text = start(0)?.output()?;
        server.output()?;
        Ok(text)
    }

    /// The figure of `ucx_perftest` that matches ours.
    pub fn ucx(&self, test: &str, ours: &Ours, rig: Rig) -> Result<f64> {
        let (size, port) = (ours.size, loopback::fresh_port()?);
        let slowness = if self.transports == "tcp" { 20 } else { 1 };
        let count = iterations(size, ours.metric == Metric::Latency, rig) / slowness;
        let client = format!(
            "{} -p {port} -t {test} -s {size} -n {count} -w {} -f -v",
            loopback::ADDRESS,
            count / 10
        );
        let text = self.duet("ucx_perftest", port, [client, format!("-p {port}")], rig)?;
        Ok(match ours.metric {
            Metric::Latency => column(&text, "50.0_percentile_lat")? * 1e3,
            _ => ours.figure_at(column(&text, "overall_mr")?),
        })
    }

    /// Bytes a second in `fi_pingpong`, which has one message in flight at a time.
    pub fn libfabric(&self, size: usize, rig: Rig) -> Result<f64> {
        let port = loopback::fresh_port()?;
        let test = format!("-p shm -e rdm -S {size} -I {}", iterations(size, true, rig));
        let sides =
            [format!("{test} -P {port} {}", loopback::ADDRESS), format!("{test} -B {port}")];
        Ok(column(&self.duet("fi_pingpong", port, sides, rig)?, "MB/sec")? * 1e6)
    }
}

/// A program under `bnxt-re run`.
pub fn on_device(fabric: &Fabric, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
    command.env(Fabric::VARIABLE, fabric.path()).env("UCX_NET_DEVICES", "bnxt_re0:1");
    command.args(["run", "--"]).arg(program);
    command
}

/// The peers take a count and not a time, so this guesses at their speed.
pub fn iterations(size: usize, is_ping_pong: bool, rig: Rig) -> u64 {
    let nanoseconds = size as f64 / 10.0 + if is_ping_pong { 300.0 } else { 60.0 };
    let trips = if is_ping_pong { 2.0 } else { 1.0 };
    (rig.seconds * 1e9 / (nanoseconds * trips)).max(20.0) as u64
}

/// The number under a heading, in a table whose cells end at commas or spaces.
fn column(text: &str, heading: &str) -> Result<f64> {
    fn cells(line: &str) -> impl Iterator<Item = &str> {
        line.split([',', ' ']).filter(|cell| !cell.is_empty())
    }
    let mut lines = text.lines();
    let at = lines.find_map(|line| cells(line).position(|cell| cell == heading));
    let number = at.and_then(|at| cells(lines.next()?).nth(at)?.parse().ok());
    number.with_context(|| format!("there is no {heading} in:\n{text}"))
}

/// A process that is killed if it is dropped, and its output. A pipe would fill and block it.
pub struct Running(Child, File);

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let output = tempfile::tempfile()?;
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).spawn();
        child.map(|child| Self(child, output)).with_context(|| format!("cannot run {command:?}"))
    }

    /// Waits until something holds, or the process has exited.
    pub fn wait_until(&mut self, holds: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        while !holds() && self.0.try_wait()?.is_none() {
            ensure!(start.elapsed() < PATIENCE, "a peer has hung");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    pub fn output(mut self) -> Result<String> {
        self.wait_until(|| false)?;
        self.1.rewind()?;
        let text = std::io::read_to_string(&self.1)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "a peer failed ({status}):\n{text}");
        Ok(text)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
