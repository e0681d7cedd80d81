//! `bnxt-re run --hosts`. These need user namespaces, and no root.

mod diagnostics;
mod failures;
mod layout;
mod lifetime;
mod programs;
mod rules;

use crate::harness::{Finished, Lab, Running, Stack};
use serde_json::Value;
use std::fs;

/// What every script can use. A script that waits for ever is ended by the harness.
const PRELUDE: &str = r#"set -euo pipefail
PATH=$PWD:$PATH
await() { until "$@"; do sleep 0.02; done; }
fails() { if "$@"; then echo "did not fail: $*"; exit 1; fi; }
same() { [[ $1 == "$2" ]] || { echo "line ${BASH_LINENO[0]}: \"$1\" is not \"$2\""; exit 1; }; }
listens() { [[ $(bnxt-re on "$1" -- ss -Hltn "sport = $2") ]]; }
"#;

fn lab(options: &str) -> Lab {
    Lab::new(Stack::Debian).options(options)
}

/// Starts a bash script on host0.
fn start(lab: &Lab, script: &str) -> Running {
    fs::write(lab.path().join("script"), format!("{PRELUDE}{script}")).unwrap();
    lab.start("bash script")
}

fn run(lab: &Lab, script: &str) -> Finished {
    start(lab, script).finish()
}

fn json(lab: &Lab, file: &str) -> Value {
    serde_json::from_slice(&fs::read(lab.path().join(file)).unwrap()).unwrap()
}

/// The `--stats` of the lab's first run.
fn stats(lab: &Lab) -> Value {
    json(lab, "0.json")
}

/// A script's lines for 100 exchanges between host0 and a server on another host.
fn pingpong(host: &str, device: u8) -> String {
    let program = format!("ibv_rc_pingpong -g 3 -n 100 -s 64 -e -d bnxt_re{device}");
    format!(
        "bnxt-re on {host} -- {program} & await listens {host} 18515; {program} {host}; wait $!\n"
    )
}
