//! A seeded random number generator, for the stress and fault suites.

use super::setting;

pub struct Rng(u64);

impl Rng {
    /// Each `stream` has a sequence of its own. `FUMEHOOD_TEST_SEED` changes all of them.
    pub fn new(stream: usize) -> Self {
        let seed: u64 = setting("SEED").map_or(1, |seed| seed.to_string_lossy().parse().unwrap());
        Self(seed << 32 | stream as u64)
    }

    /// Returns a number below `bound`, from SplitMix64.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ mixed >> 31) % bound as u64).unwrap()
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Returns `long` if `FUMEHOOD_TEST_LONG` is set, and otherwise `short`.
pub fn short_or_long(short: usize, long: usize) -> usize {
    if setting("LONG").is_some() { long } else { short }
}
