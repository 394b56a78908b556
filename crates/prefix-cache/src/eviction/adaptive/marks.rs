//! Samples a path: a hash of its prefix at fixed positions, which grow further apart with depth.

use batchloom_pool_alloc::PageSize;

use crate::{Token, Visit, hash::mix};

const MIN_STRIDE: usize = 64;
/// Marks between a position and its double.
const MARKS_PER_DOUBLING: usize = 8;
/// The most tokens that are summed before the sum joins the chain.
const BLOCK: usize = 1024;

/// A random odd weight for each half of each token in a block.
static WEIGHTS: [i16; 2 * BLOCK] = {
    let (mut weights, mut at) = ([0; 2 * BLOCK], 0);
    while at < weights.len() {
        weights[at] = mix(mix(1, at as u64), 0) as i16 | 1;
        at += 1;
    }
    weights
};

/// Stands for the tokens since the mark before.
#[derive(Debug, Clone, Copy)]
pub(super) struct Mark {
    pub(super) hash: u64,
    /// How often the distance between marks has doubled from one [`unit`].
    pub(super) doublings: u8,
    /// The node in which the position lies, and how far into it.
    pub(super) visit: usize,
    pub(super) offset: usize,
}

/// A weighted sum does not depend on where nodes divide the tokens, and compiles to one vector
/// multiply-add for several of them.
fn weigh(tokens: &[Token], position: usize) -> i32 {
    let dot = |sum: i32, halves: &[i16], weights: &[i16]| {
        let terms = halves.iter().zip(weights).map(|(&a, &b)| i32::from(a) * i32::from(b));
        terms.fold(sum, i32::wrapping_add)
    };
    let halves: &[i16] = bytemuck::cast_slice(tokens);
    let weights = &WEIGHTS[2 * (position % BLOCK)..][..halves.len()];
    // The compiler uses the full width of a vector only for a fixed length.
    let (halves, weights) = (halves.as_chunks::<32>(), weights.as_chunks::<32>());
    let chunks = halves.0.iter().zip(weights.0);
    chunks.fold(dot(0, halves.1, weights.1), |sum, (halves, weights)| dot(sum, halves, weights))
}

/// The least distance between marks, in tokens. Marks lie on page boundaries, as hits do.
pub(super) fn unit(page: PageSize) -> usize {
    MIN_STRIDE.next_multiple_of(page.get() as usize)
}

/// No two marks around `position` are further apart, unless they are one [`unit`] apart.
pub(super) fn widest_gap(position: usize) -> usize {
    position / MARKS_PER_DOUBLING
}

pub(super) fn sample(path: &[Visit<'_>], unit: usize, marks: &mut Vec<Mark>) {
    marks.clear();
    let (mut chain, mut sum, mut position) = (0, 0i32, 0);
    let (mut next, mut doublings) = (unit, 0);
    for (visit, &Visit { tokens, context, .. }) in path.iter().enumerate() {
        chain ^= context;
        let mut offset = 0;
        while offset < tokens.len() {
            let len = (BLOCK - position % BLOCK).min(next - position).min(tokens.len() - offset);
            sum = sum.wrapping_add(weigh(&tokens[offset..][..len], position));
            (offset, position) = (offset + len, position + len);
            if position == next || position % BLOCK == 0 {
                (chain, sum) = (mix(chain, sum as u64), 0);
            }
            if position == next {
                marks.push(Mark { hash: chain, doublings, visit, offset });
                doublings += u8::from(position == 2 * MARKS_PER_DOUBLING * (unit << doublings));
                next += unit << doublings;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn hashes(parts: &[&[Token]], context: u64) -> Vec<u64> {
        let visit = |tokens| Visit { tokens, context: 0, hits: 1, class: 0, tail: None };
        let mut path: Vec<_> = parts.iter().copied().map(visit).collect();
        path[0].context = context;
        let mut marks = Vec::new();
        sample(&path, 48, &mut marks);
        marks.iter().map(|mark| mark.hash).collect()
    }

    #[test]
    fn marks_do_not_depend_on_where_nodes_end() {
        let tokens: Vec<_> = (0..40_000).collect();
        for split in [0, 1, 32, 1000, 33_333] {
            assert_eq!(hashes(&[&tokens[..split], &tokens[split..]], 0), hashes(&[&tokens], 0));
        }
    }

    #[test]
    fn the_distance_between_marks_doubles_every_eight() {
        let visit = Visit { tokens: &[0; 80], context: 0, hits: 1, class: 0, tail: None };
        let mut marks = Vec::new();
        sample(&[visit], 2, &mut marks);
        let expected = (2..=32).step_by(2).chain((36..=64).step_by(4)).chain([72, 80]);
        assert!(marks.iter().map(|mark| mark.offset).eq(expected));
        assert_eq!(marks.iter().map(|mark| 2 << mark.doublings).sum::<usize>(), 80);
    }

    #[test]
    fn a_swap_of_two_tokens_or_another_context_changes_every_later_mark() {
        let tokens: Vec<_> = (0..512).collect();
        let mut seen: HashSet<_> = hashes(&[&tokens], 1).into_iter().collect();
        for other in 0..32 {
            let mut swapped = tokens.clone();
            swapped.swap(0, other);
            assert!(hashes(&[&swapped], 0).into_iter().all(|hash| seen.insert(hash)));
        }
    }
}
