//! Finds the ladder with the least padding, exactly.
//!
//! A best ladder uses only sizes that occur, plus the cap. Choosing them is a shortest path with a
//! fixed number of edges, whose weights satisfy the quadrangle inequality. So the least cost is
//! convex in the number of buckets: charge a price for each bucket, solve without the limit in
//! linear time, and search for the price at which the limit is met.

use std::collections::VecDeque;

use crate::{Field, Ladder, MAX_BUCKET, PolicyError};

/// A size that may become a bucket. Point 0 stands for "no bucket yet".
struct Point {
    size: i128,
    /// Steps of this size or less.
    steps_so_far: i128,
}

/// The cheapest path from the first point to the last, where each bucket costs `half_price / 2`.
fn cheapest(points: &[Point], half_price: i128) -> Vec<usize> {
    let mut cost = vec![0; points.len()];
    let mut previous = vec![0; points.len()];
    // The points that may precede a later bucket, each with the size from which it is the best.
    let mut candidates = VecDeque::from([(0, i128::MIN)]);
    for (at, point) in points.iter().enumerate().skip(1) {
        while candidates.get(1).is_some_and(|&(_, from)| from <= point.size) {
            candidates.pop_front();
        }
        let best = candidates[0].0;
        let steps = point.steps_so_far - points[best].steps_so_far;
        cost[at] = cost[best] + 2 * point.size * steps + half_price;
        previous[at] = best;
        if at + 1 == points.len() {
            break;
        }
        let mut wins_from = i128::MIN;
        while let Some(&(rival, from)) = candidates.back() {
            let steps = point.steps_so_far - points[rival].steps_so_far;
            wins_from = (cost[at] - cost[rival]).div_euclid(2 * steps) + 1;
            if wins_from > from {
                break;
            }
            candidates.pop_back();
        }
        candidates.push_back((at, wins_from));
    }
    let back = |&at: &usize| (at > 0).then(|| previous[at]);
    let mut path: Vec<_> = std::iter::successors(Some(points.len() - 1), back).collect();
    path.reverse();
    path
}

/// The cheapest path with exactly `buckets` edges, fewer than there are points after the first.
fn cheapest_with(points: &[Point], buckets: usize) -> Vec<usize> {
    // Savings are whole numbers, so at a price of a whole number and a half no two counts tie.
    let at_price = |price: i128| cheapest(points, 2 * price + 1);
    let last = &points[points.len() - 1];
    // Savings shrink with each bucket and add up to less than the cost of the cap alone.
    let (mut too_low, mut enough) = (-1, last.size * last.steps_so_far / buckets as i128 + 1);
    while enough - too_low > 1 {
        let price = too_low.midpoint(enough);
        let path = at_price(price);
        match (path.len() - 1).cmp(&buckets) {
            std::cmp::Ordering::Equal => return path,
            std::cmp::Ordering::Less => enough = price,
            std::cmp::Ordering::Greater => too_low = price,
        }
    }
    // Both paths are cheapest at the price between them. Where an edge of the longer lies within
    // an edge of the shorter, crossing over costs nothing, and every count in between can be had.
    let (short, long) = (at_price(enough), at_price(too_low));
    let extra = buckets + 1 - short.len();
    let crossing = (1..short.len()).find(|&at| long[at + extra] <= short[at]);
    let at = crossing.unwrap_or(short.len() - 1);
    [&long[..at + extra], &short[at..]].concat()
}

impl Ladder {
    /// The ladder of at most `graphs` buckets, ending at `cap`, with the least
    /// [`padding`](Self::padding) on traffic where `steps_by_size[n]` steps had a batch of `n`.
    ///
    /// Sizes above `cap` run without a graph, and do not count.
    pub fn fitted(steps_by_size: &[u64], graphs: u32, cap: u32) -> Result<Self, PolicyError> {
        Field::MaxBs.up_to(cap.into(), MAX_BUCKET)?;
        Field::Graphs.positive(graphs.into())?;
        let mut points = vec![Point { size: 0, steps_so_far: 0 }];
        let mut steps_so_far = 0;
        for size in 1..=cap {
            let steps = steps_by_size.get(size as usize).copied().unwrap_or(0);
            steps_so_far += i128::from(steps);
            if steps > 0 || size == cap {
                points.push(Point { size: size.into(), steps_so_far });
            }
        }
        let path = if points.len() - 1 <= graphs as usize {
            (0..points.len()).collect()
        } else {
            cheapest_with(&points, graphs as usize)
        };
        Ok(Self::from_checked(path[1..].iter().map(|&at| points[at].size as u32).collect()))
    }
}
