use batchloom_batch_policy::{Ladder, Padding};
use proptest::{collection::vec, prelude::*};

use crate::broken;

fn padding(sizes: &[u32], steps_by_size: &[u64]) -> u128 {
    let pad = |batch: u32| sizes.iter().find(|&&size| size >= batch).map_or(0, |size| size - batch);
    (0..)
        .zip(steps_by_size)
        .skip(1)
        .map(|(batch, &steps)| u128::from(pad(batch)) * u128::from(steps))
        .sum()
}

/// Few distinct counts make many ladders tie, which is the hard case.
fn steps() -> impl Strategy<Value = u64> {
    prop_oneof![2 => Just(0), 6 => Just(1), 2 => 0..4u64, 1 => 0..1000u64]
}

proptest! {
    #[test]
    fn the_fitted_ladder_equals_brute_force(
        histogram in prop_oneof![vec(steps(), 0..14), vec(any::<u64>(), 0..14)],
        cap in 1..12u32,
    ) {
        let mut least = vec![u128::MAX; cap as usize + 1];
        for chosen in 0..1u32 << (cap - 1) {
            let sizes: Vec<_> = (1..cap).filter(|size| chosen >> (size - 1) & 1 == 1).chain([cap]).collect();
            least[sizes.len()] = least[sizes.len()].min(padding(&sizes, &histogram));
        }
        for graphs in 1..=cap {
            let ladder = Ladder::fitted(&histogram, graphs, cap).unwrap();
            prop_assert_eq!(&Ladder::new(ladder.sizes()).unwrap(), &ladder);
            prop_assert!(ladder.sizes().len() <= graphs as usize);
            prop_assert_eq!(ladder.top(), cap);
            prop_assert_eq!(padding(ladder.sizes(), &histogram), least[graphs as usize]);
        }
    }

    #[test]
    fn the_fitted_ladder_equals_a_plain_table_on_longer_inputs(histogram in vec(steps(), 2..60)) {
        let cap = histogram.len() - 1;
        let span = |below: usize, top: usize| (below + 1..=top).map(|n| histogram[n] * (top - n) as u64).sum::<u64>();
        let spans: Vec<Vec<_>> = (0..=cap).map(|top| (0..=top).map(|below| span(below, top)).collect()).collect();
        let mut least: Vec<_> = spans.iter().map(|to_top| to_top[0]).collect();
        for graphs in 1..=cap as u32 {
            let ladder = Ladder::fitted(&histogram, graphs, cap as u32).unwrap();
            prop_assert!(ladder.sizes().len() <= graphs as usize);
            prop_assert_eq!(ladder.padding(&histogram).padded, least[cap]);
            let extend = |to_top: &Vec<u64>| to_top.iter().zip(&least).map(|(a, b)| a + b).min().unwrap();
            least = spans.iter().map(extend).collect();
        }
    }
}

#[test]
fn even_traffic_gets_even_buckets() {
    let ladder = Ladder::fitted(&[1; 8193], 64, 8192).unwrap();
    assert_eq!(ladder.sizes(), (1..=64).map(|n| n * 128).collect::<Vec<_>>());
}

#[test]
fn padding_counts_real_padded_and_eager_steps() {
    let padding = Ladder::new(&[2, 4]).unwrap().padding(&[9, 3, 1, 2, 0, 7]);
    assert_eq!(padding, Padding { real: 11, padded: 5, eager_steps: 7 });
    assert_eq!(padding.fraction(), 5.0 / 16.0);
}

#[test]
fn impossible_fits_are_refused() {
    assert_eq!(broken(Ladder::fitted(&[], 0, 8)), ["graphs.not_positive"]);
    assert_eq!(broken(Ladder::fitted(&[], 1, 0)), ["max_bs.not_positive"]);
    assert_eq!(broken(Ladder::fitted(&[], 1, 2_000_000_000)), ["max_bs.too_large"]);
}
