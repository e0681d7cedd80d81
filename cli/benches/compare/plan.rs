//! How each side of a comparison is measured, and what the rounds add up to.

use crate::case::{Metric, Ours, Program, Rig};
use crate::peers::Build;
use crate::{copies, mpi, perftest, traffic};
use anyhow::{Context, Result, ensure};
use std::process::{Command, Stdio};

impl Ours {
    pub fn figure(&self, rig: Rig) -> Result<f64> {
        match self.program {
            Program::Bench => Ok(self.bench(rig)?.0),
            Program::Perftest => perftest::run(self.operation, self, rig),
            Program::Ranks => mpi::run_ours(self, rig),
            Program::Traffic => traffic::on_device(self, rig),
            Program::Twin => traffic::alone(self, rig),
            Program::Ucx => Build::ucx_on_device()?.ucx(self.operation, self, rig),
            Program::Memcpy => copies::memcpy(self.size, rig),
            Program::OpenMpi => unreachable!("it runs only beside the build that it uses"),
        }
    }

    /// Gives the figure and the cache line's time.
    fn run(&self, probe: &Probe, rig: Rig) -> Result<(f64, f64)> {
        if self.program == Program::Bench {
            return self.bench(rig);
        }
        let brief = Rig { seconds: rig.seconds / 10.0, ..rig };
        let (_, cache_line_ns) = Self::new(Program::Bench, "send", 8, self.metric).bench(brief)?;
        let figure = match (self.program, probe) {
            (Program::OpenMpi, Probe::OpenMpi(build)) => build.run_on_device(self, rig)?,
            _ => self.figure(rig)?,
        };
        Ok((figure, cache_line_ns))
    }

    fn bench(&self, rig: Rig) -> Result<(f64, f64)> {
        let Self { operation, memory, idle_qps, size, metric, .. } = *self;
        let arguments = format!(
            "bench {operation} --size {size} --memory {memory} --idle-qps {idle_qps} \
             --seconds {} --json",
            rig.seconds
        );
        let mut command = Command::new(env!("CARGO_BIN_EXE_bnxt-re"));
        let output = command.args(arguments.split(' ')).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "`bnxt-re {arguments}` failed");
        let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        let field = |name| report[name].as_f64().with_context(|| format!("no {name} in {report}"));
        let figure = match metric {
            Metric::Latency => "latency_ns",
            Metric::Messages => "messages_per_second",
            Metric::Bytes => "bytes_per_second",
        };
        Ok((field(figure)?, field("cache_line_ns")?))
    }
}

/// A way to get the figure that ours is divided by.
pub enum Probe {
    CacheLine,
    NoIdleQps,
    Ucx(Build, &'static str),
    /// Twice UCX's latency.
    UcxRoundTrip(Build),
    /// Another program or operation, with the same size and metric.
    Instead(Program, &'static str),
    Libfabric(Build),
    ProcessVmWritev,
    OpenMpi(mpi::Setting),
}

/// Two figures that were measured one straight after the other.
pub struct Pair {
    pub ours: f64,
    pub theirs: f64,
    pub cache_line_ns: f64,
}

impl Pair {
    pub fn measure(case: &Ours, probe: &Probe, ours_first: bool, rig: Rig) -> Result<Self> {
        let rival = || -> Result<Option<f64>> {
            Ok(Some(match probe {
                Probe::CacheLine => return Ok(None),
                Probe::NoIdleQps => Ours { idle_qps: 0, ..*case }.figure(rig)?,
                Probe::Ucx(build, test) => build.ucx(test, case, rig)?,
                Probe::UcxRoundTrip(build) => 2.0 * build.ucx("tag_lat", case, rig)?,
                &Probe::Instead(program, operation) => {
                    Ours { program, operation, ..*case }.figure(rig)?
                }
                Probe::Libfabric(build) => build.libfabric(case.size, rig)?,
                Probe::ProcessVmWritev => copies::process_vm_writev(case.size, rig)?,
                Probe::OpenMpi(setting) => setting.run(case, rig)?,
            }))
        };
        let ((ours, cache_line_ns), theirs) = if ours_first {
            (case.run(probe, rig)?, rival()?)
        } else {
            let theirs = rival()?;
            (case.run(probe, rig)?, theirs)
        };
        Ok(Self { ours, theirs: theirs.unwrap_or(cache_line_ns), cache_line_ns })
    }

    pub fn ratio(&self) -> f64 {
        self.ours / self.theirs
    }
}

/// The least, the median and the greatest.
pub fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
}

pub struct Rival {
    pub name: String,
    pub probe: Probe,
    pub pairs: Vec<Pair>,
}

impl Rival {
    pub fn new(name: impl Into<String>, probe: Probe) -> Self {
        Self { name: name.into(), probe, pairs: Vec::new() }
    }

    pub fn spread(&self, figure: impl Fn(&Pair) -> f64) -> [f64; 3] {
        spread(self.pairs.iter().map(figure))
    }

    pub fn ratio(&self) -> f64 {
        self.spread(Pair::ratio)[1]
    }
}

pub struct Row {
    pub name: String,
    pub ours: Ours,
    /// The least ratio wanted or, for a latency, the greatest.
    pub target: Option<f64>,
    pub rivals: Vec<Rival>,
}

impl Row {
    /// A ratio, turned so that more is better.
    fn merit(&self, ratio: f64) -> f64 {
        if self.ours.metric == Metric::Latency { -ratio } else { ratio }
    }

    /// The rival against which ours does worst.
    pub fn hardest(&self) -> &Rival {
        let order =
            |a: &&Rival, b: &&Rival| self.merit(a.ratio()).total_cmp(&self.merit(b.ratio()));
        self.rivals.iter().min_by(order).expect("every row has a rival")
    }

    pub fn is_met(&self) -> Option<bool> {
        self.target.map(|target| self.merit(self.hardest().ratio()) >= self.merit(target))
    }
}
