//! Seeded random jobs with small limits.

use bnxt_re::comm::Limits;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub ranks: usize,
    pub limits: Limits,
    /// The seed for what the ranks do.
    pub seed: u64,
}

prop_compose! {
    fn cases()(
        ranks in 1..=4_usize,
        (eager_words, more_words) in (16..40_usize, prop_oneof![Just(0), 1..100_usize]),
        (eager_credits, max_credits, ring_credits) in (1..=4_u8, 1..=3_u8, 0..=5_u8),
        (send_tokens, backlog) in (1..=5_u16, 1..=3_u16),
        unreceived_bytes in prop_oneof![Just(1), 2..4000_usize, Just(1 << 20)],
        seed in any::<u64>(),
    ) -> Case {
        let (eager_bytes, max_bytes) = (8 * eager_words, 8 * (eager_words + more_words));
        let limits = Limits {
            eager_bytes,
            max_bytes,
            eager_credits,
            max_credits,
            ring_credits,
            send_tokens,
            backlog,
            unreceived_bytes,
        };
        Case { ranks, limits, seed }
    }
}

pub fn each_case(seed: u64, count: u32, test: impl Fn(Case)) {
    // The threads' order is not part of a case, so shrinking would mislead.
    let mut config = Config { failure_persistence: None, max_shrink_iters: 0, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = count;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(seed);
    }
    println!("seed {}", config.rng_seed);
    let outcome = TestRunner::new(config).run(&cases(), |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
