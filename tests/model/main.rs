//! Random requests against a plain model of memory and completions.
//!
//! `PROPTEST_CASES` raises the number of cases, and `PROPTEST_RNG_SEED` picks other ones.

#[path = "../support/mod.rs"]
mod support;

mod model;
mod player;
mod script;

use bnxt_re::{Counters, Profile};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::cell::RefCell;

fn agrees_with_the_model(profile: Profile) {
    let mut config =
        Config { failure_persistence: None, max_shrink_time: 30_000, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(profile.part_id().into());
    }
    println!("seed {}", config.rng_seed);
    let totals = RefCell::new(Counters::default());
    let outcome = TestRunner::new(config).run(&script::scripts(profile), |script| {
        let counters = player::play(&script);
        *totals.borrow_mut() += counters;
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    let totals = totals.into_inner();
    println!("{totals:?}");
    let rare = [totals.direct, totals.rnr_naks_received, totals.failures];
    assert!(!rare.contains(&0), "the cases missed a way through the device");
}

#[test]
fn devices_have_the_engines_that_were_asked_for() {
    let engines = bnxt_re::test_support::nic(&bnxt_re::Device::private().unwrap()).engine_count();
    let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).unwrap().unwrap();
    let asked = std::env::var("BNXT_RE_ENGINES").map(|it| it.parse().unwrap());
    assert_eq!(engines, asked.unwrap_or(cores.min(8) as usize));
}

#[test]
fn thor_agrees_with_the_model() {
    agrees_with_the_model(Profile::Thor);
}

#[test]
fn thor2_agrees_with_the_model() {
    agrees_with_the_model(Profile::Thor2);
}
