//! What is compared with what, and the ratio that each row aims for.

use crate::peers::{Build, Builds};
use crate::{copies, mpi, perftest, waking};
use anyhow::{Context, Result, ensure};
use std::process::{Command, Stdio};

const LARGE: [(usize, &str); 2] = [(64 << 10, "64 KiB"), (1 << 20, "1 MiB")];

/// Where and for how long to measure.
#[derive(Clone, Copy)]
pub struct Rig {
    pub cpus: [usize; 2],
    pub seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Latency,
    Messages,
    Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Program {
    Bench,
    Perftest,
    Ranks,
    /// The rival's own build of Open MPI, on our device.
    OpenMpi,
}

/// A run of one of our programs, and the figure taken from it.
#[derive(Clone, Copy)]
pub struct Ours {
    program: Program,
    /// What it is to do, or which of perftest's programs it is.
    pub operation: &'static str,
    memory: &'static str,
    idle_qps: usize,
    pub size: usize,
    pub metric: Metric,
}

impl Ours {
    /// Gives the figure and the cache line's time.
    fn run(&self, probe: &Probe, rig: Rig) -> Result<(f64, f64)> {
        let Self { program, operation, memory, idle_qps, size, metric } = *self;
        if program != Program::Bench {
            let brief = Rig { seconds: rig.seconds / 10.0, ..rig };
            let send = Self { program: Program::Bench, operation: "send", size: 8, ..*self };
            let (_, cache_line_ns) = send.run(probe, brief)?;
            let figure = match (program, probe) {
                (Program::Ranks, _) => mpi::run_ours(self, rig)?,
                (Program::OpenMpi, Probe::OpenMpi(build)) => build.run_on_device(self, rig)?,
                _ => perftest::run(operation, self, rig)?,
            };
            return Ok((figure, cache_line_ns));
        }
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
    Waking,
    Libfabric(Build),
    ProcessVmWritev,
    Memcpy,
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
                Probe::NoIdleQps => Ours { idle_qps: 0, ..*case }.run(probe, rig)?.0,
                Probe::Ucx(build, test) => build.ucx(test, case, rig)?,
                Probe::UcxRoundTrip(build) => 2.0 * build.ucx("tag_lat", case, rig)?,
                Probe::Waking => waking::nanoseconds(rig)?,
                Probe::Libfabric(build) => build.libfabric(case.size, rig)?,
                Probe::ProcessVmWritev => copies::process_vm_writev(case.size, rig)?,
                Probe::Memcpy => copies::memcpy(case.size, rig)?,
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

pub struct Rival {
    pub name: String,
    pub probe: Probe,
    pub pairs: Vec<Pair>,
}

impl Rival {
    fn new(name: impl Into<String>, probe: Probe) -> Self {
        Self { name: name.into(), probe, pairs: Vec::new() }
    }

    /// The least, the median and the greatest of a figure over the rounds.
    pub fn spread(&self, figure: impl Fn(&Pair) -> f64) -> [f64; 3] {
        let mut values: Vec<f64> = self.pairs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        [values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]]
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

pub fn rows(builds: &Builds) -> Vec<Row> {
    let ucx = |test| -> Vec<Rival> {
        let rival = |build: &Build| {
            Rival::new(format!("UCX {} {test}", build.version), Probe::Ucx(build.clone(), test))
        };
        builds.ucx.iter().map(rival).collect()
    };
    let libfabric = |build: &Build| {
        let name = format!("libfabric {} shm ping-pong", build.version);
        Rival::new(name, Probe::Libfabric(build.clone()))
    };
    let messaging =
        || ucx("tag_bw").into_iter().chain(builds.libfabric.iter().map(libfabric)).collect();
    let only = |name, probe| vec![Rival::new(name, probe)];
    let mut rows = Vec::new();
    let mut add = |name: &str, mut ours: Ours, target, rivals| {
        if ours.operation.starts_with("ib_") {
            ours.program = Program::Perftest;
        }
        rows.push(Row { name: name.to_owned(), ours, target, rivals });
    };

    let send = Ours {
        program: Program::Bench,
        operation: "send",
        memory: "ordinary",
        idle_qps: 0,
        size: 8,
        metric: Metric::Messages,
    };
    let (latency, idle) =
        (Ours { metric: Metric::Latency, ..send }, Ours { idle_qps: 10_000, ..send });
    let bulk =
        |operation, memory, size| Ours { operation, memory, size, metric: Metric::Bytes, ..send };
    add("SEND 8 B, rate", send, Some(2.0), ucx("tag_bw"));
    add("SEND 8 B, latency", latency, Some(1.33), only("one cache line", Probe::CacheLine));
    add("SEND 8 B, latency", latency, None, ucx("tag_lat"));
    add("SEND 8 B, 10,000 idle QPs", idle, Some(0.9), only("no idle QPs", Probe::NoIdleQps));
    for (size, shown) in LARGE {
        add(&format!("SEND {shown}"), bulk("send", "ordinary", size), Some(2.0), messaging());
    }
    for (operation, memory, target) in
        [("write", "ordinary", 2.0), ("read", "ordinary", 2.0), ("write", "device", 0.9)]
    {
        for (size, shown) in LARGE {
            let rivals = match memory {
                "device" => only("memcpy", Probe::Memcpy),
                _ => only("process_vm_writev", Probe::ProcessVmWritev),
            };
            let name = format!("{} {shown}, {memory} memory", operation.to_uppercase());
            add(&name, bulk(operation, memory, size), Some(target), rivals);
        }
    }
    let faa = Ours { operation: "faa", memory: "device", ..send };
    add("FAA, device memory", faa, Some(1.0), ucx("ucp_fadd"));

    add("ib_send_bw 8 B", Ours { operation: "ib_send_bw", ..send }, Some(1.0), ucx("tag_bw"));
    for (size, shown) in LARGE {
        add(
            &format!("ib_send_bw {shown}"),
            bulk("ib_send_bw", "ordinary", size),
            Some(2.0),
            messaging(),
        );
        for program in ["ib_write_bw", "ib_read_bw"] {
            let rivals = only("process_vm_writev", Probe::ProcessVmWritev);
            add(&format!("{program} {shown}"), bulk(program, "ordinary", size), Some(2.0), rivals);
        }
    }
    let on_tcp = |build: &Build| {
        Rival::new(
            format!("UCX {} TCP round trip", build.version),
            Probe::UcxRoundTrip(build.on_tcp()),
        )
    };
    for (operation, target, rivals) in [
        ("ib_send_lat", 2.0, ucx("tag_lat")),
        ("ib_read_lat", 0.1, builds.ucx.iter().map(on_tcp).collect()),
        ("ib_atomic_lat", 0.1, builds.ucx.iter().map(on_tcp).collect()),
        ("ib_write_lat", 1.3, only("waking a thread", Probe::Waking)),
    ] {
        add(&format!("{operation} 8 B"), Ours { operation, ..latency }, Some(target), rivals);
    }

    let open_mpi = |settings: &[mpi::Setting]| -> Vec<Rival> {
        settings.iter().map(|it| Rival::new(&it.name, Probe::OpenMpi(it.clone()))).collect()
    };
    let ranks =
        |operation, size, metric| Ours { program: Program::Ranks, operation, size, metric, ..send };
    for (name, operation, target) in [
        ("comm put 8 B, ordinary window", "put", 5.0),
        ("comm accumulate 8 B, ordinary window", "accumulate", 5.0),
        ("comm put 8 B, allocated window", "allocated-put", 1.0),
        ("comm accumulate 8 B, allocated window", "allocated-accumulate", 2.0),
    ] {
        let ours = ranks(operation, 8, Metric::Messages);
        add(name, ours, Some(target), open_mpi(&builds.open_mpi.for_windows));
    }
    for (name, ours, target) in [
        ("comm send 8 B, rate", ranks("stream", 8, Metric::Messages), 2.0),
        ("comm send 1 MiB", ranks("stream", 1 << 20, Metric::Bytes), 2.0),
        ("comm send_buffer 1 MiB", ranks("stream-in-place", 1 << 20, Metric::Bytes), 2.0),
        ("comm send 8 B, latency", ranks("ping-pong", 8, Metric::Latency), 1.0),
    ] {
        add(name, ours, Some(target), open_mpi(&builds.open_mpi.for_messages));
    }
    for (shown, ours, target) in [
        ("8 B, latency", ranks("ping-pong", 8, Metric::Latency), 0.2),
        ("64 KiB", ranks("stream", 64 << 10, Metric::Bytes), 3.0),
        ("1 MiB", ranks("stream", 1 << 20, Metric::Bytes), 3.0),
    ] {
        let ours = Ours { program: Program::OpenMpi, ..ours };
        let rivals = open_mpi(&builds.open_mpi.on_tcp);
        add(&format!("Open MPI on UCX on bnxt-re, {shown}"), ours, Some(target), rivals);
    }
    rows
}
