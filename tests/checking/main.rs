//! The checker, on programs that make each mistake and on their corrected versions.

#[path = "../support/mod.rs"]
mod support;

mod buffers;
mod queues;
mod rings;

use bnxt_re::*;
use support::Net;

fn checked(fabric: &Fabric, profile: Profile) -> Device {
    Device::builder().fabric(fabric).profile(profile).check().open().unwrap()
}

/// Runs a test on each chip, with a checked device at each end.
fn each_chip(test: impl Fn(&Net)) {
    for profile in Profile::ALL {
        let fabric = Fabric::private().unwrap();
        let [near, far] = [(); 2].map(|()| checked(&fabric, profile).alloc_pd().unwrap());
        test(&Net { near, far });
    }
}

#[track_caller]
fn finds_nothing(device: &Device) {
    assert_eq!(device.findings().unwrap(), []);
}

/// The device's only finding of this severity, whose message must contain `words`.
#[track_caller]
fn finds(device: &Device, severity: Severity, mistake: Mistake, words: &str) -> Finding {
    let mut found = device.findings().unwrap();
    found.retain(|finding| finding.severity == severity);
    assert!(found.len() == 1 && found[0].mistake == mistake, "{found:#?}");
    assert!(found[0].message.contains(words), "{:?} lacks {words:?}", found[0].message);
    found.remove(0)
}
