//! Opening the devices under test, and the checks that differ between backends.

use crate::support::*;
use bnxt_re::*;
use std::fmt::Display;
use std::process::Command;

/// Whether the devices under test are the emulator's.
pub fn is_emulated() -> bool {
    Device::nics_from_env().unwrap().is_empty()
}

/// Two devices that can reach each other. A real NIC is opened twice.
pub fn net() -> Net {
    if is_emulated() {
        return Net::two_devices(Profile::Thor, Profile::Thor2);
    }
    let open = || Device::open().unwrap().alloc_pd().unwrap();
    Net { near: open(), far: open() }
}

/// Runs a test on a real NIC, or else on each of the emulator's chips and layouts.
pub fn each_net(test: impl Fn(&Net)) {
    if is_emulated() { each_layout(test) } else { test(&net()) }
}

/// Runs the checks of counters and exact causes, which only the emulator has.
pub fn on_the_emulator(check: impl FnOnce()) {
    if is_emulated() {
        check();
    }
}

/// Checks the message of a failed request. The emulator gives the exact cause, of which `part` is
/// a part, and a real device a likely one unless it refused the post.
#[track_caller]
pub fn explains(error: impl std::borrow::Borrow<Error>, part: impl Display) {
    match error.borrow() {
        error if is_emulated() => says(error, part),
        Error::Malformed(_) => {}
        error => says(error, "probably"),
    }
}

/// The next completion, of a request that has failed. Real devices differ on the status of some
/// failures, so there any will do. The tests that use [`completes`] mind the status.
#[track_caller]
pub fn completes_badly(cq: &CompletionQueue, id: u64, status: Status) -> Completion {
    let completion = cq.wait(PATIENCE).unwrap();
    assert!(completion.id() == id && completion.status() != Status::Success, "{completion:?}");
    on_the_emulator(|| assert_eq!(completion.status(), status, "{completion:?}"));
    completion
}

/// As [`fails`], with the latitude of [`completes_badly`]. A real device may also refuse the post.
#[track_caller]
pub fn fails_somehow<D: Source>(qp: &mut QueuePair, request: Request<D>, status: Status) -> Error {
    match qp.post_send(request.id(0xbad)) {
        Err(refused) if !is_emulated() => refused.error,
        posted => {
            posted.unwrap();
            completes_badly(qp.send_cq(), 0xbad, status).error().unwrap()
        }
    }
}

/// Removes what a device that a forgotten handle keeps open would leave on the disk.
pub fn sweep_after(device: &Device) {
    on_the_emulator(|| sweep(device.fabric().unwrap()));
}

/// Runs a test in a process of its own, with these variables. There `Device::open` has a private
/// fabric. This must be the test's only call.
pub fn alone(variables: &[(&str, &str)], test: impl FnOnce()) {
    const IS_ALONE: &str = "BNXT_RE_TEST_IS_ALONE";
    const FINISHED: &str = "the test has run";
    if std::env::var_os(IS_ALONE).is_some() {
        test();
        return println!("{FINISHED}");
    }
    let fabric = Fabric::private().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env(IS_ALONE, "1").env(Fabric::VARIABLE, fabric.path()).envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && out.contains(FINISHED), "{}\n{errors}", output.status);
}
