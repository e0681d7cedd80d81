//! Two ranks of `comm`, and the same loops on each build and setting of Open MPI, which may run on
//! our device too.

use crate::case::{Ours, Rig};
use crate::peers::{self, Running};
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Open MPI takes UCX only for Mellanox's devices, unless it is told `any`.
const UCX: &str = "pml=ucx osc=ucx pml_ucx_tls=any pml_ucx_devices=any";

/// One build of Open MPI with one choice of components.
#[derive(Clone)]
pub struct Setting {
    pub name: String,
    mpirun: PathBuf,
    program: PathBuf,
    components: &'static str,
    /// The transports that UCX may use.
    transports: &'static str,
}

/// The settings that are worth trying on one host.
pub struct Settings {
    pub for_windows: Vec<Setting>,
    pub for_messages: Vec<Setting>,
    pub on_tcp: Vec<Setting>,
}

impl Settings {
    /// Compiles `ranks.c` for Debian's build and for conda-forge's.
    pub fn compile(conda: &Path) -> Result<Self> {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/ranks.c");
        let build = |bin: &Path, name: &str| -> Result<_> {
            let (mpirun, program) =
                (bin.join("mpirun"), Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
            let mut compile = Command::new(bin.join("mpicc"));
            compile.env("OMPI_CC", "cc").args(["-O2", source, "-o"]).arg(&program);
            Running::start(&mut compile).context("is Open MPI installed?")?.output()?;
            let text = Running::start(Command::new(&mpirun).arg("--version"))?.output()?;
            let version = text.split_whitespace().nth(3).context("mpirun gave no version")?;
            let version = version.to_owned();
            Ok(move |label, components| Setting {
                name: format!("Open MPI {version}, {label}"),
                mpirun: mpirun.clone(),
                program: program.clone(),
                components,
                transports: "sm,self",
            })
        };
        let debian = build(Path::new("/usr/bin"), "ranks-debian")?;
        let conda = build(&conda.join("bin"), "ranks-conda")?;
        let shared =
            [debian("vader", "pml=ob1 btl=self,vader"), conda("sm", "pml=ob1 btl=self,sm")];
        let pt2pt = debian("pt2pt", "pml=ob1 btl=self,vader osc=pt2pt");
        let ucx = conda("UCX", UCX);
        let on_tcp = [debian, conda].into_iter().flat_map(|build| {
            let own = build("TCP", "pml=ob1 btl=self,tcp btl_tcp_if_include=lo");
            [own, Setting { transports: "tcp,self", ..build("UCX on TCP", UCX) }]
        });
        Ok(Self {
            for_windows: [&shared[..], &[pt2pt, ucx.clone()]].concat(),
            for_messages: [&shared[..], &[ucx]].concat(),
            on_tcp: on_tcp.collect(),
        })
    }
}

impl Setting {
    pub fn run(&self, ours: &Ours, rig: Rig) -> Result<f64> {
        self.launch(&mut Command::new(&self.mpirun), ours, rig)
    }

    /// The figure of the same build over UCX, with our device as its only way between the ranks.
    pub fn run_on_device(&self, ours: &Ours, rig: Rig) -> Result<f64> {
        let fabric = Fabric::private()?;
        let on_verbs = Self { components: UCX, transports: peers::UCX_ON_VERBS, ..self.clone() };
        on_verbs.launch(&mut peers::on_device(&fabric, &self.mpirun), ours, rig)
    }

    fn launch(&self, command: &mut Command, ours: &Ours, rig: Rig) -> Result<f64> {
        for (name, value) in self.components.split(' ').filter_map(|pair| pair.split_once('=')) {
            command.env(format!("OMPI_MCA_{name}"), value);
        }
        command.env("UCX_TLS", self.transports).env_remove("LD_LIBRARY_PATH");
        command.args(["--allow-run-as-root", "-n", "2", "--bind-to", "core"]);
        figure(command.arg(&self.program), ours, rig)
    }
}

/// The figure of `ranks.rs`, under `bnxt-re run`. Its threads are not pinned.
pub fn run_ours(ours: &Ours, rig: Rig) -> Result<f64> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
    command.args(["run", "--ranks", "2", "--"]).arg(std::env::current_exe()?);
    figure(command.arg("--rank"), ours, rig)
}

fn figure(command: &mut Command, ours: &Ours, rig: Rig) -> Result<f64> {
    command.args([ours.operation, &ours.size.to_string(), &rig.seconds.to_string()]);
    ours.figure_in(&Running::start(command)?.output()?)
}
