//! Jobs that `mpirun` spreads over three hosts.

use crate::harness::{Finished, Lab, Stack};
use crate::network::{self, Family};
use crate::ucx;
use nix::sys::stat::Mode;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

/// Runs a program, which each lab has, as one rank on each host. In place of ssh, each further
/// host has a shell that reads from a FIFO.
fn across_three_hosts(lab: impl Fn() -> Lab, options: &str, program: &str) {
    let hosts = network::bridged::<3>(Family::V4);
    let labs = hosts.each_ref().map(|host| lab().on(host));
    let home = labs[0].path();
    fs::write(home.join("agent"), "host=$1; shift; echo \"$@\" >$host\n").unwrap();
    let daemons = [1, 2].map(|index| {
        let fifo = home.join(hosts[index].address().to_string());
        nix::unistd::mkfifo(&fifo, Mode::empty()).unwrap();
        fs::set_permissions(&fifo, Permissions::from_mode(0o666)).unwrap();
        labs[index].start(&format!("sh {}", fifo.display()))
    });
    let first = labs[0].run(&format!(
        "mpirun --host {} --bind-to none --leave-session-attached --mca plm_rsh_agent 'sh agent' \
         --mca plm_rsh_no_tree_spawn 1 {options} ./{program}",
        hosts.each_ref().map(|host| host.address().to_string()).join(",")
    ));
    assert_eq!(first.output.matches("of 3 is right").count(), 3);
    for Finished { counters, .. } in
        daemons.map(|daemon| daemon.finish()).into_iter().chain([first])
    {
        assert!(counters.requested.bytes > 1 << 20, "{counters:?}");
        // A rank may send a third of it to itself.
        assert!(counters.packets_sent > counters.requested.bytes / 2 / 4096, "{counters:?}");
    }
}

#[test]
fn open_mpi_over_ucx() {
    let lab = || {
        let lab = ucx::lab(Stack::Debian, "rc_verbs,ud_verbs,self");
        lab.compile_mpi();
        lab
    };
    across_three_hosts(lab, ucx::FOR_OPEN_MPI, "mpi");
}

#[test]
fn the_histogram() {
    let lab = || Lab::new(Stack::Debian).with_built("examples/histogram");
    across_three_hosts(lab, "", "histogram");
}
