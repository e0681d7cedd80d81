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
            Program::Echo | Program::TokioEcho => traffic::echo(self, rig),
            Program::Ring => traffic::ring(self, rig),
            Program::OpenMpi => unreachable!("it runs only beside the build that it uses"),
        }
    }

    /// Gives the figure and the cache line's time.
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

/// The time that a cache line now takes from one core to the other.
pub fn cache_line_ns(rig: Rig) -> Result<f64> {
    let brief = Rig { seconds: rig.seconds / 10.0, ..rig };
    Ok(Ours::new(Program::Bench, "send", 8, Metric::Messages).bench(brief)?.1)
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

/// A cache line takes 50 to 130 ns between cores that share a cache, and over 200 between others.
const DISTANT_NS: f64 = 170.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Close,
    Distant,
}

impl Placement {
    pub const BOTH: [Self; 2] = [Self::Close, Self::Distant];
}

/// Two figures that were measured one straight after the other.
pub struct Pair {
    pub ours: f64,
    pub theirs: f64,
    /// Before, between and after the two.
    pub cache_line_ns: [f64; 3],
}

impl Pair {
    /// `line` has the cache line's last known time.
    pub fn measure(
        case: &Ours,
        probe: &Probe,
        ours_first: bool,
        line: &mut f64,
        rig: Rig,
    ) -> Result<Self> {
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
        let own = || match (case.program, probe) {
            (Program::OpenMpi, Probe::OpenMpi(build)) => build.run_on_device(case, rig),
            _ => case.figure(rig),
        };
        let (ours, between, theirs) = if ours_first {
            (own()?, cache_line_ns(rig)?, rival()?)
        } else {
            let (theirs, between) = (rival()?, cache_line_ns(rig)?);
            (own()?, between, theirs)
        };
        let before = std::mem::replace(line, cache_line_ns(rig)?);
        Ok(Self {
            ours,
            theirs: theirs.unwrap_or(between),
            cache_line_ns: [before, between, *line],
        })
    }

    /// `None` if the cores moved during the pair.
    fn placement(&self) -> Option<Placement> {
        let of = |ns| if ns < DISTANT_NS { Placement::Close } else { Placement::Distant };
        let [before, between, after] = self.cache_line_ns.map(of);
        (before == between && between == after).then_some(between)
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

    /// The medians of the pairs that had this placement, if any did.
    fn outcome(&self, placement: Placement) -> Option<Outcome<'_>> {
        let pairs = || self.pairs.iter().filter(|pair| pair.placement() == Some(placement));
        let median = |figure: fn(&Pair) -> f64| spread(pairs().map(figure))[1];
        pairs().next().map(|_| Outcome {
            rival: &self.name,
            ours: median(|pair| pair.ours),
            ratio: median(Pair::ratio),
            cache_line_ns: median(|pair| pair.cache_line_ns[1]),
            pairs: pairs().count(),
        })
    }
}

/// A row's result with one placement of the cores.
pub struct Outcome<'a> {
    pub rival: &'a str,
    pub ours: f64,
    pub ratio: f64,
    pub cache_line_ns: f64,
    pub pairs: usize,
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

    /// The outcome against the rival with which ours does worst.
    pub fn outcome(&self, placement: Placement) -> Option<Outcome<'_>> {
        self.worst_of(self.rivals.iter().filter_map(|rival| rival.outcome(placement)))
    }

    /// The worse of the two placements' outcomes.
    pub fn worst(&self) -> Option<Outcome<'_>> {
        self.worst_of(Placement::BOTH.into_iter().filter_map(|it| self.outcome(it)))
    }

    fn worst_of<'a>(&self, all: impl Iterator<Item = Outcome<'a>>) -> Option<Outcome<'a>> {
        all.min_by(|a, b| self.merit(a.ratio).total_cmp(&self.merit(b.ratio)))
    }

    pub fn misses(&self, outcome: &Outcome<'_>) -> bool {
        self.target.is_some_and(|target| self.merit(outcome.ratio) < self.merit(target))
    }
}
