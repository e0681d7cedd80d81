//! What programs find in `/sys` and `/dev`.

use crate::harness::{Lab, Stack, free_port};
use std::collections::BTreeSet;

#[test]
fn every_device_is_listed() {
    let lab = Lab::new(Stack::Debian).options("--devices 2");
    assert_eq!(lab.run("ls /sys/class/infiniband").output, "bnxt_re0\nbnxt_re1\n");
    assert_eq!(lab.run("ls /dev/infiniband").output, "rdma_cm\nuverbs0\nuverbs1\n");
}

const PCI_FUNCTION: &str = "/sys/devices/pcibe00:00/be00:00:00.0";

fn walker() -> Lab {
    let lab = Lab::new(Stack::Debian);
    lab.compile("walk", &["tests/clients/programs/walk.c"], "");
    lab
}

fn sorted_lines(lab: &Lab, line: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(lab.run(line).output.lines().map(String::from));
    lines.sort();
    lines
}

#[test]
fn parent_folders_list_the_hosts_entries_and_ours() {
    let lab = walker();
    for (folder, ours) in [
        ("/sys/bus/pci/devices", &["be00:00:00.0"][..]),
        ("/sys/bus/pci/drivers", &["bnxt_en"]),
        ("/sys/devices", &["pcibe00:00"]),
        ("/sys/class", &["infiniband", "infiniband_verbs", "misc"]),
        ("/sys/class/misc", &["rdma_cm"]),
        ("/dev", &["infiniband"]),
    ] {
        let hosts = std::fs::read_dir(folder).into_iter().flatten();
        let hosts = hosts.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut wanted = BTreeSet::from_iter(hosts.filter(|name| !name.starts_with("infiniband")));
        wanted.extend(ours.iter().map(ToString::to_string));
        for line in [
            format!("./walk readdir {folder}"),
            format!("./walk scandir {folder}/."),
            format!("env -C {folder} ls -A"),
            format!("find {folder} -mindepth 1 -maxdepth 1 -printf '%f %y %s\\n'"),
        ] {
            let lines = sorted_lines(&lab, &line);
            let mut names = Vec::from_iter(lines.iter().filter_map(|line| line.split(' ').next()));
            names.retain(|name| ![".", ".."].contains(name));
            assert_eq!(names, Vec::from_iter(&wanted), "{line}");
        }
    }
    let found = |line: &str| lab.run(line).output;
    let state = "/sys/class/infiniband/bnxt_re0/ports/1/state\n";
    assert_eq!(found("./walk glob /sys/cl*/infini*/*/ports/*/state"), state);
    assert_eq!(
        found("./walk glob /sys/bus/pci/devices/*/infiniband"),
        "/sys/bus/pci/devices/be00:00:00.0/infiniband/\n"
    );
    assert!(found("./walk nftw /sys/class 1").contains("/infiniband/bnxt_re0 kind 4 "));
    assert!(found("./walk fts /sys/bus/pci 16").contains("/devices/be00:00:00.0 info 12 "));
    assert_eq!(found("find /dev/infiniband -type c -name u*"), "/dev/infiniband/uverbs0\n");
}

/// make gives `glob` functions of its own, and only the current `glob` finds a dangling link.
#[test]
fn make_matches_as_it_does_without_the_launcher() {
    let lab = Lab::new(Stack::Debian);
    std::os::unix::fs::symlink("nowhere", lab.path().join("dangling")).unwrap();
    let rule = "all:;@echo $(wildcard dangling /sys/class/infiniband/*)";
    std::fs::write(lab.path().join("Makefile"), rule).unwrap();
    assert_eq!(lab.run("make").output, "dangling /sys/class/infiniband/bnxt_re0\n");
}

/// glibc's own functions walk the copy.
#[test]
fn walks_give_what_glibc_gives_for_a_copy() {
    let lab = walker();
    let copy = format!("cd {PCI_FUNCTION}; find . -type d -exec mkdir -p $HOME/copy/{{}} \\;
        find . -type f -exec touch $HOME/copy/{{}} \\; -o -type l -exec ln -s nowhere $HOME/copy/{{}} \\;");
    lab.run(&format!("sh -ec '{copy}'"));
    let ports = "/infiniband/bnxt_re0/ports";
    // The numbers are flags. Links are followed only below `ports`, which has none.
    for (way, below, flags) in [
        ("nftw", "", 1),
        ("nftw", "", 1 | 4 | 16),
        ("nftw", ports, 8),
        ("ftw", ports, 0),
        ("fts", "", 16),
        ("fts", "", 16 | 8 | 32),
        ("fts", ports, 2),
    ] {
        let walk = |root| sorted_lines(&lab, &format!("./walk {way} {root}{below} {flags}"));
        assert!(walk(PCI_FUNCTION).len() > 40);
        assert_eq!(walk(PCI_FUNCTION), walk("copy"), "{way} {flags}");
    }
}

#[test]
fn relative_paths_lead_in_and_out() {
    let script = "cd /sys/class; cat infiniband/bnxt_re0/hw_rev ../bus/pci/devices/be00:00:00.0/vendor
        cd -P infiniband/bnxt_re0/device; /bin/pwd -P; readlink /proc/self/cwd driver
        test subsystem/devices -ef /sys/bus/pci/devices; test ../../system -ef /sys/devices/system
        cd /dev/infiniband; test -c uverbs0; test -c ../null; cd /; stat -f -c %T sys/class/infiniband";
    let output = Lab::new(Stack::Debian).run(&format!("sh -ec '{script}'")).output;
    let driver = "../../../bus/pci/drivers/bnxt_en";
    assert_eq!(
        output,
        format!("0x14e4\n0x14e4\n{PCI_FUNCTION}\n{PCI_FUNCTION}\n{driver}\nsysfs\n")
    );
}

#[test]
fn a_walk_of_the_trees_own_folder_stays_in_it() {
    let script = "cd /dev/infiniband; real=$(env -u LD_PRELOAD /bin/pwd -P); cd ${real%/infiniband}
        perl -e \"chdir q(infiniband); chdir q(..); print glob q(*)\"";
    assert_eq!(Lab::new(Stack::Debian).run(&format!("sh -ec '{script}'")).output, "infiniband");
}

#[test]
fn an_empty_gid_slot_has_no_attributes() {
    let lab = Lab::new(Stack::Debian);
    let port = "/sys/class/infiniband/bnxt_re0/ports/1";
    assert_eq!(lab.run(&format!("cat {port}/gids/6")).output, ["0000"; 8].join(":") + "\n");
    for line in [
        format!("cat {port}/gid_attrs/types/6"),
        format!("env -C {port}/gid_attrs/ndevs sed p 6"),
        format!("sh -c 'cat <{port}/gid_attrs/ndevs/6'"),
    ] {
        let failed = lab.start(&line).wait();
        assert!(!failed.status.success() && failed.output.contains("Invalid argument"), "{line}");
    }
}

#[test]
fn hwloc_finds_the_pci_device() {
    for (profile, ids) in [("thor", "14e4:1750"), ("thor2", "14e4:1760")] {
        let lab = Lab::new(Stack::Conda).options(&format!("--profile {profile}"));
        let topology = lab.run("lstopo-no-graphics -v").output;
        let from_ours = topology.split_once("busid=be00:00:00.0").unwrap().1;
        assert!(from_ours.lines().next().unwrap().contains(ids) && from_ours.contains("bnxt_re0"));
    }
}

#[test]
fn the_files_work_through_each_form_of_libc_call() {
    let lab = Lab::new(Stack::Debian);
    for flags in ["-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"] {
        lab.compile("hooks", &["tests/clients/programs/hooks.c"], flags);
        lab.run("./hooks");
    }
}

#[test]
fn counters_are_live_and_kept_for_each_device() {
    let (lab, port) = (Lab::new(Stack::Debian).options("--devices 2"), free_port());
    // By the whole path, by `openat`, by a relative one, by `fopen`, and by the one that `getcwd` gives.
    let script = format!(
        "{}; mkdir own; echo own >own/tx_send_req; cat own/tx_send_req
        cat /sys/class/infiniband/bnxt_re?/ports/1/hw_counters/tx_send_req
        grep -rh --include tx_send_req . /sys/class/infiniband/bnxt_re1/ports
        cd /sys/class/infiniband/bnxt_re1/ports/1/counters; cat ../hw_counters/tx_send_req
        sed -n p port_xmit_packets; cat $(/bin/pwd -P)/port_xmit_packets",
        crate::pingpong::both_ends(port, "-d bnxt_re1 -n 25")
    );
    let finished = lab.run(&format!("sh -ec '{script}'"));
    assert!(finished.output.ends_with("\nown\n0\n50\n50\n50\n50\n50\n"));
    assert_eq!(finished.counters.requested.sends, 50);
}

#[test]
fn a_port_that_a_rule_has_taken_down_shows_so() {
    let lab = Lab::new(Stack::Debian).options("--devices 2 --fault port=down,device=bnxt_re1");
    let script = "show() { (cd /sys/class/infiniband; echo $(cat */ports/1/*state)); }
        fault() { ./bnxt-re fault $* >/dev/null; show; }
        show; mkfifo news; ibv_asyncwatch -d bnxt_re1 >news & exec <news; read opened
        show; fault --clear; fault port=down device=1; fault port=up; kill -9 $!; wait; show";
    let up = "5: LinkUp 4: ACTIVE";
    let lines = [false, false, true, false, true, true]
        .map(|is_up| format!("{up} {}", if is_up { up } else { "3: Disabled 1: DOWN" }));
    let output = lab.run(&format!("sh -ec '{script}'")).output;
    assert_eq!(Vec::from_iter(output.lines().filter(|it| !it.starts_with("bnxt-re:"))), lines);
}
