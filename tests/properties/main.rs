//! Seeded property tests of the parts that read bytes. `PROPTEST_RNG_SEED` and `PROPTEST_CASES`
//! explore further.

mod decoder;
mod fuzzed;
mod handles;
mod log;
mod seeds;
mod values;
mod work;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    let config = Config::default();
    let is_set = |variable| std::env::var_os(variable).is_some();
    Config {
        cases: if is_set("PROPTEST_CASES") { config.cases } else { cases },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { config.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..config
    }
}

/// Flipped bits and perhaps a cut, which gets further into a parser than random bytes do.
#[derive(Debug)]
struct Damage {
    flips: Vec<(Index, u8)>,
    cut: Option<Index>,
}

impl Damage {
    fn strategy() -> impl Strategy<Value = Damage> {
        (prop::collection::vec((any::<Index>(), 1..=255_u8), 0..3), any::<Option<Index>>())
            .prop_map(|(flips, cut)| Damage { flips, cut })
    }

    fn applied_to(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let length = bytes.len();
        if length > 0 {
            self.flips.iter().for_each(|(place, bits)| bytes[place.index(length)] ^= bits);
            bytes.truncate(self.cut.map_or(length, |cut| cut.index(length)));
        }
        bytes
    }
}
