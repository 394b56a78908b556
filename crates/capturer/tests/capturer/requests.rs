use batchloom_capturer::{Config, Layout, OpenError, ReadError};

use crate::{create, missing, run, small};

#[test]
fn f20_a_hit_gets_the_first_computation_s_rows_or_is_told_they_are_missing() {
    let mut capturer = create(small());
    run(&mut capturer, 12..20, &[7; 8]);
    run(&mut capturer, 4..12, &[1, 2, 3, 4, 5, 6, 7, 8]);
    let mut hit = |pages: [u32; 2]| {
        let mut request = capturer.open(0, 8, 1).unwrap();
        capturer.collect(&mut request, &pages, 8).unwrap();
        // The KV moves to pages that another request used before.
        capturer.forget([3, 4]);
        request.finish(9).map(|rows| rows.to_vec())
    };
    assert_eq!(hit([1, 2]), Ok(vec![1, 2, 3, 4, 5, 6, 7, 8]));
    assert_eq!(hit([3, 4]), Err(missing(0..8)));
    assert_eq!(hit([1, 5]), Err(missing(4..8)));
    assert_eq!(capturer.first_missing(&[1u32, 5], 0..8), Ok(4));
}

#[test]
fn f21_rows_from_sampling_time_survive_retraction() {
    let mut capturer = create(small());
    let mut request = capturer.open(0, 2, 4).unwrap();
    // Three tokens are emitted. A fourth is computed, but the retraction drops it.
    run(&mut capturer, 4..9, &[1, 2, 3, 4, 5]);
    capturer.collect(&mut request, &[1u32, 2], 5).unwrap();
    request.retract(5);

    capturer.forget([1, 2]);
    run(&mut capturer, (8..12).chain([4]), &[11, 12, 13, 14, 15]);
    capturer.collect(&mut request, &[2u32, 1], 5).unwrap();
    assert_eq!(request.finish(6).unwrap().to_vec(), [1, 2, 3, 4, 15]);
}

#[test]
fn retraction_before_the_first_token_takes_the_repeated_prefill() {
    let mut capturer = create(small());
    let mut request = capturer.open(0, 3, 1).unwrap();
    run(&mut capturer, [4], &[1]);
    capturer.collect(&mut request, &[1u32], 2).unwrap();
    assert_eq!(request.missing().first(), Some(&(1..2)));
    request.retract(3);
    run(&mut capturer, 8..11, &[11, 12, 13]);
    capturer.collect(&mut request, &[2u32], 3).unwrap();
    assert_eq!(request.finish(4).unwrap().to_vec(), [11, 12, 13]);
}

#[test]
fn a_request_keeps_its_own_rows_when_its_page_is_swapped_for_a_duplicate() {
    let mut capturer = create(small());
    let mut request = capturer.open(1, 4, 2).unwrap();
    run(&mut capturer, 4..12, &[1, 2, 3, 4, 11, 12, 13, 14]);
    capturer.collect(&mut request, &[2u32], 4).unwrap();
    capturer.forget([2]);
    run(&mut capturer, [8], &[15]);
    capturer.collect(&mut request, &[1u32, 2], 5).unwrap();
    assert_eq!(request.finish(6).unwrap().to_vec(), [12, 13, 14, 15]);
}

#[test]
fn rejected_drafts_and_the_last_token_never_appear() {
    let mut capturer = create(small());
    let mut request = capturer.open(0, 1, 3).unwrap();
    run(&mut capturer, 4..8, &[1, 2, 98, 99]);
    capturer.collect(&mut request, &[1u32], 2).unwrap();
    run(&mut capturer, 6..8, &[3, 4]);
    capturer.collect(&mut request, &[1u32], 4).unwrap();
    assert_eq!(request.finish(4).unwrap().to_vec(), [1, 2, 3]);
}

#[test]
fn rows_that_were_never_collected_are_missing() {
    assert_eq!(create(small()).open(1, 3, 2).unwrap().finish(5), Err(missing(1..4)));
}

#[test]
fn start_is_bounded_by_the_prompt_and_clamped_in_a_direct_read() {
    let mut capturer = create(small());
    let refused = OpenError::StartBeyondPrompt { start: 4, prompt_tokens: 3 };
    assert_eq!(capturer.open(4, 3, 1).unwrap_err(), refused);
    assert_eq!(capturer.open(3, 3, 1).unwrap().finish(4).unwrap().shape(), [0, 1, 1]);
    assert_eq!(capturer.read(&[1u32], 9, 3).unwrap().shape(), [0, 1, 1]);
    assert_eq!(
        capturer.read(&[1u32], 0, 6),
        Err(ReadError::ShortPageTable { pages: 1, tokens: 5 })
    );
    assert_eq!(capturer.read(&[u32::MAX], 0, 2), Err(missing(0..1)));
}

#[test]
fn a_request_waits_for_room_or_is_told_that_it_never_fits() {
    let budget_bytes = small().footprint().total_bytes() + 10;
    let mut capturer = create(Config { budget_bytes, ..small() });
    let never = OpenError::NeverFits { needed_bytes: 11, limit_bytes: 10 };
    assert_eq!(capturer.open(0, 6, 6).unwrap_err(), never);
    assert!(matches!(capturer.open(0, usize::MAX, 9), Err(OpenError::NeverFits { .. })));

    let mut first = capturer.open(0, 4, 4).unwrap();
    let wait = OpenError::Wait { needed_bytes: 4, free_bytes: 3 };
    assert_eq!(capturer.open(0, 4, 1).unwrap_err(), wait);
    let beyond = ReadError::BeyondReservation { end: 9, limit: 7 };
    assert_eq!(capturer.collect(&mut first, &[1u32, 2, 3], 9), Err(beyond));
    assert_eq!(create(small()).collect(&mut first, &[1u32], 1), Err(ReadError::OtherCapturer));
    drop(first);
    capturer.open(0, 6, 5).unwrap();
}

#[test]
fn a_request_longer_than_the_bounded_pool_gets_every_row_and_a_hot_prefix_stays() {
    let layout = Layout::indexer(1, 1, 1000).unwrap();
    let mut capturer = create(Config { pool_rows: Some(8), ..Config::new(layout, 200, 1, 1) });
    let pages: Vec<u32> = (1..=100).collect();
    let mut request = capturer.open(0, 100, 1).unwrap();
    for position in 0..100 {
        run(&mut capturer, [pages[position]], &[position as i32 - 1]);
        capturer.collect(&mut request, &pages, position + 1).unwrap();
        if position >= 5 {
            let mut hit = capturer.open(5, 6, 1).unwrap();
            capturer.collect(&mut hit, &pages, 6).unwrap();
            assert_eq!(hit.finish(7).unwrap().to_vec(), [4]);
        }
    }
    assert_eq!(request.finish(101).unwrap().to_vec(), Vec::from_iter(-1..99));
    assert_eq!(capturer.first_missing(&pages, 0..100), Ok(0));
}
