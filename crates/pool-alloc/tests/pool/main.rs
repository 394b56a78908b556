//! Pools against a plain model, and the refusals.

use batchloom_pool_alloc::{
    AllocError, Deferred, Exhausted, Full, Held, PageCount, PageSize, PerPool, Pool, PoolId, Row,
    RowCount, Step, TokenCount,
};
use proptest::{collection::vec, prelude::*};

fn free_ids(pool: &Pool<Full>) -> Vec<u32> {
    let mut ids = Vec::new();
    pool.allocator().list_free(&mut |run| ids.extend(run));
    ids
}

proptest! {
    /// The model is the list of ids that each handle should hold.
    #[test]
    fn every_page_is_free_or_in_one_handle(
        total in prop_oneof![0..20u32, 1020..1030u32],
        ops in vec((0..7u8, 0..4usize, 0..4usize, 0..9u32), 0..80),
    ) {
        let mut pool = Pool::<Full>::new(PageCount(total));
        let mut handles: [Held<Full>; 4] = Default::default();
        let mut model: [Vec<u32>; 4] = Default::default();
        for (op, a, b, n) in ops {
            let cut = (n as usize).min(model[a].len());
            match op {
                0 | 1 => {
                    let wanted = n - cut as u32;
                    let available = total - model.iter().flatten().count() as u32;
                    let result = pool.extend_to(&mut handles[a], PageCount(n));
                    if wanted <= available {
                        prop_assert_eq!(result, Ok(()));
                        let old = model[a].len();
                        model[a].extend(&handles[a].raw()[old..old + wanted as usize]);
                    } else {
                        let refusal = Exhausted { pool: PoolId::Full, wanted, available };
                        prop_assert_eq!(result, Err(refusal.into()));
                    }
                }
                2 => {
                    pool.truncate(&mut handles[a], PageCount(n)).unwrap();
                    model[a].truncate(cut);
                }
                3 => {
                    let tail = handles[a].split_off(PageCount(n));
                    handles[b].append(tail).unwrap();
                    let tail = model[a].split_off(cut);
                    model[b].extend(tail);
                }
                4 => {
                    let front = handles[a].split_front(PageCount(n));
                    handles[b].append(front).unwrap();
                    let front: Vec<_> = model[a].drain(..cut).collect();
                    model[b].extend(front);
                }
                5 => {
                    pool.free_front(&mut handles[a], PageCount(n)).unwrap();
                    model[a].drain(..cut);
                }
                _ => {
                    pool.free(std::mem::take(&mut handles[a])).unwrap();
                    model[a].clear();
                }
            }
            for (handle, expected) in handles.iter().zip(&model) {
                prop_assert_eq!(handle.raw(), &expected[..]);
            }
            let mut seen = free_ids(&pool);
            prop_assert_eq!(pool.available().as_usize(), seen.len());
            seen.extend(model.iter().flatten());
            seen.sort_unstable();
            prop_assert_eq!(seen, (1..=total).collect::<Vec<_>>());
        }
    }

    #[test]
    fn deferred_items_return_once_their_steps_complete(ops in vec(0..3u8, 0..60)) {
        let mut deferred = Deferred::new();
        let (mut launched, mut completed, mut model) = (0, 0, Vec::new());
        for (item, op) in ops.into_iter().enumerate() {
            match op {
                0 => {
                    launched += 1;
                    prop_assert_eq!(deferred.launch(), Step(launched));
                }
                1 => {
                    let expected = (completed < launched).then(|| Step(completed + 1));
                    prop_assert_eq!(deferred.complete(), expected);
                    completed = launched.min(completed + 1);
                }
                _ => {
                    deferred.push(item);
                    model.push((launched, item));
                }
            }
            let ready: Vec<_> = std::iter::from_fn(|| deferred.pop_ready()).collect();
            let due = model.extract_if(.., |&mut (step, _)| step <= completed);
            prop_assert_eq!(ready, due.map(|(_, item)| item).collect::<Vec<_>>());
            prop_assert_eq!(deferred.iter().count(), model.len());
            prop_assert_eq!(deferred.must_wait(Step(launched)), completed < launched);
            prop_assert!(!deferred.must_wait(deferred.next_step()));
        }
    }
}

/// Four pages of eight tokens. Token 10 lies inside the second page, which only one part gets.
#[test]
fn f2_a_seam_inside_a_page_is_freed_once() {
    let page = PageSize::new(8).unwrap();
    let mut pool = Pool::<Full>::new(PageCount(4));
    let mut head = pool.alloc(page.pages_for(TokenCount(12))).unwrap();
    let tail = head.split_off(page.pages_for(TokenCount(10)));
    pool.free(head).unwrap();
    pool.free(tail).unwrap();
    let mut free = free_ids(&pool);
    free.sort_unstable();
    assert_eq!(free, [1, 2, 3, 4]);
}

#[test]
fn another_pools_pages_are_refused_and_handed_back() {
    let mut ours = Pool::<Full>::new(PageCount(4));
    let mut theirs = Pool::<Full>::new(PageCount(4));
    assert_ne!(ours.identity(), theirs.identity());
    let mut own = ours.alloc(PageCount(1)).unwrap();
    let foreign = theirs.alloc(PageCount(2)).unwrap();

    let foreign = ours.free(foreign).unwrap_err().0;
    let mut foreign = own.append(foreign).unwrap_err().0;
    let refusal = Err(AllocError::Foreign(PoolId::Full));
    assert_eq!(ours.extend_to(&mut foreign, PageCount(3)), refusal);
    assert_eq!(ours.free_front(&mut foreign, PageCount(1)), refusal);
    assert_eq!(ours.truncate(&mut foreign, PageCount(0)), refusal);

    assert_eq!((ours.available(), own.len()), (PageCount(3), PageCount(1)));
    theirs.free(foreign).unwrap();
    assert_eq!(theirs.available(), PageCount(4));
}

#[test]
fn tokens_round_to_pages_either_way() {
    let page = PageSize::new(8).unwrap();
    for (tokens, whole, needed) in [(0, 0, 0), (7, 0, 1), (8, 1, 1), (27, 3, 4)] {
        let tokens = TokenCount(tokens);
        assert_eq!([page.whole_pages(tokens).0, page.pages_for(tokens).0], [whole, needed]);
        assert_eq!(page.round_down(tokens), TokenCount(8 * whole));
    }
    assert_eq!(page.tokens_in(PageCount(u32::MAX)), TokenCount(u32::MAX));
}

#[test]
fn counts_of_several_pools_combine_pool_by_pool() {
    let mut counts = PerPool::only(PoolId::Full, 5);
    counts += PerPool::only(PoolId::Row, 2);
    assert_eq!(counts.weighted(PerPool::from_fn(|_| 3)), 21);
    assert_eq!(counts.saturating_sub(PerPool::from_fn(|_| 3)), PerPool::only(PoolId::Full, 2));
    assert!(!counts.is_zero() && counts.saturating_sub(counts).is_zero());
}

#[test]
fn a_batch_gets_all_its_rows_or_none() {
    let mut rows = Pool::<Row>::new(RowCount(2));
    let refusal = rows.alloc(RowCount(3)).unwrap_err();
    assert_eq!(refusal.to_string(), "wanted 3 request rows, but only 2 are available");
    assert_eq!(rows.alloc(RowCount(2)).unwrap().raw(), [1, 2]);
}

proptest! {
    #[test]
    fn each_slab_is_free_or_backs_one_held_id(
        weights in (1..4u32, 1..6u32),
        calls in proptest::collection::vec((any::<bool>(), 0..5u32), 0..64),
    ) {
        use batchloom_pool_alloc::{FreeList, Slabs, SlotCount, State};

        let mut per_id = PerPool::only(PoolId::Full, weights.0);
        per_id[PoolId::State] = weights.1;
        let slabs = Slabs::new(12, per_id);
        let backed = |pool| slabs.back(pool, Box::new(FreeList::new(12)));
        let mut pages = Pool::<Full>::with_allocator(backed(PoolId::Full));
        let mut states = Pool::<State>::with_allocator(backed(PoolId::State));
        let (mut held_pages, mut held_states) = (Held::<Full>::new(), Held::<State>::new());
        for (is_page, count) in calls {
            let (mut wanted_pages, mut wanted_states) = (held_pages.len().0, held_states.len().0);
            let grown = if is_page {
                wanted_pages = count;
                pages.truncate(&mut held_pages, PageCount(count)).unwrap();
                pages.extend_to(&mut held_pages, PageCount(count))
            } else {
                wanted_states = count;
                states.truncate(&mut held_states, SlotCount(count)).unwrap();
                states.extend_to(&mut held_states, SlotCount(count))
            };
            prop_assert_eq!(grown.is_ok(), wanted_pages * weights.0 + wanted_states * weights.1 <= 12);

            let mut seen = Vec::new();
            slabs.list_free(&mut |free| seen.extend(free));
            slabs.append_backing(PoolId::Full, held_pages.raw(), &mut seen);
            slabs.append_backing(PoolId::State, held_states.raw(), &mut seen);
            seen.sort_unstable();
            prop_assert_eq!(seen, (1..=12).collect::<Vec<_>>());
        }
    }
}
