use batchloom_capturer::{
    Config, Layout, RankSlice, StepError, count_load, hook, narrow_and_scatter,
};

use crate::{create, missing, run, small};

#[test]
fn f22_padding_is_neither_stored_nor_counted() {
    let layout = Layout::routed_experts(2, 0..2, 2, 4).unwrap();
    // Three tokens padded to four. The hook sees logical expert 1, not its physical slot 5.
    let (slots, ids) = ([4, 5, 6, 0], [1, 0, 1, 2, 3, 1, -1, 1]);
    let mut capturer = create(Config { layout: layout.clone(), count_load: true, ..small() });
    let step = capturer.begin(&slots).unwrap();
    for layer in 0..2 {
        assert_eq!(hook(Some(&mut capturer), layer, ids, 2), ids);
    }
    capturer.commit(step).unwrap();

    let rows = capturer.read(&[1u32], 0, 4).unwrap();
    assert_eq!(rows.to_vec(), [1, 0, 1, 0, 1, 2, 1, 2, 3, 1, 3, 1]);
    assert_eq!(capturer.load(), [1, 3, 1, 1, 1, 3, 1, 1]);
    assert_eq!(capturer.read(&[0u32], 0, 2), Err(missing(0..1)));
    capturer.reset_load();
    assert_eq!(capturer.load(), [0; 8]);

    let mut load = [0; 8];
    count_load(&layout, 1, &ids, 2, &slots, 4, &mut load).unwrap();
    assert_eq!(load, [0, 0, 0, 0, 1, 3, 1, 1]);

    // A physical id is caught when it lies beyond the logical ones.
    let refused = count_load(&layout, 0, &[0, 5], 2, &[4], 4, &mut load);
    assert_eq!(refused, Err(StepError::BadValue { token: 0, layer: 0, value: 5, limit: 4 }));
    assert_eq!(load, [0, 0, 0, 0, 1, 3, 1, 1]);
}

#[test]
fn the_hook_passes_its_argument_through_when_off() {
    assert_eq!(hook(None, 99, [-7, 1 << 30], 0), [-7, 1 << 30]);
}

#[test]
fn a_value_that_does_not_fit_fails_the_step_and_leaves_no_stale_row() {
    for value in [-1, 256, 512, i32::MIN, i32::MAX] {
        let mut capturer = create(small());
        run(&mut capturer, 4..6, &[1, 2]);
        let step = capturer.begin(&[5]).unwrap();
        hook(Some(&mut capturer), 0, [value], 1);
        let error = StepError::BadValue { token: 0, layer: 0, value, limit: 256 };
        assert_eq!(capturer.commit(step), Err(error));
        assert_eq!(capturer.read(&[1u32], 0, 3), Err(missing(1..2)));
    }
}

#[test]
fn a_skipped_dense_or_draft_layer_fails_the_step() {
    let layout = Layout::routed_experts(3, 1..3, 1, 8).unwrap();
    let mut capturer = create(Config { layout, ..small() });
    for (layers, error) in [
        (&[1][..], StepError::MissingLayer(2)),
        (&[0, 1, 2], StepError::UnknownLayer(0)),
        (&[1, 2, 3], StepError::UnknownLayer(3)),
    ] {
        let step = capturer.begin(&[4]).unwrap();
        for &layer in layers {
            hook(Some(&mut capturer), layer, [1], 1);
        }
        assert_eq!(capturer.commit(step), Err(error));
    }
}

#[test]
fn steps_commit_once_and_in_launch_order() {
    let mut capturer = create(small());
    let first = capturer.begin(&[4, 5]).unwrap();
    capturer.capture(0, &[1, 2], 1).unwrap();
    let second = capturer.begin(&[5]).unwrap();
    capturer.capture(0, &[3], 1).unwrap();
    assert_eq!(capturer.begin(&[6]), Err(StepError::TooManySteps(2)));
    assert_eq!(capturer.commit(second), Err(StepError::OutOfOrder(second)));
    capturer.commit(first).unwrap();
    assert_eq!(capturer.commit(first), Err(StepError::OutOfOrder(first)));
    assert_eq!(capturer.read(&[1u32], 0, 3).unwrap().to_vec(), [1, 2]);
    capturer.commit(second).unwrap();
    assert_eq!(capturer.read(&[1u32], 0, 3).unwrap().to_vec(), [1, 3]);
}

#[test]
fn a_surplus_step_does_not_write_for_a_page_s_next_owner() {
    let mut capturer = create(small());
    let surplus = capturer.begin(&[4]).unwrap();
    capturer.capture(0, &[9], 1).unwrap();
    capturer.forget([1]);
    capturer.commit(surplus).unwrap();
    assert_eq!(capturer.read(&[1u32], 0, 2), Err(missing(0..1)));
}

#[test]
fn a_rank_keeps_its_own_rows_without_shared_experts() {
    let layout = Layout::routed_experts(1, [0], 1, 8).unwrap().with_shared_experts(1);
    let mut capturer = create(Config { layout, dp_size: 2, ..small() });
    let slice = RankSlice::Packed { rank: 1, tokens: &[1, 2] };
    let step = capturer.begin_on_rank(&[4, 5], slice).unwrap();
    capturer.capture(0, &[1, 8, 2, 8, 3, -1], 2).unwrap();
    capturer.commit(step).unwrap();
    assert_eq!(capturer.read(&[1u32], 0, 3).unwrap().to_vec(), [2, 3]);
}

#[test]
fn misshapen_input_is_refused() {
    let mut capturer = create(small());
    assert_eq!(capturer.capture(0, &[1], 1), Err(StepError::NoStep));
    assert_eq!(capturer.begin(&[36]), Err(StepError::BadSlot { slot: 36, slots: 36 }));
    let too_many = StepError::TooManyTokens { tokens: 17, limit: 16 };
    assert_eq!(capturer.begin(&[4; 17]), Err(too_many.clone()));

    let step = capturer.begin(&[4, 5]).unwrap();
    assert_eq!(capturer.capture(0, &[1; 17], 1), Err(too_many));
    assert_eq!(
        capturer.capture(0, &[1; 4], 2),
        Err(StepError::BadWidth { width: 2, k: 1, shared: 0 })
    );
    assert!(matches!(capturer.capture(0, &[1], 1), Err(StepError::BadLength { .. })));
    assert!(matches!(capturer.commit_narrowed(step, &[1]), Err(StepError::BadLength { .. })));
}

#[test]
fn narrowed_rows_are_checked_too() {
    let mut capturer = create(Config { layout: Layout::indexer(1, 2, 300).unwrap(), ..small() });
    let step = capturer.begin(&[0, 4]).unwrap();
    capturer.commit_narrowed(step, &[0x2b, 1, 0xff, 0xff]).unwrap();
    assert_eq!(capturer.read(&[1u32], 0, 2).unwrap().to_vec(), [299, -1]);

    let step = capturer.begin(&[0, 4]).unwrap();
    let error = StepError::BadValue { token: 1, layer: 0, value: 300, limit: 300 };
    assert_eq!(capturer.commit_narrowed(step, &[0, 0, 0x2c, 1]), Err(error));
}

#[test]
fn the_twin_changes_nothing_when_it_refuses() {
    let layout = Layout::routed_experts(2, 0..2, 1, 4).unwrap();
    let (mut store, mut load) = ([9; 6], [0; 8]);
    let mut twin = |layers: [[i32; 2]; 2], slots: [u32; 2]| {
        narrow_and_scatter(&layout, layers, 1, &slots, 1, &mut store, Some(&mut load))
    };
    let error = StepError::BadValue { token: 1, layer: 1, value: 4, limit: 4 };
    assert_eq!(twin([[1, 2], [3, 4]], [1, 2]), Err(error));
    assert_eq!(twin([[1, 2], [3, 0]], [1, 3]), Err(StepError::BadSlot { slot: 3, slots: 3 }));
    twin([[1, 2], [3, 4]], [2, 0]).unwrap();
    assert_eq!((store, load), ([9, 9, 9, 9, 1, 3], [0, 1, 0, 0, 0, 0, 0, 1]));
}

#[test]
fn narrowed_rows_are_checked_at_the_edges_of_every_type() {
    for (k, limit) in [3, 300].into_iter().flat_map(|k| [200, 60_000, 70_000].map(|n| (k, n))) {
        let layouts = [Layout::routed_experts(1, [0], k, limit), Layout::indexer(1, k, limit)];
        for (layout, lowest) in layouts.map(Result::unwrap).into_iter().zip([0, -1]) {
            let (size, limit) = (layout.dtype().bytes(), limit as i32);
            let mut capturer = create(Config::new(layout, 36, 4, 16));
            for value in [-2, -1, 0, limit - 1, limit] {
                let mut rows = vec![0; 2 * k * size];
                rows[(2 * k - 1) * size..].copy_from_slice(&value.to_le_bytes()[..size]);
                let step = capturer.begin(&[4, 0, 5]).unwrap();
                let outcome = capturer.commit_narrowed(step, &rows);
                if (lowest..limit).contains(&value) {
                    assert_eq!(capturer.read(&[1u32], 0, 3).unwrap().to_vec()[2 * k - 1], value);
                } else {
                    assert!(matches!(outcome, Err(StepError::BadValue { token: 2, .. })));
                }
            }
        }
    }
}

#[test]
fn counted_rows_bring_their_own_load() {
    let mut capturer = create(Config { count_load: true, ..small() });
    let mut load = [0; 256];
    load[7] = 2;
    let step = capturer.begin(&[4, 5]).unwrap();
    assert_eq!(capturer.describe_step([1, 2, 1]).unwrap().slots, [4, 5]);
    capturer.commit_counted(step, &[7, 7], &load).unwrap();
    let step = capturer.begin(&[4, 5]).unwrap();
    assert!(capturer.commit_counted(step, &[7, 7], &load[1..]).is_err());
    assert_eq!((capturer.load()[7], capturer.load().iter().sum::<u64>()), (2, 2));
    assert_eq!(capturer.read(&[1u32], 0, 3), Err(missing(0..2)));
}
