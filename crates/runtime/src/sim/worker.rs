//! Runs batches on the simulated device, and keeps the simulated time.

use std::{
    collections::{BTreeMap, VecDeque},
    iter, mem,
    num::NonZeroU32,
    time::Duration,
};

use batchloom_eplb::Transfers;
use batchloom_pool_alloc::PoolId;
use batchloom_prefix_cache::{SavedId, Token};

use super::{
    CostModel, SimError,
    attention::{Attention, Row},
    chain,
    clock::Load,
    device::{Device, User},
    layers::{self, Layers, Prefix},
    overlap::InFlight,
};
use crate::{
    Batch, DeviceMemory, Dimensions, Entry, Hooks, Model, ModelShape, ModelWorker, RequestId,
    StepOutput, TransferEnd, Work, WorkerError,
};

/// The chance that a draft token is accepted, in 256ths.
const ACCEPTANCE: u32 = 180;

/// The settings of a [`SimWorker`].
#[derive(Debug, Clone, Copy, Default)]
pub struct SimOptions {
    /// How long steps take.
    pub cost: CostModel,
    /// The model's shape and the device's memory, if they are to size the pools.
    pub sizing: Option<(ModelShape, DeviceMemory)>,
    /// Samples tokens below this. Unset, they lie in `2^29..2^30`, above any real vocabulary.
    pub vocabulary: Option<u32>,
    /// Verifies every page in every step, and that no step writes what one in flight uses.
    pub thorough: bool,
    /// Fails one transfer in this many.
    pub fail_transfers: Option<NonZeroU32>,
}

/// The simulated worker. See the [module](super).
#[derive(Debug, Default)]
pub struct SimWorker {
    options: SimOptions,
    device: Option<Device>,
    rows: Vec<Row>,
    layers: Layers,
    in_flight: InFlight,
    graphs: Vec<u32>,
    now: Duration,
    /// Each step's end, and its output.
    steps: VecDeque<(Duration, StepOutput)>,
    spare: StepOutput,
    /// By their end, and then their number.
    transfers: BTreeMap<(Duration, u64), (Entry, TransferEnd)>,
    transfers_begun: u64,
    /// Picks the entry of which a step verifies one page.
    turn: usize,
    sampled: Vec<Token>,
    #[cfg(feature = "cuda")]
    gpu: Option<(crate::cuda::Device, Vec<super::gpu::GpuTable>)>,
}

impl SimWorker {
    /// A worker whose clock stands at zero.
    pub fn new(options: SimOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Also keeps the page tables on `gpu`, and audits them there instead of on the CPU.
    #[cfg(feature = "cuda")]
    #[must_use]
    pub fn with_gpu(self, gpu: crate::cuda::Device) -> Self {
        Self { gpu: Some((gpu, Vec::new())), ..self }
    }

    /// Waits for the GPU's last audits, whose findings no step has reported.
    #[cfg(feature = "cuda")]
    pub fn last_findings(
        &mut self,
    ) -> Result<Vec<batchloom_invariants::Finding>, crate::cuda::CudaError> {
        let tables = self.gpu.iter_mut().flat_map(|(_, tables)| tables);
        Ok(tables.map(super::gpu::GpuTable::wait).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Lets time pass while no step runs.
    pub fn sleep_until(&mut self, time: Duration) {
        self.now = self.now.max(time);
    }

    /// When the next transfer ends.
    pub fn next_transfer(&self) -> Option<Duration> {
        self.transfers.first_key_value().map(|(&(end, _), _)| end)
    }

    /// The buckets that were captured, in that order.
    pub fn graphs(&self) -> &[u32] {
        &self.graphs
    }

    fn attention<'a>(
        device: &'a mut Option<Device>,
        rows: &'a mut [Row],
        entry: &Entry,
    ) -> Result<Attention<'a>, SimError> {
        let user = User { request: entry.request, row: entry.row };
        let no_row =
            SimError::NoMemory { request: entry.request, pool: PoolId::Row, id: entry.row.0 };
        let row = rows.get_mut(entry.row.as_usize()).ok_or(no_row)?;
        Ok(Attention {
            device: device.as_mut().ok_or(SimError::OutOfOrder)?,
            row,
            user,
            window_from: entry.window_from.as_usize(),
        })
    }

    /// Computes one entry, and leaves its tokens in `self.sampled`. With `is_hooked`, it also adds
    /// its positions to those that the layers see.
    #[inline(always)]
    fn run(&mut self, batch: &Batch, entry: &Entry, is_hooked: bool) -> Result<(), SimError> {
        let Self { options, sampled, .. } = self;
        let mut attention = Self::attention(&mut self.device, &mut self.rows, entry)?;
        let (mut input, orders) = (batch.input(entry), batch.orders(entry));
        if entry.admitted {
            attention.admit(batch.context(entry), input[0])?;
        }
        let before = attention.read_newest(entry, orders)?;
        if entry.admitted || options.thorough {
            attention.verify_all()?;
        }
        let pending = [attention.row.last_sampled];
        if entry.work == Work::DecodePending {
            input = &pending;
        }

        sampled.clear();
        let mut hash = attention.compute(input, orders)?;
        if entry.samples() {
            loop {
                let token = chain::sample(hash, options.vocabulary);
                attention.row.last_sampled = token;
                sampled.push(token);
                let drafts = entry.len.as_usize() + 1 - input.len() - sampled.len();
                if drafts == 0 {
                    break;
                } else if sampled.len() == entry.outputs_left as usize
                    || chain::scramble(hash, u32::MAX) % 256 >= ACCEPTANCE
                {
                    break attention.compute_rejected(drafts, orders)?;
                }
                hash = attention.compute(&[token], orders)?;
            }
        }
        if let Some(slot) = entry.state {
            attention.device.store(attention.user, SavedId::Exact(slot), hash)?;
        }
        if attention.device.dimensions.layout.bigram {
            let following = input[1..].iter().chain(&entry.next).chain(&*sampled);
            attention
                .write_drafts(entry.start.as_usize()..entry.end().as_usize(), following.copied());
        }
        if entry.next.is_none() && sampled.len() >= entry.outputs_left as usize {
            attention.verify_all()?;
        }
        if is_hooked {
            let drafts = sampled
                .iter()
                .take(sampled.len().saturating_sub(1))
                .chain(iter::repeat(&Token::MAX));
            let (first_token, mut hash) = (attention.row.first_token, before);
            let mut prefix = |(position, &token)| {
                hash = chain::extend(hash, token);
                Prefix { hash, first_token, position }
            };
            let (prefixes, mut positions) =
                (&mut self.layers.prefixes, entry.start.0..entry.end().0);
            prefixes.extend(positions.by_ref().take(input.len()).zip(input).map(&mut prefix));
            prefixes.extend(positions.zip(drafts).map(prefix));
        }
        Ok(())
    }

    /// Applies the batch's changes to the tables, and audits them if it asks for that.
    fn update_tables(&mut self, batch: &Batch, output: &mut StepOutput) -> Result<(), WorkerError> {
        let device = self.device.as_mut().ok_or(SimError::OutOfOrder)?;
        device.apply(batch);
        if self.options.thorough {
            self.in_flight.launch(device, batch)?;
        }
        #[cfg(feature = "cuda")]
        if let Some((_, tables)) = &mut self.gpu {
            return Ok(tables
                .iter_mut()
                .try_for_each(|it| it.launch(batch, &mut output.findings))?);
        }
        device.tables.iter_mut().for_each(|table| table.audit(batch, &mut output.findings));
        Ok(())
    }

    fn begin_transfer(&mut self, batch: &Batch, entry: &Entry) -> Result<(), SimError> {
        self.run(batch, entry, false)?;
        self.transfers_begun += 1;
        let fails = self
            .options
            .fail_transfers
            .is_some_and(|it| self.transfers_begun.is_multiple_of(it.get().into()));
        let end = if fails {
            TransferEnd::Failed
        } else {
            TransferEnd::Done(self.sampled.first().copied())
        };
        let time = self.options.cost.time(Load { prefill: entry.len.0.into(), ..Load::default() });
        self.transfers
            .insert((self.now.saturating_add(time), self.transfers_begun), (entry.clone(), end));
        Ok(())
    }
}

impl ModelWorker for SimWorker {
    fn model(&self) -> Model {
        let (shape, memory) = self.options.sizing.unzip();
        Model { shape, memory, ..layers::model() }
    }

    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError> {
        self.options.cost.check()?;
        let device = Device::new(dimensions)?;
        #[cfg(feature = "cuda")]
        if let Some((gpu, tables)) = &mut self.gpu {
            let mirror =
                |table: &crate::PageTable| super::gpu::GpuTable::new(gpu, table.pool, dimensions);
            *tables = device.tables.iter().map(mirror).collect::<Result<_, _>>()?;
        }
        self.device = Some(device);
        self.rows.resize_with(dimensions.pools[PoolId::Row] as usize + 1, Row::default);
        Ok(())
    }

    fn capture_graph(&mut self, requests: u32, _: Hooks<'_>) -> Result<(), WorkerError> {
        self.graphs.push(requests);
        Ok(())
    }

    fn launch(&mut self, batch: &Batch, mut hooks: Hooks<'_>) -> Result<(), WorkerError> {
        let mut output = mem::take(&mut self.spare);
        self.update_tables(batch, &mut output)?;
        batch.transfers().iter().try_for_each(|entry| self.begin_transfer(batch, entry))?;

        let is_hooked = hooks.topk.is_some() || hooks.hidden.is_some() || hooks.experts.is_some();
        let mut load = Load::default();
        self.layers.prefixes.clear();
        for entry in batch.entries() {
            self.run(batch, entry, is_hooked)?;
            output.push(&self.sampled);
            *if entry.work == Work::Prefill { &mut load.prefill } else { &mut load.decode } +=
                u64::from(entry.len.0);
            load.context += u64::from(entry.start.0);
        }
        self.turn += 1;
        if let Some(at) = self.turn.checked_rem(batch.entries().len()) {
            Self::attention(&mut self.device, &mut self.rows, &batch.entries()[at])?
                .verify_one()?;
        }
        if is_hooked {
            self.layers.forward(&mut hooks)?;
        }
        let start = self.steps.back().map_or(self.now, |&(end, _)| end.max(self.now));
        let time =
            if batch.entries().is_empty() { Duration::ZERO } else { self.options.cost.time(load) };
        self.steps.push_back((start.saturating_add(time), output));
        Ok(())
    }

    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError> {
        let (end, done) = self.steps.pop_front().ok_or(SimError::OutOfOrder)?;
        self.spare = mem::replace(output, done);
        self.spare.clear();
        self.in_flight.complete();
        self.sleep_until(end);
        Ok(())
    }

    fn poll_transfer(&mut self) -> Result<Option<(RequestId, TransferEnd)>, WorkerError> {
        let Some(due) = self.transfers.first_entry().filter(|it| it.key().0 <= self.now) else {
            return Ok(None);
        };
        // The KV was written when the transfer began, so this shows any reuse of its pages since.
        let (entry, end) = due.remove();
        Self::attention(&mut self.device, &mut self.rows, &entry)?.verify_all()?;
        Ok(Some((entry.request, end)))
    }

    fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<(), WorkerError> {
        Ok(self.layers.move_experts(layer, transfers)?)
    }

    fn now(&self) -> Option<Duration> {
        Some(self.now)
    }
}
