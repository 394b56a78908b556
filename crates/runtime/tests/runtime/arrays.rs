//! The arrays for attention kernels, against values worked out by hand.

use batchloom_runtime::{batch_policy::Stage, pool_alloc::RowId, *};

use crate::rig::{Rig, pool, request};

fn filled(fill: impl FnOnce(&mut [i32]) -> Result<usize, ArrayError>) -> Vec<i32> {
    let mut out = vec![99; 64];
    let len = fill(&mut out).unwrap();
    assert!(out.drain(len..).all(|untouched| untouched == 99));
    out
}

fn step(rig: &mut Rig, table: &mut PageTable) {
    rig.step();
    table.apply(&rig.batch);
}

#[test]
fn a_prefill_after_a_hit_beside_a_decode() {
    let mut rig = Rig::new(&Settings { mixed: true, ..pool(8, 4) });
    let mut table = PageTable::full(rig.runtime.dimensions());
    rig.submit(request(1, 0..4, 1));
    rig.submit(request(2, 10..13, 5));
    step(&mut rig, &mut table);
    rig.submit(request(3, 0..6, 1));
    step(&mut rig, &mut table);

    // Request 3 has pages 1 and 3, with 4 tokens cached and 2 new. Request 2 has page 2, with 3 and 1.
    let arrays = table.arrays(&rig.batch);
    assert_eq!(filled(|out| arrays.positions(out)), [4, 5, 3]);
    assert_eq!(filled(|out| arrays.slot_mapping(out)), [12, 13, 11]);
    assert_eq!(filled(|out| arrays.qo_indptr(out)), [0, 2, 3]);
    assert_eq!(filled(|out| arrays.kv_indptr(out)), [0, 2, 3]);
    assert_eq!(filled(|out| arrays.kv_indices(out)), [1, 3, 2]);
    assert_eq!(filled(|out| arrays.last_page_len(out)), [2, 4]);
    assert_eq!(filled(|out| arrays.cu_seqlens_k(out)), [0, 6, 10]);
    assert_eq!(filled(|out| arrays.cache_seqlens(out)), [6, 4]);
    assert_eq!(filled(|out| arrays.block_table(2, out)), [1, 3, 2, 0]);

    assert_eq!(arrays.positions(&mut [0u32; 2]), Err(ArrayError::TooShort { needed: 3, len: 2 }));
    assert_eq!(
        arrays.block_table(1, &mut [0; 9]),
        Err(ArrayError::TooNarrow { needed: 2, width: 1 })
    );
    let missed = PageTable::full(rig.runtime.dimensions());
    assert_eq!(
        missed.arrays(&rig.batch).kv_indices(&mut [0; 9]),
        Err(ArrayError::StaleTable(RowId(1)))
    );
}

#[test]
fn f26_a_decode_is_padded_to_its_bucket_and_a_larger_one_has_none() {
    let mut rig = Rig::new(&pool(8, 4));
    let mut table = PageTable::full(rig.runtime.dimensions());
    rig.runtime
        .use_graphs(Stage::new(4).merge(&<_>::default()).unwrap().validate("model", 4).unwrap());
    (1..=3).for_each(|id| rig.submit(request(id, 0..id as u32, 3)));
    step(&mut rig, &mut table);
    assert_eq!(rig.batch.bucket(), None);
    step(&mut rig, &mut table);
    assert_eq!(rig.batch.bucket(), Some(4));
    let arrays = table.arrays(&rig.batch);
    assert_eq!(filled(|out| arrays.slot_mapping(out)), [5, 10, 15, -1]);
    assert_eq!(filled(|out| arrays.kv_indices(out)), [1, 2, 3, 0]);
    assert_eq!(filled(|out| arrays.cache_seqlens(out)), [2, 3, 4, 1]);

    (4..=5).for_each(|id| rig.submit(request(id, 0..1, 2)));
    rig.step();
    assert_eq!((rig.step().len(), rig.batch.bucket()), (5, None));
}

#[test]
fn a_window_table_leaves_out_what_has_slid_out() {
    let mut rig = Rig::new(&Settings { window: Some(3), ..pool(10, 4) });
    let mut table = PageTable::window(rig.runtime.dimensions());
    rig.submit(request(1, 0..13, 2));
    step(&mut rig, &mut table);
    step(&mut rig, &mut table);
    let arrays = table.arrays(&rig.batch);
    assert_eq!(filled(|out| arrays.positions(out)), [13]);
    assert_eq!(filled(|out| arrays.kv_indices(out)), [3, 4]);
    assert_eq!(filled(|out| arrays.cache_seqlens(out)), [6]);
}

#[test]
fn a_unified_pool_gives_slabs_in_place_of_pages() {
    let attention = Attention::Mla { latent_rank: 1, rope_dim: 0 };
    let shape = Some(ModelShape { window_layers: 3, ..ModelShape::new(2, attention, 1) });
    let settings = Settings { window: Some(4), unified: true, ..pool(10, 4) };
    let mut runtime =
        Runtime::with(&settings, &Model { shape, ..Model::default() }, Parts::default()).unwrap();
    let (mut batch, mut table) = (Batch::default(), PageTable::window(runtime.dimensions()));
    runtime.submit(request(1, 0..5, 1), <_>::default()).unwrap();
    assert_eq!(runtime.plan(&mut batch, <_>::default()).unwrap(), Plan::Step);
    table.apply(&batch);
    // The two full pages have slabs 1 to 4, and the two window pages 5 to 7 and 8 to 10.
    assert_eq!(filled(|out| table.arrays(&batch).kv_indices(out)), [5, 8]);
    assert_eq!(
        filled(|out| table.arrays(&batch).of_part(2).slot_mapping(out)),
        [28, 29, 30, 31, 40]
    );
}

#[test]
fn a_speculative_step_has_a_graph_only_if_its_entries_are_of_one_length() {
    let mut rig = Rig::new(&Settings { draft_tokens: 3, context_len: Some(8), ..pool(16, 4) });
    rig.runtime
        .use_graphs(Stage::new(4).merge(&<_>::default()).unwrap().validate("model", 4).unwrap());
    for (prompt, len, bucket) in [(0..4, 4, Some(1)), (10..16, 2, None)] {
        rig.submit(request(prompt.start.into(), prompt, 2));
        rig.step();
        rig.step();
        assert_eq!((rig.batch.token_count().0, rig.batch.bucket()), (len, bucket));
    }
}

#[test]
fn context_parallel_ranks_take_the_positions_in_turn() {
    let mut rig = Rig::new(&Settings { dcp: 2, ..pool(4, 2) });
    rig.submit(request(1, 0..5, 1));
    rig.step();
    for (rank, slots, pages) in [(0, [2, -1, 3, -1, 4], &[1, 2][..]), (1, [-1, 2, -1, 3, -1], &[1])]
    {
        let mut table = PageTable::full(rig.runtime.dimensions()).on_dcp_rank(rank);
        table.apply(&rig.batch);
        assert_eq!(filled(|out| table.arrays(&rig.batch).slot_mapping(out)), slots);
        assert_eq!(filled(|out| table.arrays(&rig.batch).kv_indices(out)), pages);
    }
}
