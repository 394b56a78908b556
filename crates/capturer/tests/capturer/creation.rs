use batchloom_capturer::{
    Capturer, Config, CreateError, Dtype, IndexerLayers, Layout, RankSlice, StepLimits,
};

use crate::{create, small};

#[test]
fn f23_ids_take_the_narrowest_type_and_the_budget_is_checked_first() {
    let config =
        |experts| Config::new(Layout::routed_experts(4, 0..4, 2, experts).unwrap(), 1000, 1, 8);
    assert_eq!(config(256).footprint().ids_bytes, 8_000);
    assert_eq!(config(257).footprint().ids_bytes, 16_000);

    let needed_bytes = config(257).footprint().total_bytes();
    create(Config { budget_bytes: needed_bytes, ..config(257) });
    let budget_bytes = needed_bytes - 1;
    let refused = Capturer::new(Config { budget_bytes, ..config(257) }).unwrap_err();
    assert_eq!(refused, CreateError::OverBudget { needed_bytes, budget_bytes });

    // No machine could allocate this, so the refusal must come first.
    let huge = Layout::indexer(1 << 16, 1 << 20, 1 << 30).unwrap();
    let refused = Capturer::new(Config::new(huge, u32::MAX, 1, u32::MAX));
    assert!(matches!(refused, Err(CreateError::OverBudget { .. })));
}

#[test]
fn the_indexer_keeps_a_code_for_minus_one() {
    let dtype = |limit| Layout::indexer(1, 1, limit).unwrap().dtype();
    assert_eq!(
        [255, 256, 65_535, 65_536].map(dtype),
        [Dtype::U8, Dtype::U16, Dtype::U16, Dtype::I32]
    );
}

#[test]
fn dense_layers_take_no_space() {
    assert_eq!(Layout::routed_experts(61, 3..61, 8, 256).unwrap().row_bytes(), 58 * 8);
}

#[test]
fn the_indexer_pool_fits_the_default_budget_and_leaves_room_for_requests() {
    let config = Config::new(Layout::indexer(61, 2048, 1 << 17).unwrap(), 1 << 20, 64, 2048);
    let footprint = config.footprint();
    assert!(footprint.ids_bytes > config.budget_bytes / 4);
    assert!(footprint.total_bytes() < config.budget_bytes * 3 / 4);
}

#[test]
fn nothing_is_created_when_off_or_when_nothing_is_chosen() {
    assert!(Capturer::new(Config { enabled: false, ..small() }).unwrap().is_none());
    for (layers, k) in [(0, 8), (8, 0)] {
        let layout = Layout::indexer(layers, k, 100).unwrap();
        assert!(Capturer::new(Config { layout, ..small() }).unwrap().is_none());
    }
}

#[test]
fn only_the_indexer_refuses_attention_tp() {
    let config = Config { attention_tp_size: 2, ..small() };
    create(config.clone());
    let refused = Capturer::new(Config { layout: Layout::indexer(1, 1, 9).unwrap(), ..config });
    assert_eq!(refused.unwrap_err(), CreateError::AttentionTp(2));
}

#[test]
fn bad_settings_are_named() {
    let refused = Capturer::new(Config { page_tokens: 0, ..small() });
    assert_eq!(refused.unwrap_err(), CreateError::Zero("the page size"));
    for (moe_layers, layer) in [([1, 1], 1), ([2, 0], 0), ([0, 4], 4)] {
        let refused = Layout::routed_experts(4, moe_layers, 2, 8);
        assert_eq!(refused, Err(CreateError::BadLayer { layer, layers: 4 }));
    }
    assert_eq!(Layout::indexer(usize::MAX, 1, 1), Err(CreateError::TooLarge("the layer count")));
}

#[test]
fn staging_covers_unchunked_prompts_and_speculation() {
    let limits = StepLimits {
        chunk_tokens: Some(512),
        prefill_tokens: 4096,
        context_tokens: 9000,
        slots: 8000,
        max_running: 200,
        tokens_per_decode: 1,
        align_tokens: 1,
    };
    assert_eq!(limits.max_step_tokens(), 512);
    assert_eq!(StepLimits { chunk_tokens: None, ..limits }.max_step_tokens(), 8000);
    let speculating = StepLimits { tokens_per_decode: 3, align_tokens: 16, ..limits };
    assert_eq!(speculating.max_step_tokens(), 608);
}

#[test]
fn compressed_indexer_layers_are_numbered_densely() {
    let layers = IndexerLayers::Compressed(&[0, 4, 128, 4]);
    assert_eq!(layers.count(), 2);
    assert_eq!([0, 1, 2, 3, 4].map(|at| layers.index(at)), [None, Some(0), None, Some(1), None]);
    assert_eq!([1, 2].map(|at| IndexerLayers::All(2).index(at)), [Some(1), None]);
}

#[test]
fn a_rank_finds_its_rows() {
    let tokens = &[3, 1, 2];
    assert_eq!(RankSlice::Local.rows(2), Some(0..2));
    assert_eq!(RankSlice::Packed { rank: 2, tokens }.rows(2), Some(4..6));
    assert_eq!(RankSlice::Padded { rank: 2, batch_tokens: 4 }.rows(2), Some(8..10));
    assert_eq!(RankSlice::Packed { rank: 1, tokens }.rows(2), None);
    assert_eq!(RankSlice::Padded { rank: 0, batch_tokens: 1 }.rows(2), None);
}
