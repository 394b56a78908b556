//! The life of a step: begin, capture each layer, commit in launch order.

use std::{collections::VecDeque, fmt, iter, ops::Range};

use crate::{
    Config, CreateError, Kind, Layout, RankSlice, StepError, narrow,
    request::Allowance,
    scatter,
    store::{self, FIRST_ROW, NO_ROW, Store},
};

/// Names a step from [`Capturer::begin`] until it is committed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[must_use = "later steps cannot be committed until this one is"]
pub struct StepId(u64);

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {}", self.0)
    }
}

/// What a device needs in order to narrow a step's choices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepView<'a> {
    /// The step.
    pub id: StepId,
    /// The slot of each of this rank's tokens.
    pub slots: &'a [u32],
    /// Where those tokens start in each layer's matrix.
    pub first_token: usize,
}

/// A step in flight. Its buffers are reused, so steady decode allocates nothing.
#[derive(Debug, Default)]
struct Step {
    slots: Vec<u32>,
    /// Where each token is staged. Empty until the first layer arrives.
    rows: Vec<u32>,
    /// Short rows wait here until commit; long ones go straight to `rows`.
    tiles: Vec<u8>,
    /// This rank's part of each layer's matrix.
    slice: Range<usize>,
    captured: Vec<bool>,
    /// Pages given to a new owner since this step began. What it wrote there is the old owner's.
    reused_pages: Vec<u32>,
    error: Option<StepError>,
}

/// Records each token's top-k choices by KV slot.
#[derive(Debug)]
pub struct Capturer {
    pub(crate) config: Config,
    pub(crate) store: Store,
    pub(crate) allowance: Allowance,
    in_flight: VecDeque<Step>,
    spare: Vec<Step>,
    /// Steps committed or discarded, which is also the id of the oldest in flight.
    settled: u64,
    load: Vec<u64>,
}

/// The model-side call: records a layer's `[tokens, width]` choices and returns them.
///
/// Pass `None` when capture is off and from a draft model. A fault does not interrupt the forward
/// pass; the step's commit reports it.
#[inline]
pub fn hook<T: AsRef<[i32]>>(
    capturer: Option<&mut Capturer>,
    layer: usize,
    ids: T,
    width: usize,
) -> T {
    // Outside a step, as in warm-up or graph capture, there is nothing to record or to fail.
    if let Some(capturer) = capturer {
        let _ = capturer.capture(layer, ids.as_ref(), width);
    }
    ids
}

impl Capturer {
    /// A capturer, or `None` if capture is off or (with a warning) the model chooses nothing.
    pub fn new(config: Config) -> Result<Option<Self>, CreateError> {
        if !config.enabled {
            return Ok(None);
        }
        let (kind, row_bytes) = (config.layout.kind(), config.layout.row_bytes());
        if row_bytes == 0 {
            tracing::warn!(?kind, "capture is off: the model has no such layers, or k is 0");
            return Ok(None);
        }
        if kind == Kind::Indexer && config.attention_tp_size != 1 {
            return Err(CreateError::AttentionTp(config.attention_tp_size));
        }
        let counts = [
            ("the slot count", config.slots as usize),
            ("the page size", config.page_tokens as usize),
            ("the step size", config.max_step_tokens as usize),
            ("the number of steps in flight", config.steps_in_flight as usize),
            ("the data-parallel size", config.dp_size),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == 0) {
            return Err(CreateError::Zero(name));
        }
        let footprint = config.footprint();
        let (needed_bytes, budget_bytes) = (footprint.total_bytes(), config.budget_bytes);
        if needed_bytes > budget_bytes {
            return Err(CreateError::OverBudget { needed_bytes, budget_bytes });
        }
        let rows = u32::try_from(config.kept_rows() + config.staged_rows())
            .map_err(|_| CreateError::TooLarge("the number of rows"))?;
        let refused = || CreateError::OutOfMemory(needed_bytes);
        let store = Store::new(config.slots, rows, row_bytes).ok_or_else(refused)?;
        let load = store::collect(iter::repeat_n(0, config.load_len())).ok_or_else(refused)?;
        tracing::info!(?kind, ?footprint, "capture is on");
        Ok(Some(Self {
            config,
            store,
            allowance: Allowance::new(budget_bytes - needed_bytes),
            in_flight: VecDeque::new(),
            spare: Vec::new(),
            settled: 0,
            load,
        }))
    }

    /// The settings that it was created from.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The shape of the rows.
    pub fn layout(&self) -> &Layout {
        &self.config.layout
    }

    /// Drops the rows of pages that were just allocated, including any that steps in flight have
    /// yet to commit. Call it before the step that first writes them begins.
    pub fn forget(&mut self, pages: impl IntoIterator<Item = u32>) {
        for page in pages {
            self.unmap_page(page);
            self.in_flight.iter_mut().for_each(|step| step.reused_pages.push(page));
        }
    }

    /// Begins a step whose `i`-th token writes `slots[i]`. A slot in page 0 marks padding, or a
    /// token whose row is not wanted.
    pub fn begin(&mut self, slots: &[u32]) -> Result<StepId, StepError> {
        self.begin_on_rank(slots, RankSlice::Local)
    }

    /// [`Capturer::begin`] for layers that see the tokens of every data-parallel rank.
    pub fn begin_on_rank(
        &mut self,
        slots: &[u32],
        slice: RankSlice<'_>,
    ) -> Result<StepId, StepError> {
        let (tokens, limit) = (slots.len(), self.config.max_step_tokens as usize);
        if tokens > limit {
            return Err(StepError::TooManyTokens { tokens, limit });
        }
        if self.in_flight.len() == self.config.steps_in_flight as usize {
            return Err(StepError::TooManySteps(self.in_flight.len()));
        }
        scatter::check_slots(slots, self.config.slots as usize)?;
        let slice = slice.rows(tokens).ok_or(StepError::BadRankSlice { slots: tokens })?;
        let mut step = self.spare.pop().unwrap_or_default();
        step.slice = slice;
        slots.clone_into(&mut step.slots);
        step.captured.clear();
        step.captured.resize(self.layout().stored_layers().len(), false);
        self.in_flight.push_back(step);
        Ok(StepId(self.settled + self.in_flight.len() as u64 - 1))
    }

    /// Stages one layer's `[tokens, width]` choices for the newest step. Experts must be logical
    /// ids, from before the mapping to replicas. An error here also fails the step's commit.
    pub fn capture(&mut self, layer: usize, ids: &[i32], width: usize) -> Result<(), StepError> {
        let step = self.in_flight.back_mut().ok_or(StepError::NoStep)?;
        step.capture(&self.config, &mut self.store, layer, ids, width).inspect_err(|error| {
            step.error.get_or_insert_with(|| error.clone());
        })
    }

    /// The newest step, for choices that are narrowed elsewhere. Their `[stored layers, tokens,
    /// width]` is checked as [`Capturer::capture`] would check it.
    pub fn describe_step(&self, shape: [usize; 3]) -> Result<StepView<'_>, StepError> {
        let [layers, tokens, width] = shape;
        let step = self.in_flight.back().ok_or(StepError::NoStep)?;
        scatter::exact_len("the list of layers", layers, step.captured.len())?;
        step.check_matrix(&self.config, tokens.saturating_mul(width), width)?;
        let id = StepId(self.settled + self.in_flight.len() as u64 - 1);
        Ok(StepView { id, slots: &step.slots, first_token: step.slice.start })
    }

    /// Makes the oldest step's rows readable.
    ///
    /// [`StepError::OutOfOrder`] changes nothing. After any other error the step is over and its
    /// slots have no rows, since its KV has replaced what the earlier rows described.
    pub fn commit(&mut self, id: StepId) -> Result<(), StepError> {
        let mut step = self.pop_oldest(id)?;
        let has_tokens = step.slots.iter().any(|&slot| slot >= self.config.page_tokens);
        let skipped = step.captured.iter().position(|&done| has_tokens && !done);
        let skipped = skipped.map(|at| StepError::MissingLayer(self.layout().stored_layers()[at]));
        let outcome = step.error.take().or(skipped).map_or(Ok(()), Err);
        let layout = &self.config.layout;
        if outcome.is_ok() && narrow::is_tiled(layout) {
            narrow::scatter_tiles(
                layout,
                &step.tiles,
                &step.rows,
                FIRST_ROW,
                self.store.rows_mut(),
            );
        }
        self.count_and_settle(step, outcome)
    }

    /// [`Capturer::commit`] for rows that a device or another process has narrowed: one row of
    /// [`Layout::row_bytes`] for each slot of the step that is not padding, in order.
    pub fn commit_narrowed(&mut self, id: StepId, rows: &[u8]) -> Result<(), StepError> {
        let mut step = self.pop_oldest(id)?;
        let outcome = step.fill(&self.config, &mut self.store, rows);
        self.count_and_settle(step, outcome)
    }

    /// [`Capturer::commit_narrowed`] for rows that were counted too: `load` is the step's own,
    /// and as long as [`Capturer::load`].
    pub fn commit_counted(
        &mut self,
        id: StepId,
        rows: &[u8],
        load: &[u32],
    ) -> Result<(), StepError> {
        let mut step = self.pop_oldest(id)?;
        let outcome = scatter::exact_len("the load table", load.len(), self.load.len())
            .and_then(|()| step.fill(&self.config, &mut self.store, rows));
        if outcome.is_ok() {
            self.load.iter_mut().zip(load).for_each(|(sum, &count)| *sum += u64::from(count));
        }
        self.settle(step, outcome.is_ok());
        outcome
    }

    /// Ends the oldest step without rows, as when its forward pass failed.
    pub fn discard(&mut self, id: StepId) -> Result<(), StepError> {
        let step = self.pop_oldest(id)?;
        self.settle(step, false);
        Ok(())
    }

    /// Tokens routed to each logical expert by committed steps, as `[stored layers, experts]`.
    /// Empty unless [`Config::count_load`] is set.
    pub fn load(&self) -> &[u64] {
        &self.load
    }

    /// Starts counting load from zero.
    pub fn reset_load(&mut self) {
        self.load.fill(0);
    }

    fn pop_oldest(&mut self, id: StepId) -> Result<Step, StepError> {
        let step = self.in_flight.pop_front_if(|_| id.0 == self.settled);
        step.ok_or(StepError::OutOfOrder(id))
    }

    fn count_and_settle(
        &mut self,
        step: Step,
        outcome: Result<(), StepError>,
    ) -> Result<(), StepError> {
        if outcome.is_ok() && !self.load.is_empty() {
            for &row in step.rows.iter().filter(|&&row| row != NO_ROW) {
                scatter::count_row(&self.config.layout, self.store.row(row), &mut self.load);
            }
        }
        self.settle(step, outcome.is_ok());
        outcome
    }

    fn settle(&mut self, mut step: Step, keep: bool) {
        if keep {
            for (&slot, row) in step.slots.iter().zip(step.rows.drain(..)) {
                if row != NO_ROW {
                    self.store.map(slot, row);
                }
            }
        } else {
            step.rows.drain(..).for_each(|row| self.store.give_back(row));
            step.slots.iter().for_each(|&slot| self.store.unmap(slot as usize));
        }
        step.reused_pages.drain(..).for_each(|page| self.unmap_page(page));
        step.error = None;
        self.spare.push(step);
        self.settled += 1;
    }

    fn unmap_page(&mut self, page: u32) {
        let page_tokens = self.config.page_tokens as usize;
        let first = page as usize * page_tokens;
        let end = (first + page_tokens).min(self.config.slots as usize);
        (first..end).for_each(|slot| self.store.unmap(slot));
    }
}

impl Step {
    fn reserve(&mut self, config: &Config, store: &mut Store) {
        if self.rows.is_empty() {
            let row = |&slot| if slot < config.page_tokens { NO_ROW } else { store.take() };
            self.rows.extend(self.slots.iter().map(row));
        }
    }

    fn check_matrix(&self, config: &Config, len: usize, width: usize) -> Result<(), StepError> {
        scatter::check_width(&config.layout, width)?;
        let tokens = len / width;
        let limit = config.dp_size.saturating_mul(config.max_step_tokens as usize);
        if tokens > limit {
            return Err(StepError::TooManyTokens { tokens, limit });
        }
        if tokens < self.slice.end || !len.is_multiple_of(width) {
            let needed = self.slice.end.saturating_mul(width);
            return Err(StepError::BadLength { what: "a layer's matrix", len, needed });
        }
        Ok(())
    }

    fn capture(
        &mut self,
        config: &Config,
        store: &mut Store,
        layer: usize,
        ids: &[i32],
        width: usize,
    ) -> Result<(), StepError> {
        let layout = &config.layout;
        let column = scatter::column_of(layout, layer)?;
        self.check_matrix(config, ids.len(), width)?;
        let ids = &ids[self.slice.start * width..self.slice.end * width];
        self.reserve(config, store);
        let rows = &self.rows;
        let suspect = if narrow::is_tiled(layout) {
            let bytes = narrow::tiles_bytes(layout, rows.len());
            if self.tiles.len() < bytes {
                self.tiles.reserve_exact(bytes - self.tiles.len());
                self.tiles.resize(bytes, 0);
            }
            narrow::into_tiles(layout, column, ids, width, &mut self.tiles)
        } else {
            narrow::into_rows(layout, column, ids, width, rows, FIRST_ROW, store.rows_mut())
        };
        if suspect {
            scatter::check_layer(layout, column, ids, width, |token| rows[token] != NO_ROW)?;
        }
        self.captured[column] = true;
        Ok(())
    }

    fn fill(&mut self, config: &Config, store: &mut Store, rows: &[u8]) -> Result<(), StepError> {
        let row_bytes = config.layout.row_bytes();
        let real = self.slots.iter().filter(|&&slot| slot >= config.page_tokens).count();
        scatter::exact_len("the array of narrowed rows", rows.len(), real * row_bytes)?;
        self.reserve(config, store);
        if narrow::copy_rows(&config.layout, rows, &self.rows, FIRST_ROW, store.rows_mut()) {
            let tokens = (0..self.rows.len()).filter(|&token| self.rows[token] != NO_ROW);
            for (token, row) in tokens.zip(rows.chunks_exact(row_bytes)) {
                scatter::check_row(&config.layout, token, row)?;
            }
        }
        Ok(())
    }
}
