//! Attention over paged KV, driven by the runtime's kernel arrays.

use std::{iter, ops::Range};

use anyhow::Result;
use batchloom_runtime::KernelArrays;
use candle_core::{DType, Device, Tensor};
use candle_nn::ops::softmax_last_dim;

use crate::config::Config;

/// The most queries of one sequence in a tile. It bounds the scores, and their masked share.
const TILE_QUERIES: usize = 128;
/// Reading a slot's KV takes about as long as scoring it against this many queries.
const READ_COST: usize = 6;

/// One layer's keys and values, each `[KV heads, slots, head size]`.
#[derive(Debug)]
pub(crate) struct KvCache {
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    pub(crate) fn new(config: &Config, slots: usize) -> Result<Self> {
        let shape = (config.kv_heads(), slots, config.head_dim());
        let zeros = || Tensor::zeros(shape, DType::F32, &Device::Cpu);
        Ok(Self { keys: zeros()?, values: zeros()? })
    }
}

/// Consecutive queries that are scored together, against all the slots that any of them sees.
///
/// Sequences with a cached prefix in common share a tile, so that its KV is read once for them all.
#[derive(Debug, Default)]
struct Tile {
    slots: Vec<u32>,
    /// For each query: how many of the first slots it sees, and which later ones.
    visible: Vec<(usize, Range<usize>)>,
    /// The length of the first sequence, whose slots come first.
    first_len: usize,
}

impl Tile {
    /// How many slots a sequence can share with this tile, if that is less work than a new one.
    fn worth_sharing(&self, context: &[u32], queries: usize) -> Option<usize> {
        let earlier = &context[..context.len() - queries];
        let first = &self.slots[..self.first_len];
        let shared = iter::zip(first, earlier).take_while(|(a, b)| a == b).count();
        let cost = |slots: usize, queries: usize| slots * (queries + READ_COST);
        let (slots, present) = (self.slots.len(), self.visible.len());
        let together = cost(slots + context.len() - shared, present + queries);
        let apart = cost(slots, present) + cost(context.len(), queries);
        (together < apart && present + queries <= TILE_QUERIES).then_some(shared)
    }

    /// Adds the last `queries` positions of a sequence whose KV is in the slots `context`.
    fn add(&mut self, context: &[u32], queries: usize, shared: usize) {
        let own = self.slots.len();
        self.slots.extend(&context[shared..]);
        let ends = self.slots.len() - queries + 1..=self.slots.len();
        self.visible.extend(ends.map(|end| (shared, own..end)));
    }

    /// The slots, and a `[queries, slots]` mask to add to the scores.
    fn into_tensors(self) -> Result<(Tensor, Tensor)> {
        let (queries, slots) = (self.visible.len(), self.slots.len());
        let mut mask = vec![f32::NEG_INFINITY; queries * slots];
        for (row, (shared, own)) in iter::zip(mask.chunks_mut(slots), self.visible) {
            row[..shared].fill(0.0);
            row[own].fill(0.0);
        }
        let mask = Tensor::from_vec(mask, (queries, slots), &Device::Cpu)?;
        Ok((Tensor::new(self.slots, &Device::Cpu)?, mask))
    }
}

/// The arrays that a FlashInfer kernel would get.
#[derive(Debug)]
pub(crate) struct PagedBatch {
    pub(crate) positions: Vec<u32>,
    slot_mapping: Vec<u32>,
    qo_indptr: Vec<u32>,
    kv_indptr: Vec<u32>,
    kv_indices: Vec<u32>,
    last_page_len: Vec<u32>,
    page_size: u32,
}

impl PagedBatch {
    pub(crate) fn new(arrays: KernelArrays<'_>, page_size: u32) -> Result<Self> {
        let mut batch = Self {
            positions: vec![0; arrays.tokens()],
            slot_mapping: vec![0; arrays.tokens()],
            qo_indptr: vec![0; arrays.sequences() + 1],
            kv_indptr: vec![0; arrays.sequences() + 1],
            kv_indices: vec![0; arrays.pages()],
            last_page_len: vec![0; arrays.sequences()],
            page_size,
        };
        arrays.positions(&mut batch.positions)?;
        arrays.slot_mapping(&mut batch.slot_mapping)?;
        arrays.qo_indptr(&mut batch.qo_indptr)?;
        arrays.kv_indptr(&mut batch.kv_indptr)?;
        arrays.kv_indices(&mut batch.kv_indices)?;
        arrays.last_page_len(&mut batch.last_page_len)?;
        Ok(batch)
    }

    /// The slot of each position of a sequence, this step's included.
    fn context(&self, sequence: usize) -> Vec<u32> {
        let pages = self.kv_indptr[sequence] as usize..self.kv_indptr[sequence + 1] as usize;
        let slots_of = |page: &u32| page * self.page_size..(page + 1) * self.page_size;
        let mut slots: Vec<_> = self.kv_indices[pages].iter().flat_map(slots_of).collect();
        slots.truncate(slots.len() - (self.page_size - self.last_page_len[sequence]) as usize);
        slots
    }

    fn tiles(&self) -> Vec<Tile> {
        let mut tiles: Vec<Tile> = Vec::new();
        for (sequence, ends) in self.qo_indptr.windows(2).enumerate() {
            let (context, new_tokens) = (self.context(sequence), (ends[1] - ends[0]) as usize);
            for start in (context.len() - new_tokens..context.len()).step_by(TILE_QUERIES) {
                let context = &context[..context.len().min(start + TILE_QUERIES)];
                let queries = context.len() - start;
                if let Some(tile) = tiles.last_mut()
                    && let Some(shared) = tile.worth_sharing(context, queries)
                {
                    tile.add(context, queries, shared);
                } else {
                    let mut tile = Tile { first_len: context.len(), ..Tile::default() };
                    tile.add(context, queries, 0);
                    tiles.push(tile);
                }
            }
        }
        tiles
    }
}

/// One step's attention, planned once for all layers.
#[derive(Debug)]
pub(crate) struct Attention {
    /// Runs of new tokens that go to consecutive slots: the first slot, and how many.
    writes: Vec<(usize, usize)>,
    tiles: Vec<(Tensor, Tensor)>,
}

impl Attention {
    pub(crate) fn plan(batch: &PagedBatch) -> Result<Self> {
        let runs = batch.slot_mapping.chunk_by(|&slot, &next| slot + 1 == next);
        Ok(Self {
            writes: runs.map(|run| (run[0] as usize, run.len())).collect(),
            tiles: batch.tiles().into_iter().map(Tile::into_tensors).collect::<Result<_>>()?,
        })
    }

    /// Stores the new keys and values, and attends. Every tensor is `[heads, tokens, head size]`.
    pub(crate) fn run(
        &self,
        cache: &KvCache,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<Tensor> {
        let mut token = 0;
        for &(slot, count) in &self.writes {
            cache.keys.slice_set(&k.narrow(1, token, count)?.contiguous()?, 1, slot)?;
            cache.values.slice_set(&v.narrow(1, token, count)?.contiguous()?, 1, slot)?;
            token += count;
        }

        let ((heads, _, head_dim), kv_heads) = (q.dims3()?, k.dim(0)?);
        let (mut outputs, mut token) = (Vec::new(), 0);
        for (slots, mask) in &self.tiles {
            let (queries, width) = mask.dims2()?;
            // The heads that share a KV head become rows of one matrix.
            let q = q.narrow(1, token, queries)?.reshape((kv_heads, (), head_dim))?;
            let scores = q.matmul(&cache.keys.index_select(slots, 1)?.t()?)?;
            let scores = scores.reshape((heads, queries, width))?.broadcast_add(mask)?;
            let weights = softmax_last_dim(&scores)?.reshape((kv_heads, (), width))?;
            let output = weights.matmul(&cache.values.index_select(slots, 1)?)?;
            outputs.push(output.reshape((heads, queries, head_dim))?);
            token += queries;
        }
        Ok(Tensor::cat(&outputs, 1)?)
    }
}
