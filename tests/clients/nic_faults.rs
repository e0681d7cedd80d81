//! Faults that belong to a NIC: they reach all its processes, and end with the run that set them.

use crate::harness::{Lab, Running, Stack, free_port};
use crate::pingpong::both_ends;
use std::time::{Duration, Instant};

const DRIVERS: [&str; 2] = ["--driver native", "--driver stock"];

/// `ports` prints each port's state, according to sysfs, netlink and a new context.
const PRELUDE: &str = r#"
    fault() { ./bnxt-re fault "$@" >/dev/null; }
    ports() {
        echo $(cut -c4- /sys/class/infiniband/*/ports/1/state) \
            $(rdma link | cut -d' ' -f4) $(ibv_devinfo | sed -n 's/.*PORT_\([A-Z]*\).*/\1/p')
    }
"#;

/// The lines that a script prints, without the seeds and the warning about an old provider.
pub fn script(lab: &Lab, text: &str) -> Vec<String> {
    std::fs::write(lab.path().join("script"), [PRELUDE, text].concat()).unwrap();
    let output = lab.run("sh -e script").output;
    let is_noise =
        |line: &str| line.contains("faults with seed") || line.contains("the provider of");
    output.lines().filter(|line| !is_noise(line)).map(Into::into).collect()
}

fn thrice(states: &str) -> String {
    [states; 3].join(" ")
}

fn sees(watcher: Running, event: &str) -> Running {
    watcher.until("see it", |it| it.output().contains(event))
}

fn leftovers(lab: &Lab) -> Vec<String> {
    let entries = std::fs::read_dir(lab.path().join("fabric")).unwrap();
    let rules = std::fs::read_dir(lab.path().join("fabric/faults")).into_iter().flatten();
    let names = entries.chain(rules).map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with("fault-") || name.starts_with("run-")).collect()
}

#[test]
fn a_restarted_program_does_not_escape_and_the_next_run_is_spared() {
    for driver in DRIVERS {
        let lab = Lab::new(Stack::Debian).options(driver).options("--devices 2");
        let text = "fault port=down device=bnxt_re1; ports; ports; fault --clear; ports
            fault port=down; fault port=up device=bnxt_re1; ports";
        let expected = ["ACTIVE DOWN", "ACTIVE DOWN", "ACTIVE ACTIVE", "DOWN ACTIVE"];
        assert_eq!(script(&lab, text), expected.map(thrice));
        assert_eq!(leftovers(&lab), [""; 0]);
        assert_eq!(script(&lab, "ports"), [thrice("ACTIVE ACTIVE")]);
    }
}

#[test]
fn a_launchers_rule_is_timed_and_cleared_once_for_all_its_processes() {
    let lab = Lab::new(Stack::Debian).options("--fault port=down,for=3s");
    let text =
        "ports; sleep 3; ports; ./bnxt-re run -- cat /sys/class/infiniband/*/ports/1/state 2>&-";
    assert_eq!(script(&lab, text), [thrice("DOWN"), thrice("ACTIVE"), "4: ACTIVE".into()]);
    let lab = Lab::new(Stack::Debian).options("--fault port=down");
    assert_eq!(script(&lab, "ports; fault --clear; ports"), ["DOWN", "ACTIVE"].map(thrice));
}

#[test]
fn a_rule_narrowed_to_a_rank_shows_only_in_that_rank() {
    let lab = Lab::new(Stack::Debian).options("--fault port=down,rank=1");
    let text = "export BNXT_RE_RANK=1; ports; BNXT_RE_RANK=0; ports";
    assert_eq!(script(&lab, text), ["DOWN", "ACTIVE"].map(thrice));
}

#[test]
fn a_condition_ends_when_its_launcher_is_killed() {
    let lab = Lab::new(Stack::Debian);
    let watcher = sees(lab.start("ibv_asyncwatch"), "FD");
    let setter = lab.start("sh -c './bnxt-re fault port=down; sleep 100'");
    let watcher = sees(watcher, "IBV_EVENT_PORT_ERR");
    assert_eq!(script(&lab, "ports"), [thrice("DOWN")]);
    assert!(!watcher.output().contains("IBV_EVENT_PORT_ACTIVE"));
    drop(setter);
    let watcher = sees(watcher, "IBV_EVENT_PORT_ACTIVE");
    assert_eq!(script(&lab, "ports"), [thrice("ACTIVE")]);
    watcher.stop();
    assert_eq!(leftovers(&lab), [""; 0]);
}

#[test]
fn a_rule_from_outside_any_run_stays_and_later_runs_are_warned() {
    let lab = Lab::new(Stack::Debian);
    let said = lab.run("env -u BNXT_RE_RUN ./bnxt-re fault port=down").output;
    assert!(said.contains("lasts until `bnxt-re fault --clear`"));
    let said = script(&lab, "ports; fault --clear");
    assert!(said[0].contains("the fabric has the fault rule `port=down`"));
    assert_eq!(said[1..], [thrice("DOWN")]);
    assert_eq!(script(&lab, "ports"), [thrice("ACTIVE")]);
}

#[test]
fn a_mistyped_rule_fails_and_changes_nothing() {
    let lab = Lab::new(Stack::Debian).options("--devices 2");
    let watcher = sees(lab.start("ibv_asyncwatch"), "FD");
    let refused =
        lab.start("./bnxt-re fault 'port=down; port=down device=bnxt_re7 pid=99999'").wait();
    assert_eq!(refused.status.code(), Some(1));
    for part in ["pid=99999` matches nothing", "has bnxt_re0, bnxt_re1", "bnxt_re0 of process"] {
        assert!(refused.output.contains(part), "no {part:?}");
    }
    assert!(!refused.output.contains("seed"));
    assert!(lab.run("./bnxt-re fault drop=1%").output.contains("faults with seed="));
    assert!(!watcher.stop().output.contains("PORT_ERR"));
}

#[test]
fn a_rule_reaches_the_nics_that_it_names_in_a_cluster() {
    let text = r#"show() {
            for host in host0 host1; do ./bnxt-re on $host -- sh -c "$1"; done | xargs
        }
        sysfs='cut -c4- /sys/class/infiniband/*/ports/1/state'
        fault port=down host=host1 device=bnxt_re1; fault fatal=true host=host0 device=bnxt_re0
        show "$sysfs"; fault --clear; fault fatal=true device=bnxt_re1; show "$sysfs"
        for typo in host=host2 device=bnxt_re2 pid=99999; do fault port=down $typo || echo $?; done"#;
    let said = script(&Lab::new(Stack::Debian).options("--hosts 2 --devices 2"), text);
    assert_eq!(said[..2], ["DOWN ACTIVE ACTIVE DOWN", "ACTIVE DOWN ACTIVE DOWN"]);
    assert_eq!(said.iter().filter(|line| *line == "1").count(), 3);
    for part in ["the cluster has host0 to host1", "host1 has bnxt_re0, bnxt_re1"] {
        assert!(said.iter().any(|line| line.contains(part)), "no {part:?}");
    }
}

/// Under a rule, the seconds that a ping-pong between host0 and host1 takes on each NIC, and the
/// run's retries.
fn rally_under(rule: &str, flags: &str) -> ([f64; 2], u64) {
    let lab = Lab::new(Stack::Debian).options("--hosts 2 --devices 2");
    let text = format!(
        "./bnxt-re fault '{rule}'
        for nic in 0 1; do
            line=\"ibv_rc_pingpong -g 3 -e -d bnxt_re$nic -p 1900$nic {flags}\"
            $line >/dev/null & until ss -ltn | grep -q 1900$nic; do sleep 0.02; done
            ./bnxt-re on host1 -- $line host0; wait $!
        done"
    );
    std::fs::write(lab.path().join("script"), text).unwrap();
    let finished = lab.run("sh -e script");
    let lines = finished.output.lines().filter(|line| line.contains("iters in"));
    let seconds: Vec<f64> =
        lines.map(|it| it.split(' ').nth(3).unwrap().parse().unwrap()).collect();
    (seconds.try_into().unwrap(), finished.counters.retries)
}

#[test]
fn delay_loss_and_a_cap_apply_to_a_nic_or_a_host() {
    // In each case, the rule alone accounts for 0.4 s.
    let ([spared, slowed], retries) = rally_under("delay=20ms host=host1 device=bnxt_re1", "-n 21");
    assert!(spared < 0.4 && slowed >= 0.4 && retries == 0, "{spared} {slowed} {retries}");
    let (seconds, _) = rally_under("bandwidth=1MB/s host=host1", "-n 21 -s 20000");
    assert!(seconds.iter().all(|it| (0.4..4.0).contains(it)), "{seconds:?}");
    let lossy = "drop=true on=send every=2 host=host1 device=bnxt_re0";
    let ([slowed, spared], retries) = rally_under(lossy, "-n 8 -s 64");
    assert!(spared < 0.4 && slowed >= 0.4 && retries >= 7, "{spared} {slowed} {retries}");
}

#[test]
fn a_delayed_pingpong_is_slower_and_survives_its_peers_exit() {
    for driver in DRIVERS {
        let lab = Lab::new(Stack::Debian).options(driver).options("--fault delay=10ms");
        let finished = lab.run(&format!("sh -c '{}'", both_ends(free_port(), "-n 20")));
        let line = finished.output.lines().find(|it| it.contains("20 iters in")).unwrap();
        assert!(line.split(' ').nth(3).unwrap().parse::<f64>().unwrap() >= 0.39);
        assert_eq!(finished.counters.requested.sends, 40);
    }
}

#[test]
fn processes_share_a_bandwidth_cap() {
    let (lab, start) = (Lab::new(Stack::Debian).options("--fault bandwidth=1MB/s"), Instant::now());
    let rally = || format!("({})", both_ends(free_port(), "-n 25 -s 20000"));
    let finished = lab.run(&format!("sh -c '{} & {}; wait'", rally(), rally()));
    assert_eq!(finished.counters.requested.bytes, 2_000_000);
    assert!(start.elapsed() >= Duration::from_millis(1990));
}
