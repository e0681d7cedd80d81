//! libfabric's verbs provider, alone and under Open MPI.

use crate::harness::{Lab, Stack, free_port};

/// conda has only the library, so Debian's tool runs on it.
fn pingpong(options: &str, sizes: &[u64]) {
    for stack in Stack::BOTH {
        let lab = Lab::new(stack).env("LD_LIBRARY_PATH", stack.prefix().join("lib").display());
        let version = if stack == Stack::Conda { "libfabric: 2." } else { "libfabric: 1." };
        assert!(lab.run("fi_info --version").output.contains(version));
        for size in sizes {
            let (line, port) = (format!("fi_pingpong -c -I 20 -S {size} {options}"), free_port());
            let server = lab.start(&format!("{line} -B {port}")).listening_on(port);
            let mut counters = lab.run(&format!("{line} -P {port} 127.0.0.1")).counters;
            counters += server.finish().counters;
            assert!(counters.served.sends >= 40 && counters.served.bytes >= 40 * size, "{line}");
        }
    }
}

#[test]
fn msg() {
    pingpong("-p verbs -e msg", &[8, 1 << 20]);
}

#[test]
fn rxm() {
    pingpong("-p 'verbs;ofi_rxm' -e rdm -m tagged", &[8, 1 << 20]);
}

#[test]
fn dgram() {
    pingpong("-p verbs -e dgram", &[8, 4000]);
}

fn open_mpi(stack: Stack) {
    let provider = "--mca mtl_ofi_provider_include 'verbs;ofi_rxm'";
    let finished = Lab::new(stack).run_mpi(&format!("--mca pml cm --mca mtl ofi {provider}"));
    assert!(finished.counters.requested.bytes > 32 << 20 && finished.counters.served.reads > 0);
}

#[test]
fn open_mpi_4() {
    open_mpi(Stack::Debian);
}

#[test]
fn open_mpi_5() {
    open_mpi(Stack::Conda);
}
