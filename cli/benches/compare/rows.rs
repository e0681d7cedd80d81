//! What is compared with what, and the ratio that each row aims for.

use crate::case::{Metric, Ours, Program};
use crate::mpi;
use crate::peers::{Build, Builds};
use crate::plan::{Probe, Rival, Row};

const LARGE: [(usize, &str); 2] = [(64 << 10, "64 KiB"), (1 << 20, "1 MiB")];
/// Sizes that are not powers of two.
const ODD: [(usize, &str); 6] = [
    (200, "200 B"),
    (700, "700 B"),
    (3_000, "3 kB"),
    (9_000, "9 kB"),
    (300_000, "300 kB"),
    (100_000_000, "100 MB"),
];

pub fn all(builds: &Builds, mpi_builds: &mpi::Settings) -> Vec<Row> {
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
    let mut add = |name: &str, ours, target, rivals| {
        rows.push(Row { name: name.to_owned(), ours, target, rivals });
    };

    let send = Ours::new(Program::Bench, "send", 8, Metric::Messages);
    let (latency, idle) =
        (Ours { metric: Metric::Latency, ..send }, Ours { idle_qps: 10_000, ..send });
    let bulk =
        |operation, memory, size| Ours { operation, memory, size, metric: Metric::Bytes, ..send };
    add("SEND 8 B, rate", send, Some(2.0), ucx("tag_bw"));
    add("SEND 50 B, rate", Ours { size: 50, ..send }, Some(2.0), ucx("tag_bw"));
    add("SEND 8 B, latency", latency, Some(1.33), only("one cache line", Probe::CacheLine));
    add("SEND 8 B, latency", latency, None, ucx("tag_lat"));
    add("SEND 8 B, 10,000 idle QPs", idle, Some(0.9), only("no idle QPs", Probe::NoIdleQps));
    for (size, shown) in LARGE {
        add(&format!("SEND {shown}"), bulk("send", "ordinary", size), Some(2.0), messaging());
    }
    for (size, shown) in ODD {
        add(&format!("SEND {shown}"), bulk("send", "ordinary", size), Some(1.0), ucx("tag_bw"));
    }
    for (size, shown) in &ODD[1..3] {
        let ring = only("a bare ring", Probe::Instead(Program::Ring, ""));
        add(&format!("SEND {shown}"), bulk("send", "ordinary", *size), Some(0.9), ring);
    }
    for (operation, memory, target) in
        [("write", "ordinary", 2.0), ("read", "ordinary", 2.0), ("write", "device", 0.9)]
    {
        for (size, shown) in LARGE {
            let rivals = match memory {
                "device" => only("memcpy", Probe::Instead(Program::Memcpy, "")),
                _ => only("process_vm_writev", Probe::ProcessVmWritev),
            };
            let name = format!("{} {shown}, {memory} memory", operation.to_uppercase());
            add(&name, bulk(operation, memory, size), Some(target), rivals);
        }
    }
    let faa = Ours { operation: "faa", memory: "device", ..send };
    add("FAA, device memory", faa, Some(1.0), ucx("ucp_fadd"));

    let perftest = |program, size, metric| Ours::new(Program::Perftest, program, size, metric);
    add("ib_send_bw 8 B", perftest("ib_send_bw", 8, Metric::Messages), Some(1.5), ucx("tag_bw"));
    for (size, shown) in &ODD[..3] {
        let ours = perftest("ib_send_bw", *size, Metric::Bytes);
        add(&format!("ib_send_bw {shown}"), ours, Some(1.0), ucx("tag_bw"));
    }
    add(
        "ib_write_bw 64 B, 1,000 QPs",
        perftest("ib_write_bw -q 1000 -t 16", 64, Metric::Messages),
        Some(0.5),
        only("one QP", Probe::Instead(Program::Perftest, "ib_write_bw")),
    );
    for (size, shown) in LARGE {
        add(
            &format!("ib_send_bw {shown}"),
            perftest("ib_send_bw", size, Metric::Bytes),
            Some(2.0),
            messaging(),
        );
        for program in ["ib_write_bw", "ib_read_bw"] {
            let rivals = only("process_vm_writev", Probe::ProcessVmWritev);
            add(
                &format!("{program} {shown}"),
                perftest(program, size, Metric::Bytes),
                Some(2.0),
                rivals,
            );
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
        (
            "ib_write_lat",
            0.333,
            only("TCP, polling", Probe::Instead(Program::Twin, "tcp-exchange")),
        ),
    ] {
        add(
            &format!("{operation} 8 B"),
            perftest(operation, 8, Metric::Latency),
            Some(target),
            rivals,
        );
    }

    let verbs = |work, size, metric| Ours::new(Program::Traffic, work, size, metric);
    let (rate, delay) = (Metric::Messages, Metric::Latency);
    let asleep = |work| only("TCP, blocking", Probe::Instead(Program::Twin, work));
    let single = |name, work| only(name, Probe::Instead(Program::Traffic, work));
    for (name, ours, target, rivals) in [
        (
            "1,000 busy QPs, 8 B",
            verbs("stream qps=1000", 8, rate),
            Some(0.5),
            single("one QP", "stream"),
        ),
        (
            "1,000 busy QPs, 4 kB",
            verbs("stream qps=1000", 4000, rate),
            Some(0.5),
            single("one QP", "stream"),
        ),
        (
            "Two threads, 8 B",
            verbs("pairs threads=2", 8, rate),
            Some(1.7),
            single("one thread", "pairs"),
        ),
        (
            "64 processes, 1 kB",
            verbs("exchange ranks=64", 1000, rate),
            Some(1.0),
            asleep("tcp-exchange ranks=64 events=1"),
        ),
        (
            "64 processes on events, 1 kB",
            verbs("exchange ranks=64 events=1", 1000, rate),
            None,
            asleep("tcp-exchange ranks=64 events=1"),
        ),
        (
            "Latency on one core",
            verbs("exchange together=1", 8, delay),
            Some(1.0),
            asleep("tcp-exchange together=1 events=1"),
        ),
        (
            "Latency on events",
            verbs("exchange events=1", 8, delay),
            None,
            asleep("tcp-exchange events=1"),
        ),
        (
            "Latency on events, cores busy",
            verbs("exchange events=1 busy_cores=1", 8, delay),
            None,
            asleep("tcp-exchange events=1 busy_cores=1"),
        ),
        (
            "Latency on events, one busy core",
            verbs("exchange events=1 busy_cores=1 together=1", 8, delay),
            Some(1.0),
            asleep("tcp-exchange events=1 busy_cores=1 together=1"),
        ),
    ] {
        add(name, ours, target, rivals);
    }

    for (program, on, rival) in
        [(Program::Echo, "epoll", "TCP"), (Program::TokioEcho, "tokio", "tokio's TCP")]
    {
        for (clients, ours, theirs) in [
            ("1 client", "verbs 1", "tcp 1"),
            ("4 clients", "verbs 4", "tcp 4"),
            ("32 clients", "verbs 32", "tcp 32"),
        ] {
            let target = if (program, ours) == (Program::Echo, "verbs 1") { 5.0 } else { 2.0 };
            let (ours, rivals) =
                (Ours::new(program, ours, 200, rate), only(rival, Probe::Instead(program, theirs)));
            add(&format!("Echo on {on}, {clients}"), ours, Some(target), rivals);
        }
    }
    add(
        "Echo on epoll, CPU time at 1,000 a second",
        Ours::new(Program::Echo, "verbs 1 900", 200, delay),
        Some(2.0),
        only("TCP", Probe::Instead(Program::Echo, "tcp 1 900")),
    );

    let open_mpi = |settings: &[mpi::Setting]| -> Vec<Rival> {
        settings.iter().map(|it| Rival::new(&it.name, Probe::OpenMpi(it.clone()))).collect()
    };
    let ranks = |work, size, metric| Ours::new(Program::Ranks, work, size, metric);
    for (name, operation, target) in [
        ("comm put 8 B, ordinary window", "put", 5.0),
        ("comm accumulate 8 B, ordinary window", "accumulate", 5.0),
        ("comm put 8 B, allocated window", "allocated-put", 1.0),
        ("comm accumulate 8 B, allocated window", "allocated-accumulate", 2.0),
    ] {
        let ours = ranks(operation, 8, Metric::Messages);
        add(name, ours, Some(target), open_mpi(&mpi_builds.for_windows));
    }
    for (name, ours, target) in [
        ("comm send 8 B, rate", ranks("stream", 8, Metric::Messages), 2.0),
        ("comm send 1 MiB", ranks("stream", 1 << 20, Metric::Bytes), 2.0),
        ("comm send_buffer 1 MiB", ranks("stream-in-place", 1 << 20, Metric::Bytes), 2.0),
        ("comm send 8 B, latency", ranks("ping-pong", 8, Metric::Latency), 1.0),
    ] {
        add(name, ours, Some(target), open_mpi(&mpi_builds.for_messages));
    }
    for (shown, ours, target) in [
        ("8 B, latency", ranks("ping-pong", 8, Metric::Latency), 0.2),
        ("64 KiB", ranks("stream", 64 << 10, Metric::Bytes), 3.0),
        ("1 MiB", ranks("stream", 1 << 20, Metric::Bytes), 3.0),
    ] {
        let ours = Ours { program: Program::OpenMpi, ..ours };
        let rivals = open_mpi(&mpi_builds.on_tcp);
        add(&format!("Open MPI on UCX on bnxt-re, {shown}"), ours, Some(target), rivals);
    }
    rows
}
