//! Debian's perftest, on our driver.

use crate::harness::{Lab, Stack, free_port};
use bnxt_re::Traffic;

const ITERATIONS: u64 = 20;

/// Runs a tool with each set of options, which is given with its number of sizes or of QPs.
fn measure(tool: &str, count: fn(Traffic) -> u64, cases: &[(&str, u64)]) {
    for &(options, rounds) in cases {
        let (lab, port) = (Lab::new(Stack::Debian), free_port());
        let line = format!("{tool} -F -n {ITERATIONS} -p {port} {options}");
        let uses_cm = options.contains("-R");
        let server = match lab.start(&line) {
            server if uses_cm => server.listening_on_cm(&lab),
            server => server.listening_on(port),
        };
        let client = lab.run(&format!("{line} 127.0.0.1"));
        let (asked, served) = (client.counters.requested, server.finish().counters.served);
        // Under `-R` the two also agree on the test by SENDs.
        let least = rounds * ITERATIONS;
        assert!(count(asked) == least || uses_cm && count(asked) > least, "{line}: {asked:?}");
        assert_eq!(count(served), count(asked), "{line}");
    }
}

/// `-a` doubles the size from 2 bytes to 8 MiB.
const ALL_SIZES: (&str, u64) = ("-a", 23);

#[test]
fn send() {
    let sends = |traffic: Traffic| traffic.sends;
    let cases = [ALL_SIZES, ("-R", 1), ("-c UD", 1), ("--use-srq", 1), ("-e", 1)];
    measure("ib_send_lat", sends, &cases);
    let cases = [ALL_SIZES, ("-R -b", 1), ("-c UD", 1), ("-q 8 --use-srq", 8), ("-e", 1)];
    measure("ib_send_bw", sends, &cases);
}

#[test]
fn write() {
    let writes = |traffic: Traffic| traffic.writes;
    measure("ib_write_lat", writes, &[ALL_SIZES, ("-R", 1)]);
    measure("ib_write_bw", writes, &[ALL_SIZES, ("-R -b -q 8", 8)]);
}

#[test]
fn read() {
    let reads = |traffic: Traffic| traffic.reads;
    measure("ib_read_lat", reads, &[ALL_SIZES, ("-R", 1), ("-e", 1)]);
    measure("ib_read_bw", reads, &[ALL_SIZES, ("-R -b -q 8", 8), ("-e", 1)]);
}

#[test]
fn atomic() {
    let atomics = |traffic: Traffic| traffic.atomics;
    measure("ib_atomic_lat", atomics, &[("-A CMP_AND_SWAP", 1), ("-R", 1), ("-e", 1)]);
    measure("ib_atomic_bw", atomics, &[("-e", 1), ("-R -b -q 8", 8)]);
}
