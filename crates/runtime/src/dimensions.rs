//! Checks the settings, and works out every size from them before anything is allocated.

use std::{fmt::Display, num::NonZeroU32, ops::RangeInclusive};

use batchloom_batch_policy::MAX_BUCKET;
use batchloom_pool_alloc::{PageCount, PageSize, PerPool, PoolId, TokenCount};
use batchloom_prefix_cache::{Layout, StateLayout};

use crate::{Model, ModelShape, Settings, SettingsError};

/// Keeps every KV slot, padding included, inside the `i32` that kernels take.
const MAX_TOKENS: u32 = 1 << 30;
/// The audit takes a byte or so for each id.
const MAX_IDS: u32 = 1 << 28;
const MAX_DRAFT_TOKENS: u32 = 1024;
const MAX_DCP: u32 = 1024;
/// Recurrent kernels expose a state between chunks of this many tokens.
const STATE_CHUNK_TOKENS: u32 = 64;
const STATE_DECODE_TOKENS: u32 = 256;
/// State bytes for each byte of KV, when the budget decides.
const STATE_RATIO: f64 = 0.9;
/// State slots for each running request: its own, and two saved for the cache.
const SLOTS_PER_REQUEST: u32 = 3;
/// Without a model's shape, a state counts as this many pages in a unified pool.
const PAGES_PER_STATE: u64 = 8;
/// Without full layers, full pages are only the cache's names for window pages, and outlive them.
const NAMES_PER_WINDOW_PAGE: u32 = 8;

/// The sizes that a runtime and its worker agree on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// What a sequence holds. Its page is `dcp` times the page of one rank.
    pub layout: Layout,
    /// Each pool's highest id. A worker allocates one entry more, since id 0 is padding.
    pub pools: PerPool,
    /// In a unified pool, the highest slab. Memory is then allocated by the slab instead.
    pub slabs: u32,
    /// In a unified pool, the slabs behind one id of each pool.
    pub slab_weights: PerPool,
    /// In a unified pool for a model whose shape is known, the size of a slab. Otherwise 0.
    pub slab_bytes: u64,
    /// `false` if no memory lies behind the full pool's ids.
    pub full_layers: bool,
    /// Ranks over which each context is spread.
    pub dcp: NonZeroU32,
    /// The most positions in one request.
    pub context_len: TokenCount,
    /// The most requests in a decode batch.
    pub max_running: u32,
    /// Tokens that a decode step computes for a request: 1, and any drafts.
    pub decode_tokens: u32,
    /// The most tokens in one step, with padding up to `max_running`.
    pub max_step_tokens: u32,
    /// The most steps in flight: 2 with overlap, otherwise 1.
    pub steps_in_flight: u32,
}

type Result<T> = std::result::Result<T, SettingsError>;

pub(crate) fn require(holds: bool, key: &'static str, problem: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(SettingsError { key, problem: problem.to_string() }) }
}

fn within(key: &'static str, value: impl Into<u64>, range: RangeInclusive<u32>) -> Result<u32> {
    let (value, (least, most)) = (value.into(), range.into_inner());
    let fits = (least.into()..=most.into()).contains(&value);
    require(fits, key, format_args!("must be from {least} to {most}, but is {value}"))?;
    Ok(value as u32)
}

fn positive(key: &'static str, value: u32, most: u32) -> Result<NonZeroU32> {
    Ok(NonZeroU32::new(within(key, value, 1..=most)?).unwrap_or(NonZeroU32::MIN))
}

fn fraction(key: &'static str, value: f64) -> Result<()> {
    let problem = format_args!("must be above 0 and at most 1, but is {value}");
    require(value > 0.0 && value <= 1.0, key, problem)
}

/// The fewest pages that are a whole number of runs of `tokens`.
fn stride(tokens: u32, page: PageSize) -> NonZeroU32 {
    let pages = tokens / gcd(tokens, page.get());
    NonZeroU32::new(pages).unwrap_or(NonZeroU32::MIN)
}

impl Settings {
    /// Checks all that does not depend on the model.
    pub(crate) fn check(&self) -> Result<()> {
        within(
            "page_size",
            self.page_size,
            1..=MAX_TOKENS / within("dcp", self.dcp, 1..=MAX_DCP)?,
        )?;
        within("max_running", self.max_running, 1..=MAX_BUCKET)?;
        within("transfer_rows", self.transfer_rows, 0..=MAX_BUCKET)?;
        within("draft_tokens", self.draft_tokens, 0..=MAX_DRAFT_TOKENS)?;
        within("pin_percent", self.pin_percent, 0..=100)?;
        within("prefill_tokens", self.prefill_tokens, 1..=u32::MAX)?;
        within("context_len", self.context_len.unwrap_or(1), 1..=u32::MAX)?;
        within("max_waiting", self.max_waiting.unwrap_or(1), 1..=u32::MAX)?;
        fraction("static_memory_fraction", self.static_memory_fraction)?;
        fraction("worker.total_memory_fraction", self.worker.total_memory_fraction.unwrap_or(1.0))?;
        fraction("window_ratio", self.window_ratio)?;
        for (key, value) in [
            ("conservativeness", self.conservativeness),
            ("session_timeout_s", self.session_timeout_s.unwrap_or(0.0)),
        ] {
            let problem = format_args!("must be from 0 to 1e9, but is {value}");
            require((0.0..=1e9).contains(&value), key, problem)?;
        }
        let is_captured = self.capture.is_some() || !self.hidden_layers.is_empty();
        require(
            !(self.remote_prefill && is_captured),
            "remote_prefill",
            "cannot go with capture: the prompt's rows would stay on the machine that computed them",
        )
    }
}

impl Dimensions {
    /// Sizes the pools for `model`, or refuses the first setting that cannot work.
    pub fn new(settings: &Settings, model: &Model) -> Result<Self> {
        settings.check()?;
        let dcp = positive("dcp", settings.dcp, MAX_DCP)?;
        let page = PageSize::new(settings.page_size * dcp.get()).expect("both are positive");
        let shape = model.shape.as_ref();
        let window =
            settings.window.map(|span| positive("window", span, MAX_TOKENS)).transpose()?;
        let full_layers = settings.full_layers && shape.is_none_or(|shape| shape.full_layers > 0);
        if let Some(shape) = shape {
            let agrees = window.is_some() == (shape.window_layers > 0);
            require(agrees, "window", "must be set exactly when the model has window layers")?;
        }
        require(full_layers || window.is_some(), "window", "must be set without full layers")?;

        let (pages, states) = sizes(settings, model, full_layers)?;
        let mut pools = PerPool::only(PoolId::Full, pages);
        if !full_layers {
            let most = (MAX_TOKENS / page.get()).min(MAX_IDS);
            let context = settings.context_len.or(model.context_len).unwrap_or(0);
            let names = page.pages_for(TokenCount(context)).0.max(pages * NAMES_PER_WINDOW_PAGE);
            (pools[PoolId::Full], pools[PoolId::Window]) = (names.min(most), pages);
        } else if window.is_some() {
            pools[PoolId::Window] = ((f64::from(pages) * settings.window_ratio) as u32).max(1);
        }
        pools[PoolId::State] = states;
        if settings.int8_checkpoints {
            require(states > 0, "int8_checkpoints", "needs recurrent states: set state_slots")?;
            let slots = settings.checkpoint_slots.unwrap_or(MAX_IDS.min(2 * states));
            pools[PoolId::Checkpoint] = within("checkpoint_slots", slots, 1..=MAX_IDS)?;
        }

        let (mut slabs, mut slab_weights, mut slab_bytes) = (0, PerPool::default(), 0);
        if settings.unified {
            (slabs, slab_weights, slab_bytes) =
                cut_into_slabs(settings, shape, pools, full_layers)?;
            let most = (MAX_TOKENS / page.get()).min(MAX_IDS);
            let problem =
                format_args!("needs from 1 to {most} slabs, but this capacity makes {slabs}");
            require((1..=most).contains(&slabs), "unified", problem)?;
            pools = PerPool::from_fn(|pool| {
                slabs.checked_div(slab_weights[pool]).unwrap_or(pools[pool])
            });
            let has_room = PoolId::ALL.into_iter().all(|it| slab_weights[it] <= slabs);
            require(has_room, "unified", "leaves no room for one entry of each pool")?;
        }

        let saves_take_slots = settings.cache && !settings.int8_checkpoints;
        let max_running = match pools[PoolId::State] {
            0 => settings.max_running,
            slots if saves_take_slots => (slots / SLOTS_PER_REQUEST).clamp(1, settings.max_running),
            slots => slots.min(settings.max_running),
        };
        pools[PoolId::Row] =
            max_running + if settings.remote_prefill { settings.transfer_rows } else { 0 };

        let limits = [settings.context_len, model.context_len].into_iter().flatten();
        let context_len = limits.fold(page.tokens_in(PageCount(pools[PoolId::Full])).0, u32::min);
        let decode_tokens = 1 + settings.draft_tokens;
        let prefill = match settings.chunk {
            0 => settings.prefill_tokens.max(context_len),
            chunk => chunk,
        };
        let states = (states > 0).then(|| StateLayout {
            prefill_pages: stride(STATE_CHUNK_TOKENS, page),
            decode_pages: stride(STATE_DECODE_TOKENS, page),
            int8: settings.int8_checkpoints,
        });
        Ok(Self {
            layout: Layout { page, window, states, bigram: settings.draft_tokens > 0 },
            pools,
            slabs,
            slab_weights,
            slab_bytes,
            full_layers,
            dcp,
            context_len: TokenCount(context_len),
            max_running,
            decode_tokens,
            max_step_tokens: prefill
                .saturating_add(max_running * decode_tokens)
                .min(page.tokens_in(PageCount(pools[PoolId::Full])).0)
                // Padding takes no pages, so a padded step can have more tokens than the pool.
                .max(max_running * decode_tokens),
            // The next step's positions depend on how many drafts this one accepts.
            steps_in_flight: if settings.overlap && settings.draft_tokens == 0 { 2 } else { 1 },
        })
    }

    /// KV slots of a paged pool over all `dcp` ranks, page 0 included.
    pub fn slots(&self, pool: PoolId) -> u32 {
        self.layout.page.tokens_in(PageCount(self.pools[pool] + 1)).0
    }

    /// The most entries in a row of a page table.
    pub fn row_width(&self) -> PageCount {
        self.layout.page.pages_for(self.context_len)
    }

    /// The least that a request of `len` positions needs to have at one time.
    pub(crate) fn least_need(&self, len: TokenCount, whole_prompt: Option<TokenCount>) -> PerPool {
        let page = self.layout.page;
        let pages = page.pages_for(len);
        let mut need = PerPool::only(PoolId::Full, pages.0);
        if let Some(window) = self.layout.window_pages() {
            let step = page.pages_for(TokenCount(self.decode_tokens - 1)) + PageCount(1);
            let prompt = whole_prompt.map_or(PageCount(0), |prompt| page.pages_for(prompt));
            need[PoolId::Window] = pages.min(window + step).max(prompt).0;
        }
        need[PoolId::State] = self.layout.states.is_some().into();
        need
    }
}

/// Pages and state slots.
fn sizes(settings: &Settings, model: &Model, full_layers: bool) -> Result<(u32, u32)> {
    let most = (MAX_TOKENS / settings.dcp).min(MAX_IDS.saturating_mul(settings.page_size));
    let mut states = settings.state_slots;
    let mut tokens = settings.capacity.map(u64::from);
    if let Some(shape) = model.shape {
        let agrees = shape.state_bytes > 0 || states.is_none();
        require(agrees, "state_slots", "is set, but the model has no recurrent state")?;
    }
    if let (Some(shape), Some(memory)) = (model.shape, model.memory) {
        let share = settings.worker.total_memory_fraction;
        let key = share.map_or("static_memory_fraction", |_| "worker.total_memory_fraction");
        let mut budget = memory.budget(settings.static_memory_fraction, share);
        require(budget > 0.0, key, format_args!("is {:.0} bytes short of the weights", -budget))?;
        if shape.state_bytes > 0 {
            let bytes = shape.state_bytes as f64;
            // By default, each slot has two checkpoints. One is counted as half a state.
            let checkpoints =
                |slots: u32| match (settings.int8_checkpoints, settings.checkpoint_slots) {
                    (false, _) => 0.0,
                    (true, explicit) => explicit.map_or(f64::from(slots), |it| f64::from(it) / 2.0),
                };
            let share = budget * STATE_RATIO / (1.0 + STATE_RATIO) / bytes - checkpoints(0);
            let fitting = (share / (1.0 + checkpoints(1) - checkpoints(0))) as u32;
            let slots =
                if settings.cache { fitting.clamp(1, MAX_IDS) } else { settings.max_running };
            let slots = *states.get_or_insert(slots);
            let drafts = slots.min(settings.max_running) * settings.draft_tokens;
            budget -= (f64::from(slots) + f64::from(drafts) + checkpoints(slots)) * bytes;
        }
        let ratio = if full_layers { settings.window_ratio } else { 1.0 };
        let token_bytes =
            shape.full_token_bytes() as f64 + ratio * shape.window_token_bytes() as f64;
        require(token_bytes > 0.0, "capacity", "cannot follow from a model that stores no KV")?;
        let fitting = (budget / token_bytes) as u64;
        let problem = "leaves no room for one page beside the weights and states";
        require(fitting >= settings.page_size.into(), key, problem)?;
        tokens = Some(fitting.min(tokens.unwrap_or(most.into())));
    }
    let has_states = model.shape.is_some_and(|shape| shape.state_bytes > 0);
    let unknown = "must be set, since the model's shape or memory is unknown";
    require(tokens.is_some(), "capacity", unknown)?;
    require(states.is_some() || !has_states, "state_slots", unknown)?;

    let tokens = within("capacity", tokens.unwrap_or(0), settings.page_size..=most)?;
    let states = states.map(|slots| within("state_slots", slots, 1..=MAX_IDS)).transpose()?;
    Ok((tokens / settings.page_size, states.unwrap_or(0)))
}

/// The slabs that the bytes of `pools` make, each pool's weight, and the bytes in one.
///
/// A slab is a page of the most layers into which both kinds of layer divide, so that none is wasted.
fn cut_into_slabs(
    settings: &Settings,
    shape: Option<&ModelShape>,
    pools: PerPool,
    full_layers: bool,
) -> Result<(u32, PerPool, u64)> {
    let page_bytes = |token_bytes: u64| token_bytes.saturating_mul(settings.page_size.into());
    let bytes = |pool| match pool {
        _ if pools[pool] == 0 => 0,
        PoolId::Full if full_layers => shape.map_or(1, |it| page_bytes(it.full_token_bytes())),
        PoolId::Window => shape.map_or(1, |it| page_bytes(it.window_token_bytes())),
        PoolId::State => shape.map_or(PAGES_PER_STATE, |it| it.state_bytes),
        _ => 0,
    };
    let sharing = PoolId::ALL.into_iter().filter(|&pool| bytes(pool) > 0).count();
    require(sharing > 1, "unified", "needs a second pool: set window or state_slots")?;
    let slab = shape
        .map_or(1, |it| page_bytes(it.token_bytes(gcd(it.full_layers, it.window_layers))).max(1));
    let sizes = PoolId::ALL.map(|pool| bytes(pool).saturating_mul(pools[pool].into()));
    let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
    let slabs = narrow(sizes.into_iter().fold(0, u64::saturating_add) / slab);
    Ok((
        slabs,
        PerPool::from_fn(|pool| narrow(bytes(pool).div_ceil(slab))),
        shape.map_or(0, |_| slab),
    ))
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
