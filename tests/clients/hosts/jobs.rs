//! `comm` on Soft-RoCE, alone and in one job with the emulator. The cases share the guest of
//! `soft_roce`.

use super::guest::Guest;
use super::slurm::srun_line;
use crate::comm::{EXAMPLES, assert_all_right, with_programs};
use crate::harness::{Lab, Stack};
use crate::network::{Family, Host};

const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe";

/// Runs a command line on rxe0, and gives its output and the packets that the device sent. As for
/// an ordinary user, each process may register 8 MiB.
fn on_soft_roce(guest: &Guest, line: &str) -> (String, u64) {
    let sent = || guest.run("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts");
    let sent = || sent().trim().parse::<u64>().unwrap();
    let before = sent();
    let output = guest
        .run(&format!("ulimit -l 8192; BNXT_RE_NIC=rxe0 setpriv --bounding-set -ipc_lock {line}"));
    (output, sent() - before)
}

fn the_examples_are_right_under_each_launcher(guest: &Guest) {
    let under_mpirun = EXAMPLES.map(|name| format!("{MPIRUN} -n 3 ./{name}"));
    let others = ["./bnxt-re run --ranks 3 ./tour".into(), srun_line(3, &["tour"])];
    for line in under_mpirun.into_iter().chain(others) {
        let (output, packets) = on_soft_roce(guest, &line);
        assert_all_right(&output, 3, 1);
        // Each of them sends over 1 MiB in all.
        assert!(packets > 256, "`{line}` sent {packets} packets");
    }
}

fn what_cannot_work_is_explained(guest: &Guest) {
    for (line, reason) in [
        ("./bnxt-re run --ranks 2 --check ./tour", "--check needs the emulator"),
        ("./bnxt-re run --ranks 2 --driver stock ./tour", "thor2 needs the emulator"),
        ("./bnxt-re run --ranks 2 --profile thor2 ./tour", "thor2 needs the emulator"),
        ("prlimit --memlock=65536 ./tour", "ulimit -l"),
    ] {
        let (output, _) = on_soft_roce(guest, &format!("sh -c '! {line}'"));
        assert!(output.contains(reason), "no {reason:?}");
    }
}

fn a_killed_rank_is_reported(guest: &Guest) {
    let test = "deaths::a_stopped_rank_is_awaited_and_a_killed_one_is_reported";
    let (output, packets) =
        on_soft_roce(guest, &format!("./comm-tests --exact {test} --nocapture"));
    assert!(output.contains("1 passed") && output.contains("RETRY_EXC_ERR") && packets > 0);
}

fn messages_too_large_to_register_arrive(guest: &Guest) {
    let test = "flow::two_ranks_exchange_messages_of_many_mebibytes";
    let (output, packets) = on_soft_roce(guest, &format!("./comm-tests --exact {test}"));
    assert!(output.contains("1 passed") && packets > (40 << 20) / 4096, "{packets} packets");
}

/// `mpirun` starts ranks 0 and 1 on the emulator, and ranks 2 and 3 in the guest. In place of ssh,
/// its agent leaves the daemon's command line in a file.
fn one_job_has_both_kinds_of_device(guest: &Guest, host: &Host, folder: &Lab) {
    let (near, far) = (host.address(), Guest::address(Family::V4));
    let lab = with_programs(Lab::new(Stack::Debian)).on(host);
    let daemon = lab.path().join("daemon");
    std::fs::write(lab.path().join("agent"), "shift; echo \"$@\" >new; mv new daemon\n").unwrap();
    let mpirun = lab.start(&format!(
        "mpirun --bind-to none --leave-session-attached --mca plm_rsh_agent 'sh agent' \
         --host {near}:2 -n 2 ./tour : \
         --host {far}:2 -n 2 --wdir {} ./tour",
        folder.path().display()
    ));
    let mpirun = mpirun.until("start its daemon", |_| daemon.exists());
    std::fs::copy(daemon, folder.path().join("daemon")).unwrap();
    let (_, packets) = on_soft_roce(guest, "sh daemon");
    let finished = mpirun.finish();
    assert_all_right(&finished.output, 4, 1);
    // In `tour`, a message of 1 MiB crosses in each direction.
    let ours = finished.counters;
    assert!(packets > 256 && ours.packets_sent > 256 && ours.packets_received > 256, "{ours:?}");
    assert_eq!((ours.rnr_naks_sent, ours.rnr_naks_received), (0, 0));
}

/// `folder` is the guest's working folder, and has the programs of [`with_programs`].
pub fn run_all(guest: &Guest, host: &Host, folder: &Lab) {
    the_examples_are_right_under_each_launcher(guest);
    what_cannot_work_is_explained(guest);
    a_killed_rank_is_reported(guest);
    messages_too_large_to_register_arrive(guest);
    one_job_has_both_kinds_of_device(guest, host, folder);
}
