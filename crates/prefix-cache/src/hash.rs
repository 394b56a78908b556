//! A hash that is equal on every rank, which the tree's own hasher need not be. It never decides a
//! hit.

use std::hash::{Hash, Hasher};

#[inline]
pub(crate) const fn mix(chain: u64, value: u64) -> u64 {
    let product = (chain ^ value ^ 0x2545_F491_4F6C_DD1D) as u128 * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}

pub(crate) fn stable_hash(value: impl Hash) -> u64 {
    let mut chain = Chain(0);
    value.hash(&mut chain);
    chain.finish()
}

struct Chain(u64);

impl Hasher for Chain {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        let chain = words.iter().fold(self.0, |chain, &word| mix(chain, u64::from_le_bytes(word)));
        // The leading one tells trailing zeros from no bytes.
        self.0 = mix(chain, rest.iter().fold(1, |last, &byte| last << 8 | u64::from(byte)));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
