//! Random histories, compared with a plain map from slot to row.

use std::collections::{HashMap, VecDeque};

use batchloom_capturer::{Capturer, Config, Kind, Layout, ReadError, StepId, narrow_and_scatter};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::create;

const PAGES: u32 = 6;

fn layouts() -> impl Strategy<Value = Layout> {
    let ks = select(vec![1, 2, 3, 4, 6, 8, 10, 70, 300]);
    let limits = select(vec![1, 7, 255, 256, 257, 65_535, 65_536, 65_537]);
    (vec(any::<bool>(), 1..5), ks, limits, 0..3u16, any::<bool>()).prop_map(
        |(moe, k, limit, shared, indexer)| {
            let layers = moe.len();
            if indexer {
                return Layout::indexer(layers, k, limit).unwrap();
            }
            let dense = !moe.contains(&true);
            let moe_layers = (0..layers).filter(|&layer| moe[layer] || dense);
            Layout::routed_experts(layers, moe_layers, k, limit)
                .unwrap()
                .with_shared_experts(shared)
        },
    )
}

/// One forward pass. Padding and shared experts hold values that would be refused elsewhere.
struct Pass {
    width: usize,
    /// A matrix per stored layer.
    layers: Vec<Vec<i32>>,
    /// Each token's `[layers, k]`, dense layers included.
    rows: Vec<Vec<i32>>,
}

impl Pass {
    fn new(layout: &Layout, slots: &[u32], padding_slots: u32, mut seed: u64) -> Self {
        let (k, limit) = (layout.k(), layout.limit() as i32);
        let width = k + layout.shared_experts() * (seed % 2) as usize;
        let lowest = if layout.kind() == Kind::Indexer { -1 } else { 0 };
        let mut rows = vec![vec![0; layout.layers() * k]; slots.len()];
        let mut matrix = |&layer: &usize| {
            let mut ids = vec![-9; slots.len() * width];
            for token in (0..slots.len()).filter(|&token| slots[token] >= padding_slots) {
                for at in 0..k {
                    seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
                    let id =
                        [lowest, limit - 1, (seed >> 33) as i32 % limit][(seed >> 62) as usize % 3];
                    ids[token * width + at] = id;
                    rows[token][layer * k + at] = id;
                }
            }
            ids
        };
        let layers = layout.stored_layers().iter().map(&mut matrix).collect();
        Self { width, layers, rows }
    }

    /// What a device would hand back.
    fn narrowed(&self, layout: &Layout, slots: &[u32], padding_slots: u32) -> Vec<u8> {
        let mut real = 0;
        let number = |&slot: &u32| {
            real += u32::from(slot >= padding_slots);
            if slot >= padding_slots { real } else { 0 }
        };
        let numbers: Vec<_> = slots.iter().map(number).collect();
        let mut rows = vec![0; (real as usize + 1) * layout.row_bytes()];
        narrow_and_scatter(layout, &self.layers, self.width, &numbers, 1, &mut rows, None).unwrap();
        rows.split_off(layout.row_bytes())
    }
}

fn add_load(layout: &Layout, row: &[i32], load: &mut [u64]) {
    for (column, layer) in layout.stored_layers().iter().enumerate() {
        for &id in &row[layer * layout.k()..][..layout.k()] {
            load[column * layout.limit() as usize + id as usize] += 1;
        }
    }
}

#[derive(Debug, Clone)]
enum Op {
    Launch { slots: Vec<u32>, seed: u64, on_device: bool },
    Commit,
    Discard,
    Forget(u32),
    Collect { pages: Vec<u32>, tokens: usize },
    Retract,
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let op = prop_oneof![
        4 => (vec(any::<u32>(), 0..=8), any::<u64>(), any::<bool>())
            .prop_map(|(slots, seed, on_device)| Op::Launch { slots, seed, on_device }),
        4 => Just(Op::Commit),
        1 => Just(Op::Discard),
        1 => (0..PAGES + 1).prop_map(Op::Forget),
        3 => (vec(1..PAGES, 4), 0..3usize).prop_map(|(pages, tokens)| Op::Collect { pages, tokens }),
        1 => Just(Op::Retract),
    ];
    vec(op, 0..40)
}

struct Launched {
    id: StepId,
    narrowed: Option<Vec<u8>>,
    /// Each real token's slot and row, and whether its page has had the same owner since.
    writes: Vec<(u32, Vec<i32>, bool)>,
}

fn row_at(capturer: &Capturer, page_tokens: u32, slot: u32) -> Option<Vec<i32>> {
    let offset = (slot % page_tokens) as usize;
    capturer.read(&[slot / page_tokens], offset, offset + 2).ok().map(|rows| rows.to_vec())
}

proptest! {
    #[test]
    fn every_row_is_right_or_missing(
        layout in layouts(),
        page_tokens in 1..4u32,
        pool_rows in proptest::option::of(0..4u32),
        ops in ops(),
    ) {
        let slot_count = PAGES * page_tokens;
        let config = Config::new(layout.clone(), slot_count, page_tokens, 8);
        let count_load = layout.limit() < 1000;
        let mut capturer = create(Config { pool_rows, count_load, ..config });
        let mut load = capturer.load().to_vec();
        let mut map: HashMap<u32, Vec<i32>> = HashMap::new();
        let mut in_flight: VecDeque<Launched> = VecDeque::new();
        let mut request = capturer.open(0, 1, 4).unwrap();
        let mut held: Vec<Option<Vec<i32>>> = Vec::new();

        for op in ops {
            match op {
                Op::Launch { slots, seed, on_device } if in_flight.len() < 2 => {
                    let slots: Vec<_> = slots.iter().map(|slot| slot % slot_count).collect();
                    let pass = Pass::new(&layout, &slots, page_tokens, seed);
                    let id = capturer.begin(&slots).unwrap();
                    let narrowed = on_device.then(|| pass.narrowed(&layout, &slots, page_tokens));
                    if !on_device {
                        for (&layer, ids) in layout.stored_layers().iter().zip(&pass.layers) {
                            capturer.capture(layer, ids, pass.width).unwrap();
                        }
                    }
                    let real = slots.into_iter().zip(pass.rows).filter(|write| write.0 >= page_tokens);
                    let writes = real.map(|(slot, row)| (slot, row, true)).collect();
                    in_flight.push_back(Launched { id, narrowed, writes });
                }
                Op::Launch { .. } => prop_assert!(capturer.begin(&[]).is_err()),
                Op::Commit => {
                    let Some(step) = in_flight.pop_front() else { continue };
                    match step.narrowed {
                        Some(rows) => capturer.commit_narrowed(step.id, &rows).unwrap(),
                        None => capturer.commit(step.id).unwrap(),
                    }
                    for (slot, row, same_owner) in &step.writes {
                        if !load.is_empty() {
                            add_load(&layout, row, &mut load);
                        }
                        if *same_owner {
                            map.insert(*slot, row.clone());
                            // However small the pool, a step's rows are there to collect.
                            prop_assert!(row_at(&capturer, page_tokens, *slot).is_some());
                        }
                    }
                }
                Op::Discard => {
                    let Some(step) = in_flight.pop_front() else { continue };
                    capturer.discard(step.id).unwrap();
                    map.retain(|slot, _| step.writes.iter().all(|write| write.0 != *slot));
                }
                Op::Forget(page) => {
                    capturer.forget([page]);
                    map.retain(|slot, _| slot / page_tokens != page);
                    for write in in_flight.iter_mut().flat_map(|step| &mut step.writes) {
                        write.2 &= write.0 / page_tokens != page;
                    }
                }
                Op::Collect { pages, tokens } => {
                    let tokens = (held.len() + tokens).min(4);
                    capturer.collect(&mut request, &pages, tokens).unwrap();
                    for at in held.len() as u32..tokens as u32 {
                        let slot = pages[(at / page_tokens) as usize] * page_tokens + at % page_tokens;
                        held.push(map.get(&slot).cloned());
                    }
                }
                Op::Retract => {
                    request.retract(held.len());
                    held.pop();
                }
            }
            for slot in 0..slot_count {
                let row = row_at(&capturer, page_tokens, slot);
                if pool_rows.is_some() && row.is_none() {
                    map.remove(&slot);
                }
                prop_assert_eq!(row.as_ref(), map.get(&slot), "slot {}", slot);
            }
            prop_assert_eq!(capturer.load(), &load);
        }

        let gaps: Vec<_> = (0..held.len()).filter(|&at| held[at].is_none()).collect();
        match request.finish(held.len() + 1) {
            Ok(rows) => {
                prop_assert!(gaps.is_empty());
                prop_assert_eq!(rows.to_vec(), Vec::from_iter(held.into_iter().flatten().flatten()));
            }
            Err(ReadError::Missing { positions }) => {
                prop_assert_eq!(Vec::from_iter(positions.into_iter().flatten()), gaps);
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// Long enough to cross every tile and chunk boundary.
    #[test]
    fn a_long_step_is_stored_and_counted_whole(layout in layouts(), size in 0..9000usize, seed: u64) {
        let tokens = (size / layout.k()).min(1200);
        let slots: Vec<u32> = (1..=tokens as u32).rev().collect();
        let pass = Pass::new(&layout, &slots, 1, seed);
        let mut capturer = create(Config::new(layout.clone(), 1201, 1, 1200));
        let step = capturer.begin(&slots).unwrap();
        for (&layer, ids) in layout.stored_layers().iter().zip(&pass.layers) {
            capturer.capture(layer, ids, pass.width).unwrap();
        }
        capturer.commit(step).unwrap();
        let rows = capturer.read(&slots, 0, tokens + 1).unwrap();
        prop_assert_eq!(rows.clone().to_vec(), pass.rows.concat());
        if let Some(last) = pass.rows.last() {
            let cells = (0..layout.layers()).flat_map(|layer| rows.get(tokens - 1, layer).unwrap());
            prop_assert_eq!(&Vec::from_iter(cells), last);
        }

        let step = capturer.begin(&slots).unwrap();
        capturer.commit_narrowed(step, &pass.narrowed(&layout, &slots, 1)).unwrap();
        prop_assert_eq!(capturer.read(&slots, 0, tokens + 1).unwrap(), rows);

        if layout.kind() == Kind::RoutedExperts {
            let (mut load, mut expected) = (vec![0; layout.load_len()], vec![0; layout.load_len()]);
            let store = &mut vec![0; (tokens + 1) * layout.row_bytes()];
            narrow_and_scatter(&layout, &pass.layers, pass.width, &slots, 1, store, Some(&mut load))
                .unwrap();
            pass.rows.iter().for_each(|row| add_load(&layout, row, &mut expected));
            prop_assert!(load == expected);
        }
    }

    #[test]
    fn one_bad_value_anywhere_is_found(layout in layouts(), at: usize, seed: u64, high: bool) {
        let slots: Vec<u32> = (1..=20).collect();
        let mut pass = Pass::new(&layout, &slots, 1, seed);
        let (token, choice) = (at % 20, at / 20 % layout.k());
        let lowest = if layout.kind() == Kind::Indexer { -1 } else { 0 };
        let value = if high { layout.limit() as i32 } else { lowest - 1 };
        pass.layers[0][token * pass.width + choice] = value;
        let mut capturer = create(Config::new(layout.clone(), 21, 1, 20));
        let step = capturer.begin(&slots).unwrap();
        let (layer, limit) = (layout.stored_layers()[0], layout.limit());
        let error = Err(batchloom_capturer::StepError::BadValue { token, layer, value, limit });
        prop_assert_eq!(&capturer.capture(layer, &pass.layers[0], pass.width), &error);
        prop_assert_eq!(capturer.commit(step), error);
    }
}
