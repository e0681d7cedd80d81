//! Unusual mounts, namespaces and other users. Each test is a script that root runs with its own
//! empty `/tmp` and `/run`, so the machine's are never touched and its users exist nowhere else.

use crate::harness::{Lab, Stack, free_port, sanitize};
use crate::pingpong::both_ends;
use std::process::Command;

/// `ann` and `bob` run a command as two users. `works` runs a C program and a Rust one, with the
/// launcher's options, and `refused REASON COMMAND` must fail and say so.
const PRELUDE: &str = r#"
    mount -t tmpfs -o mode=755 none /run
    mkdir /run/bin
    cp bnxt-re halo /run/bin
    mount -t tmpfs none /tmp
    cd /
    PATH=/run/bin:/usr/bin:/usr/sbin
    ANN="setpriv --reuid 61001 --regid 61001 --clear-groups"
    ann() { $ANN "$@"; }
    bob() { setpriv --reuid 61002 --regid 61002 --clear-groups "$@"; }
    works() {
        ann bnxt-re run "$@" -- sh -ec "$RALLY"
        ann bnxt-re run "$@" --ranks 2 -- halo
    }
    refused() {
        reason=$1 && shift
        if said=$("$@" 2>&1); then false; fi
        case $said in *"$reason"*) ;; *) false ;; esac
    }
    set -x
"#;

#[track_caller]
fn holds(script: &str) {
    let lab = Lab::new(Stack::Debian).with_built("examples/halo");
    let mut command = Command::new("timeout");
    command.args("-s KILL 120 unshare --mount --pid --kill-child --mount-proc sh -ec".split(' '));
    command.arg([PRELUDE, script].concat()).current_dir(lab.path());
    command.env_clear().env("PATH", "/usr/bin").env("RALLY", both_ends(free_port(), "-n 20"));
    sanitize(&mut command);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn no_home_and_no_runtime_folder_are_needed() {
    holds(
        "works
        export HOME=/run/missing XDG_RUNTIME_DIR=/run/missing
        mkdir -p /run/user/61001
        works --private
        test -d /tmp/bnxt-re-61001/default
        chown 61001 /run/user/61001
        export HOME=/usr
        works
        test -d /run/user/61001/bnxt-re/default",
    );
}

#[test]
fn a_read_only_or_noexec_temporary_folder_works_or_says_what_to_set() {
    holds(
        "install -d -o 61001 /run/ann
        mount -o remount,noexec /tmp
        export HOME=/usr
        refused 'set XDG_CACHE_HOME' ann bnxt-re run true
        export HOME=/run/ann
        works
        mount -o remount,ro /tmp
        refused 'set TMPDIR to a folder that can be written): Read-only' ann bnxt-re run true
        export TMPDIR=/run/ann
        works",
    );
}

#[test]
fn a_full_disk_is_named_and_recovered_from() {
    holds(
        r#"mkdir /run/small
        mount -t tmpfs -o size=64k,nr_inodes=16 none /run/small
        export BNXT_RE_FABRIC=/run/small/fabric
        head -c 1M /dev/zero >/run/small/filling || true
        refused 'lease QP numbers in /run/small/fabric: No space' ann bnxt-re run ibv_rc_pingpong -g 3
        refused 'No space left' ann bnxt-re run --ranks 2 halo
        touch $(seq -f /run/small/filling%g 16) || true
        refused 'join the fabric in /run/small/fabric: No space' ann bnxt-re run ibv_devinfo
        rm /run/small/filling*
        works
        mount -o remount,size=$(du -sk /tmp | cut -f1)k /tmp
        refused 'No space left' ann bnxt-re run ibv_devinfo
        rm -r /tmp/bnxt-re-61001
        mount -o remount,size=64k /tmp
        refused 'No space left' ann bnxt-re run ibv_devinfo
        mount -o remount,size=1g /tmp
        works"#,
    );
}

#[test]
fn a_long_path_works_or_asks_for_proc() {
    holds(
        r#"export BNXT_RE_FABRIC=/tmp/$(printf %0200d 0)
        works
        ann bnxt-re run sh -ec 'rping -s -a 127.0.0.1 -C 3 & until rping -c -a 127.0.0.1 -C 3; do :; done'
        mount -t tmpfs none /proc
        refused 'too long for a socket, and /proc is not there' ann bnxt-re run ibv_devinfo
        ann bnxt-re run --private ibv_devinfo"#,
    );
}

/// Both ends of each pair have the same process id.
#[test]
fn processes_in_different_pid_namespaces_talk() {
    holds(&format!(
        r#"for proc in --mount-proc ''; do
            apart="unshare --pid --fork $proc $ANN bnxt-re run"
            line="ib_write_lat -x 3 -F -n 50 -p {}"
            $apart $line &
            until $apart $line 127.0.0.1; do sleep 0.05; done
            wait $!
            export BNXT_RE_JOB=apart BNXT_RE_RANKS=2
            BNXT_RE_RANK=0 $apart halo &
            BNXT_RE_RANK=1 $apart halo
            wait $!
        done
        refused 'that of another PID namespace' $apart --ranks 2 halo
        unshare --pid --fork --mount-proc $ANN bnxt-re run --ranks 2 halo"#,
        free_port()
    ));
}

#[test]
fn a_home_that_another_user_made_first_is_passed_over() {
    holds(
        r#"bob mkdir -m 777 /tmp/bnxt-re-61001 /tmp/bait
        ann mkdir -m 700 /tmp/private
        bob ln -s /tmp/private /tmp/bnxt-re-61001.1
        bob ln -s /tmp/bait /tmp/bnxt-re-61001.2
        works
        test -z "$(find /tmp/bnxt-re-61001 /tmp/bait /tmp/private -mindepth 1)"
        refused 'Permission denied' bob ls /tmp/bnxt-re-61001.3
        bob rm -r /tmp/bnxt-re-61001 /tmp/bnxt-re-61001.1
        ann bnxt-re env | grep -q /tmp/bnxt-re-61001.3/default"#,
    );
}

#[test]
fn another_users_fabric_cannot_be_joined_or_watched() {
    holds(
        "works --fabric /tmp/anns
        for command in 'run --fabric /tmp/anns true' 'top --once --fabric /tmp/anns'; do
            refused 'it belongs to user 61001' bob bnxt-re $command
            refused 'it belongs to user 61001' bnxt-re $command
        done
        refused 'Permission denied' bob cat /tmp/anns/numbers
        bob ln -s /tmp/anns /tmp/link
        refused 'it is a file or a link' ann bnxt-re run --fabric /tmp/link true",
    );
}

/// The directory changes hands while a device is open, as if it had been swapped for another.
#[test]
fn a_device_speaks_to_no_other_user_even_if_its_directory_does() {
    holds(&format!(
        r#"export BNXT_RE_FABRIC=/tmp/fabric
        line="ibv_rc_pingpong -g 3 -e -n 5 -p {}"
        (umask 0; ann bnxt-re run $line) &
        until test -s /tmp/fabric/numbers; do sleep 0.02; done
        chown 61002 /tmp/fabric
        chmod 666 /tmp/fabric/numbers
        refused 'join the fabric in /tmp/fabric: Permission denied' bob bnxt-re run ibv_devinfo
        chown 61002 /tmp/fabric/numbers
        until ss -Hltn | grep -q ":${{line##* }} "; do sleep 0.02; done
        refused 'could not be made: Permission denied' bob bnxt-re run $line 127.0.0.1"#,
        free_port()
    ));
}
