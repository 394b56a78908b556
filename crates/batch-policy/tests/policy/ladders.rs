use std::num::NonZeroU32;

use batchloom_batch_policy::{
    Alignment, Eager, Field, Ladder, MAX_BUCKET, Policy, Settings, Stage,
};
use proptest::{collection::btree_set, prelude::*};

use crate::broken;

fn alignment(width: u32, tp: u32, cp: u32) -> Alignment {
    let [tokens_per_request, attention_tp, attention_cp] =
        [width, tp, cp].map(|n| NonZeroU32::new(n).unwrap());
    Alignment { tokens_per_request, attention_tp, attention_cp }
}

fn policy(running: u32, cap: u32) -> Policy {
    let overrides = Settings::new().with(Field::CudaGraphMaxBs, cap);
    Stage::new(running).merge(&overrides).unwrap().validate("model", None::<u32>).unwrap()
}

#[test]
fn f26_a_batch_between_the_last_default_and_the_limit_has_a_graph() {
    let policy = policy(12, 12);
    let bucket = policy.bucket(9).unwrap();
    assert_eq!((bucket.size, policy.ladder().unwrap().sizes()[bucket.index as usize]), (12, 12));
    let reason = policy.bucket(13).unwrap_err();
    assert_eq!(reason, Eager::AboveTop { batch: 13, top: 12 });
    assert_eq!(reason.to_string(), "a batch of 13 is above the largest bucket, 12");

    let gap = Settings::new().with(Field::CudaGraphBs, vec![1, 2, 4, 8]);
    let refused = Stage::new(12).merge(&gap).unwrap().validate("model", None::<u32>);
    assert_eq!(broken(refused), ["cuda_graph_bs.top_mismatch"]);
}

#[test]
fn the_prefill_ladder_widens_its_stride_and_ends_at_the_cap() {
    let ladder = Ladder::prefill(5500).unwrap();
    assert_eq!(ladder.sizes().len(), 8 + 14 + 8 + 8 + 12 + 2 + 1);
    let padded =
        [1, 33, 257, 513, 1025, 4097, 5121].map(|tokens| ladder.bucket(tokens).unwrap().size);
    assert_eq!(padded, [4, 48, 288, 576, 1280, 4608, 5500]);
    assert_eq!(Ladder::prefill(3).unwrap().sizes(), [3]);
}

#[test]
fn the_speculative_ladder_is_finer() {
    let ladder = Ladder::speculative(300).unwrap();
    assert_eq!(ladder.sizes().len(), 8 + 12 + 7 + 24 + 2 + 1);
    let padded = [7, 9, 33, 41, 65, 257, 289].map(|batch| ladder.bucket(batch).unwrap().size);
    assert_eq!(padded, [7, 10, 40, 44, 72, 272, 300]);
}

#[test]
fn alignment_counts_tokens_and_checks_coverage_afterwards() {
    let sizes = |policy: Policy| policy.ladder().unwrap().sizes().to_vec();
    assert_eq!(sizes(policy(16, 16).aligned(alignment(1, 8, 2)).unwrap()), [8, 16]);
    assert_eq!(sizes(policy(16, 16).aligned(alignment(4, 8, 1)).unwrap()), [2, 4, 8, 12, 16]);
    assert_eq!(sizes(policy(20, 64).aligned(alignment(1, 2, 3)).unwrap()), [12, 24]);

    let error = policy(12, 12).aligned(alignment(1, 8, 1)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "invalid batch policy for model:\n  cuda_graph_bs.below_running: the largest aligned bucket, 8, \
         is below max_running_requests, 12; a cuda_graph_max_bs of 16 would cover it"
    );
    assert_eq!(sizes(policy(12, 16).aligned(alignment(1, 8, 1)).unwrap()), [8, 16]);
    let huge = alignment(u32::MAX, u32::MAX, u32::MAX - 1);
    assert_eq!(broken(policy(4, 4).aligned(huge)), ["cuda_graph_bs.empty"]);
}

#[test]
fn a_cap_of_two_billion_is_refused_with_the_limit() {
    const CAP: u32 = 2_000_000_000;
    let settings = Settings::new()
        .with(Field::MaxRunningRequests, 1)
        .with(Field::CudaGraphMaxBs, CAP)
        .with(Field::CudaGraphBs, vec![1, CAP]);
    for error in [
        Ladder::decode(CAP).unwrap_err(),
        Ladder::prefill(CAP).unwrap_err(),
        Ladder::speculative(CAP).unwrap_err(),
        Ladder::new(&[CAP]).unwrap_err(),
        Stage::new(CAP).merge(&Settings::new()).unwrap_err(),
        settings.validate("model", None::<u32>).unwrap_err(),
    ] {
        assert!(error.to_string().ends_with("too_large: 2000000000 is over the limit of 1048576"));
    }
    assert_eq!(Ladder::decode(MAX_BUCKET).unwrap().top(), MAX_BUCKET);
}

proptest! {
    #[test]
    fn a_validated_policy_covers_every_batch_up_to_the_request_limit(
        running in 1..80u32,
        sizes in btree_set(1..100u32, 1..12),
        (width, tp, cp) in (1..5u32, 1..5u32, 1..4u32),
    ) {
        let sizes = Vec::from_iter(sizes);
        let top = sizes[sizes.len() - 1];
        let overrides = Settings::new().with(Field::CudaGraphMaxBs, top).with(Field::CudaGraphBs, sizes);
        let result = Stage::new(running).merge(&overrides).unwrap().validate("model", None::<u32>);
        prop_assert_eq!(result.is_ok(), top >= running);
        let aligned = result.iter().flat_map(|policy| policy.aligned(alignment(width, tp, cp))).next();
        for policy in result.iter().chain(&aligned) {
            let sizes = policy.ladder().unwrap().sizes();
            for batch in 1..=running {
                let bucket = policy.bucket(batch).unwrap();
                prop_assert_eq!(Some(bucket.index as usize), sizes.iter().position(|&size| size >= batch));
                prop_assert_eq!(bucket.size, sizes[bucket.index as usize]);
            }
        }
        for size in aligned.iter().flat_map(|policy| policy.ladder().unwrap().sizes()) {
            prop_assert_eq!((size * width % tp, size * width % cp), (0, 0));
        }
    }
}
