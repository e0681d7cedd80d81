//! Injected faults and chaos, through the public API.

// The helpers check each completion before they return it.
#![allow(unused_must_use)]

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod cluster_rules;
mod conditions;
mod requests;
mod rules;
mod shared;

use bnxt_re::{Device, Fabric, ProtectionDomain};

fn inject(at: &ProtectionDomain, rules: &str) {
    at.device().inject(&rules.parse().unwrap()).unwrap();
}

/// `bnxt_re0` of rank 0 and `bnxt_re1` of rank 1, which are both opened with these rules.
fn net_with(rules: &str) -> support::Net {
    let fabric = Fabric::private().unwrap();
    let [near, far] = [0, 1].map(|number| {
        let device = Device::builder().fabric(&fabric).number(number).rank(number.into());
        device.faults(rules.parse().unwrap()).open().unwrap().alloc_pd().unwrap()
    });
    support::Net { near, far }
}
