//! Rolls dice with SplitMix64. The recorded figures belong to these rolls, so no crate's update may
//! change them.

pub struct Dice(u64);

impl Dice {
    pub fn new(name: &str, seed: u64) -> Self {
        Self(name.bytes().fold(seed, |hash, byte| {
            hash.wrapping_mul(1_000_003) ^ u64::from(byte)
        }))
    }

    /// Returns a number from `least` to `most`, both included.
    pub fn between(&mut self, least: u64, most: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        least + (mixed ^ (mixed >> 31)) % (most - least + 1)
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::try_from(self.between(0, count as u64 - 1)).expect("it is below a usize")
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn one_in(&mut self, times: u64) -> bool {
        self.between(1, times) == 1
    }
}
