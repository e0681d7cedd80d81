//! Tests whose own code must run on a host.

use crate::harness::{Lab, Stack};
use crate::network::{Family, Host};

/// Runs the calling test again on the first of some hosts, with its address. There it runs `body`.
pub fn run_on(hosts: fn(Family) -> [Host; 2], family: Family, body: impl FnOnce()) {
    const INSIDE: &str = "TEST_IS_ON_ITS_HOST";
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let (hosts, own) = (hosts(family), std::env::current_exe().unwrap());
    let lab = Lab::new(Stack::Debian).on(&hosts[0]).with_built(own.to_str().unwrap());
    let (program, test) = (own.file_name().unwrap().display(), std::thread::current());
    let line = format!("./{program} --exact {}", test.name().unwrap());
    assert!(lab.env(INSIDE, 1).run(&line).output.contains(" 1 passed"));
}
