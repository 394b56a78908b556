//! Builds a runtime from its settings, on the default parts or the engine's own.

use std::{collections::HashMap, collections::VecDeque, fmt};

use batchloom_capturer::{Capturer, Config, CreateError, hidden::HiddenCapturer};
use batchloom_invariants::{Checker, StatsObserver, StepFigures};
use batchloom_pool_alloc::{Allocator, FreeList, Pool, PoolId, Slabs};
use batchloom_prefix_cache::{ChunkCache, KvManager, Layout, Pools, PrefixCache, RadixCache};

use super::{Runtime, Stats, memory::Memory, outlook::NewTokenRatio, queue::Queue};
use crate::{BootstrapError, Capture, Dimensions, Model, Settings, dimensions::require};

type MakeAllocator = Box<dyn FnMut(PoolId, u32) -> Box<dyn Allocator>>;
type MakeCache = Box<dyn FnOnce(Layout) -> Box<dyn PrefixCache>>;

/// The engine's own allocator, prefix cache or observer, in place of the default ones.
#[derive(Default)]
#[must_use]
pub struct Parts {
    allocator: Option<MakeAllocator>,
    cache: Option<MakeCache>,
    observer: Option<Box<dyn StatsObserver + Send>>,
}

impl Parts {
    /// `make` is called for each pool, with the highest id that the allocator must hand out.
    pub fn allocator(self, make: impl FnMut(PoolId, u32) -> Box<dyn Allocator> + 'static) -> Self {
        Self { allocator: Some(Box::new(make)), ..self }
    }

    /// `make` returns an empty cache for the layout. The settings `cache` and `eviction` do not apply.
    pub fn cache(self, make: impl FnOnce(Layout) -> Box<dyn PrefixCache> + 'static) -> Self {
        Self { cache: Some(Box::new(make)), ..self }
    }

    /// `observer` gets each step's figures, and each violation.
    pub fn observer(self, observer: impl StatsObserver + Send + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }
}

impl fmt::Debug for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parts").finish_non_exhaustive()
    }
}

impl Runtime {
    /// A runtime with [`Settings::capacity`] tokens, for a model that needs no describing.
    pub fn new(settings: &Settings) -> Result<Self, BootstrapError> {
        Self::with(settings, &Model::default(), Parts::default())
    }

    /// A runtime for `model`. It pads no batch until it is [given graphs](Self::use_graphs).
    pub fn with(settings: &Settings, model: &Model, parts: Parts) -> Result<Self, BootstrapError> {
        let dimensions = Dimensions::new(settings, model)?;
        let hidden = HiddenCapturer::new(&settings.hidden_layers, model.layers, model.hidden_size)?;
        let capturer = capturer(settings, model, &dimensions)?;
        let pools = pools(&dimensions, parts.allocator);
        let fits =
            PoolId::ALL.into_iter().all(|it| pools.allocator(it).total() == dimensions.pools[it]);
        require(fits, "capacity", "is not the size of the allocator that was passed in")?;
        let cache: Box<dyn PrefixCache> = match parts.cache {
            Some(make) => make(dimensions.layout),
            None if settings.cache => {
                Box::new(RadixCache::new(dimensions.layout, settings.eviction.policy()))
            }
            None => Box::new(ChunkCache::new(dimensions.layout)),
        };
        require(cache.layout() == dimensions.layout, "cache", "was built for another layout")?;
        let mut kv = KvManager::new(pools, cache);
        kv.set_pin_percent(settings.pin_percent);
        Ok(Self {
            settings: settings.clone(),
            dimensions,
            memory: Memory::new(kv, capturer),
            policy: None,
            jobs: <_>::default(),
            by_id: HashMap::new(),
            queue: Queue::new(settings),
            running: Vec::new(),
            sharing: Vec::new(),
            chunked: None,
            blocked: false,
            admissions: 0,
            ratio: NewTokenRatio::new(settings.conservativeness),
            sessions: <_>::default(),
            planned: Vec::new(),
            in_flight: VecDeque::new(),
            spare_parts: Vec::new(),
            slots: Vec::new(),
            hidden,
            hidden_size: model.hidden_size,
            tokens: Vec::new(),
            completions: VecDeque::new(),
            checker: Checker::new(settings.checks),
            observer: parts.observer,
            figures: StepFigures::default(),
            audited_idle: false,
            violation: None,
            stats: Stats::default(),
        })
    }
}

fn pools(dimensions: &Dimensions, mut make: Option<MakeAllocator>) -> Pools {
    let slabs =
        (dimensions.slabs > 0).then(|| Slabs::new(dimensions.slabs, dimensions.slab_weights));
    let mut allocator = |pool| {
        let ids = match (&mut make, dimensions.pools[pool]) {
            (Some(make), total @ 1..) => make(pool, total),
            (_, total) => Box::new(FreeList::new(total)),
        };
        match &slabs {
            Some(slabs) => slabs.back(pool, ids),
            None => ids,
        }
    };
    Pools {
        full: Pool::with_allocator(allocator(PoolId::Full)),
        window: Pool::with_allocator(allocator(PoolId::Window)),
        states: Pool::with_allocator(allocator(PoolId::State)),
        checkpoints: Pool::with_allocator(allocator(PoolId::Checkpoint)),
        rows: Pool::with_allocator(allocator(PoolId::Row)),
        slabs,
    }
}

fn capturer(
    settings: &Settings,
    model: &Model,
    dimensions: &Dimensions,
) -> Result<Option<Capturer>, CreateError> {
    let layout = match settings.capture {
        None => return Ok(None),
        Some(Capture::Experts) => &model.routed_experts,
        Some(Capture::Indexer) => &model.indexer,
    };
    let Some(layout) = layout.clone() else {
        tracing::warn!("capture is off, because the model makes no such choices");
        return Ok(None);
    };
    let (slots, page) = (dimensions.slots(PoolId::Full), dimensions.layout.page.get());
    Capturer::new(Config {
        steps_in_flight: dimensions.steps_in_flight,
        attention_tp_size: model.alignment.attention_tp.get() as usize,
        budget_bytes: u64::from(settings.capture_budget_mib) << 20,
        ..Config::new(layout, slots, page, dimensions.max_step_tokens)
    })
}
