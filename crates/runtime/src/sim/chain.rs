//! The stand-in for a model's arithmetic.

use batchloom_prefix_cache::Token;

/// The hash of a prefix. That of no tokens is 0, as a zeroed recurrent state is.
pub(super) type Hash = u32;

/// Two cycles a token, so that a replay measures the scheduler and not this.
#[inline]
pub(super) fn extend(hash: Hash, token: Token) -> Hash {
    hash.rotate_left(5).wrapping_add(token ^ 0x9E37_79B9)
}

/// Bits that each depend on all of `hash` and `salt`.
#[inline]
pub(super) fn scramble(hash: Hash, salt: u32) -> u32 {
    let wide = (u64::from(salt) << 32 | u64::from(hash)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    ((wide ^ wide >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 32) as u32
}

#[inline]
pub(super) fn sample(hash: Hash, vocabulary: Option<u32>) -> Token {
    let bits = scramble(hash, 0);
    vocabulary.and_then(|size| bits.checked_rem(size)).unwrap_or(bits >> 3 | 1 << 29)
}

/// The hash after each token.
pub(super) fn hashes(tokens: &[Token]) -> impl Iterator<Item = Hash> {
    tokens.iter().scan(0, |hash, &token| {
        *hash = extend(*hash, token);
        Some(*hash)
    })
}

/// The endless output of a [`SimWorker`](super::SimWorker) with this
/// [vocabulary](super::SimOptions::vocabulary) for `prompt`.
pub fn expected_output(
    prompt: &[Token],
    vocabulary: Option<u32>,
) -> impl Iterator<Item = Token> + use<> {
    let mut hash = hashes(prompt).last().unwrap_or(0);
    std::iter::repeat_with(move || {
        let token = sample(hash, vocabulary);
        hash = extend(hash, token);
        token
    })
}
