//! The capture kernel against the capturer's CPU path, on the stand-in driver or a real one.
#![expect(unsafe_code, reason = "these tests play an engine that holds raw CUDA handles")]

use std::collections::VecDeque;

use batchloom_capturer::{
    Capturer, Config, Kind, Layout, RankSlice, ReadError, Rows, StepError, StepId, hook,
    narrow_and_scatter,
};
use batchloom_runtime::cuda::{ChoicesView, CudaError, Device, DeviceCapturer, DeviceChoices};
use cudarc::driver::DevicePtr;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select, subsequence},
};

use crate::engine::{Engine, host_waits};

const PAGE: u32 = 4;
const SLOTS: u32 = 160;
const MAX_TOKENS: u32 = 80;

fn config(layout: Layout) -> Config {
    Config { count_load: true, dp_size: 2, ..Config::new(layout, SLOTS, PAGE, MAX_TOKENS) }
}

fn create(config: &Config) -> Capturer {
    Capturer::new(config.clone()).unwrap().unwrap()
}

/// One layer that picks one of 256 experts.
fn small() -> Config {
    config(Layout::routed_experts(1, [0], 1, 256).unwrap())
}

/// Each slot's row, or the report that it has none.
fn contents(capturer: &Capturer) -> Vec<Result<Rows, ReadError>> {
    let Config { slots, page_tokens, .. } = *capturer.config();
    let pages = Vec::from_iter(0..slots.div_ceil(page_tokens));
    (0..slots as usize).map(|slot| capturer.read(&pages, slot, slot + 2)).collect()
}

fn value_at(capturer: &Capturer, slot: usize) -> Option<i32> {
    contents(capturer)[slot].as_ref().ok().map(|rows| rows.to_vec()[0])
}

/// One forward pass.
#[derive(Debug, Clone)]
struct Pass {
    slots: Vec<u32>,
    /// Each data-parallel rank's token count. Ours is the second.
    ranks: [usize; 2],
    width: usize,
    seed: u64,
    /// Values written over the valid ones.
    planted: Vec<(Index, i32)>,
}

impl Pass {
    fn shape(&self, layout: &Layout) -> [usize; 3] {
        [layout.stored_layers().len(), self.ranks.iter().sum(), self.width]
    }

    /// Padding, other ranks' tokens and shared experts hold values that would be invalid.
    fn ids(&self, layout: &Layout) -> Vec<i32> {
        let [layers, tokens, width] = self.shape(layout);
        let (min, max) = (-i32::from(layout.kind() == Kind::Indexer), layout.limit() as i32 - 1);
        let mut state = self.seed;
        let value = |at: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let own = (at / width % tokens).checked_sub(self.ranks[0]);
            match state >> 61 {
                _ if at % width >= layout.k() => max + 1,
                _ if own.is_none_or(|token| self.slots[token] < PAGE) => -7,
                0 => min,
                1 => max,
                _ => ((state >> 29) % u64::from(layout.limit())) as i32,
            }
        };
        let mut ids: Vec<i32> = (0..layers * tokens * width).map(value).collect();
        for (at, value) in self.planted.iter().filter(|_| tokens > 0) {
            *at.get_mut(&mut ids) = *value;
        }
        ids
    }

    fn begin(&self, capturer: &mut Capturer) -> StepId {
        let slice = RankSlice::Packed { rank: 1, tokens: &self.ranks };
        capturer.begin_on_rank(&self.slots, slice).unwrap()
    }

    fn run_on_cpu(&self, twin: &mut Capturer) -> Result<(), CudaError> {
        let (layout, step) = (twin.layout().clone(), self.begin(twin));
        let (ids, [_, tokens, width]) = (self.ids(&layout), self.shape(&layout));
        for (at, &layer) in layout.stored_layers().iter().enumerate() {
            hook(Some(&mut *twin), layer, &ids[at * tokens * width..][..tokens * width], width);
        }
        Ok(twin.commit(step)?)
    }
}

/// Every type on both sides of its limit, whole and partial pieces, and more counters than a
/// block holds.
fn layouts() -> impl Strategy<Value = Layout> {
    let (k, experts) = (select(&[1, 2, 3, 4, 6, 8, 10]), select(&[1, 60, 256, 257, 700, 70_000]));
    let experts = (subsequence(Vec::from_iter(0..24), 1..20), k, experts, 0..3u16).prop_map(
        |(layers, k, experts, shared)| {
            Layout::routed_experts(24, layers, k, experts).unwrap().with_shared_experts(shared)
        },
    );
    let limits = select(&[255, 256, 65_535, 65_536, i32::MAX as u32]);
    let indexer = (1..4usize, select(&[5, 64, 402]), limits)
        .prop_map(|(layers, k, limit)| Layout::indexer(layers, k, limit).unwrap());
    prop_oneof![2 => experts, 1 => indexer]
}

fn passes(layout: &Layout, may_fail: bool) -> impl Strategy<Value = Vec<Pass>> + use<> {
    let real = subsequence(Vec::from_iter(PAGE..SLOTS), 0..=MAX_TOKENS as usize - 4);
    let slots = (real, vec(0..PAGE, 0..=4)).prop_map(|(real, padding)| [real, padding].concat());
    let width = select(vec![layout.k(), layout.k() + layout.shared_experts()]);
    let bad = prop_oneof![Just(-1), Just(-2), Just(layout.limit() as i32), any::<i32>()];
    let planted = vec((any::<Index>(), bad), 0..if may_fail { 40 } else { 1 });
    let planted = prop_oneof![2 => Just(Vec::new()), 1 => planted];
    let pass = (slots.prop_shuffle(), 0..3usize, width, any::<u64>(), planted).prop_map(
        |(slots, lower, width, seed, planted)| Pass {
            ranks: [lower, slots.len()],
            slots,
            width,
            seed,
            planted,
        },
    );
    vec(pass, 1..5)
}

fn runs(may_fail: bool) -> impl Strategy<Value = (Layout, Vec<Pass>)> {
    layouts().prop_flat_map(move |layout| (Just(layout.clone()), passes(&layout, may_fail)))
}

/// Each step's choices overwrite the last one's before that is committed, as under overlap.
fn compare_with_twin(engine: &Engine, config: &Config, passes: &[Pass], in_graph: bool) {
    let (mut capturer, mut twin, layout) = (create(config), create(config), &config.layout);
    let mut choices = DeviceChoices::new(&engine.device).unwrap();
    let mut on_device = DeviceCapturer::new(&engine.device, &capturer).unwrap();
    // SAFETY: the graph is dropped first, and runs only as a warm-up or after an upload.
    let graph = in_graph.then(|| engine.capture(|| unsafe { on_device.enqueue() }.unwrap()));
    graph.iter().for_each(|warm_up| warm_up.launch().unwrap());

    let mut in_flight = VecDeque::new();
    for (at, pass) in passes.iter().enumerate() {
        in_flight.push_back((pass.begin(&mut capturer), pass));
        choices.write(&pass.ids(layout), pass.shape(layout)).unwrap();
        if let Some(graph) = &graph {
            on_device.upload(&capturer, &choices).unwrap();
            graph.launch().unwrap();
            on_device.watch().unwrap();
        } else {
            on_device.start(&capturer, &choices).unwrap();
        }
        let left = if at + 1 == passes.len() { 0 } else { config.steps_in_flight as usize - 1 };
        for (step, pass) in in_flight.drain(..in_flight.len().saturating_sub(left)) {
            assert_eq!(on_device.commit(&mut capturer, step), pass.run_on_cpu(&mut twin));
            assert!(contents(&capturer) == contents(&twin), "the rows differ after {step}");
            assert!(capturer.load() == twin.load(), "the load differs after {step}");
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn rows_load_and_errors_are_the_twins_inside_and_outside_a_graph() {
    let engine = Engine::new();
    proptest!(|((layout, passes) in runs(true), depth in 1..4u32, count_load: bool, graph: bool)| {
        let config = Config { steps_in_flight: depth, count_load, ..config(layout) };
        compare_with_twin(&engine, &config, &passes, graph);
    });
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn the_device_store_is_scattered_by_slot_as_the_twins_is() {
    let engine = Engine::new();
    proptest!(|((layout, passes) in runs(false))| {
        let mut capturer = create(&config(layout.clone()));
        let mut choices = DeviceChoices::new(&engine.device).unwrap();
        let mut on_device = DeviceCapturer::new(&engine.device, &capturer).unwrap();
        let store = on_device.keep_on_device().unwrap();
        let mut twin = vec![0; SLOTS as usize * layout.row_bytes()];
        for pass in &passes {
            let (ids, shape @ [layers, tokens, width]) = (pass.ids(&layout), pass.shape(&layout));
            let step = pass.begin(&mut capturer);
            choices.write(&ids, shape).unwrap();
            on_device.start(&capturer, &choices).unwrap();
            on_device.commit(&mut capturer, step).unwrap();
            let layers = (0..layers).map(|layer| &ids[(layer * tokens + pass.ranks[0]) * width..]);
            narrow_and_scatter(&layout, layers, width, &pass.slots, PAGE, &mut twin, None).unwrap();
        }
        prop_assert_eq!(on_device.keep_on_device(), Ok(store));
        prop_assert!(engine.read::<u8>(store, twin.len()) == twin);
    });
}

/// More groups of pieces, and more tokens, than the grid takes at once.
#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn steps_of_real_models_are_captured_whole() {
    let engine = Engine::new();
    let scale = if host_waits().is_some() { 1 } else { 27 };
    let experts = Layout::routed_experts(61, 3..61, 8, 256).unwrap().with_shared_experts(1);
    let indexer = Layout::indexer(11 * scale, 2048, 1 << 15).unwrap();
    for (layout, tokens) in [(experts, 300 * scale), (indexer, 9)] {
        let slots: Vec<u32> = (0..tokens as u32).rev().collect();
        let pass = |width| Pass {
            slots: slots.clone(),
            ranks: [0, tokens],
            width,
            seed: width as u64,
            planted: Vec::new(),
        };
        let passes = [pass(layout.k()), pass(layout.k() + layout.shared_experts())];
        let tokens = tokens as u32;
        let config = Config { slots: tokens, max_step_tokens: tokens, ..config(layout) };
        compare_with_twin(&engine, &config, &passes, false);
    }
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn an_engines_own_tensors_are_read_in_order_on_its_stream() {
    let engine = Engine::new();
    let mut capturer = create(&config(Layout::routed_experts(3, 1..3, 2, 256).unwrap()));
    let mut tensors = [[7, 9, -1, -1, 255, 0], [1, 2, -1, -1, 1, 4]]
        .map(|ids: [i32; 6]| engine.stream.clone_htod(&ids).unwrap());
    let addresses = tensors.each_ref().map(|tensor| tensor.device_ptr(&engine.stream).0);
    let mut on_device = DeviceCapturer::new(&engine.device, &capturer).unwrap();

    let step = capturer.begin(&[21, 0, 20]).unwrap();
    // SAFETY: each tensor holds three rows of two, and outlives the capturer.
    on_device.start(&capturer, unsafe { ChoicesView::from_raw(&addresses, 3, 2) }).unwrap();
    tensors.iter_mut().for_each(|tensor| engine.stream.memset_zeros(tensor).unwrap());
    on_device.commit(&mut capturer, step).unwrap();

    let rows = capturer.read(&[5u32], 0, 3).unwrap();
    assert_eq!(rows.to_vec(), [0, 0, 255, 0, 1, 4, 0, 0, 7, 9, 1, 2]);
    assert_eq!((capturer.load()[256 + 1], capturer.load().iter().sum::<u64>()), (2, 8));
}

/// A capturer of [`small`] rows with its device side.
struct Worker {
    capturer: Capturer,
    choices: DeviceChoices,
    on_device: DeviceCapturer,
}

impl Worker {
    fn new(device: &Device) -> Self {
        let capturer = create(&small());
        let on_device = DeviceCapturer::new(device, &capturer).unwrap();
        Self { capturer, choices: DeviceChoices::new(device).unwrap(), on_device }
    }

    fn begin(&mut self, slot: u32, expert: i32) -> StepId {
        self.choices.write(&[expert], [1, 1, 1]).unwrap();
        self.capturer.begin(&[slot]).unwrap()
    }

    fn start(&mut self, slot: u32, expert: i32) -> StepId {
        let step = self.begin(slot, expert);
        self.on_device.start(&self.capturer, &self.choices).unwrap();
        step
    }

    fn commit(&mut self, step: StepId) -> Result<(), CudaError> {
        self.on_device.commit(&mut self.capturer, step)
    }
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn capturing_steps_never_wait_for_the_device() {
    let mut worker = Worker::new(&Device::open().unwrap());
    let waits = host_waits();
    let mut last = worker.start(PAGE, 0);
    for expert in 1..40 {
        let step = worker.start(PAGE, expert);
        while !worker.on_device.is_ready(last).unwrap() {}
        worker.commit(last).unwrap();
        assert_eq!(value_at(&worker.capturer, PAGE as usize), Some(expert - 1));
        last = step;
    }
    assert_eq!(host_waits(), waits);
    worker.commit(last).unwrap();
    assert_eq!(host_waits(), waits.map(|waits| waits + 1), "a wait would have been counted");
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn the_first_stream_does_not_wait_for_the_copies() {
    let device = Device::open().unwrap();
    let mut worker = Worker::new(&device);
    let step = worker.start(PAGE, 5);
    device.synchronize().unwrap();
    // Only the stand-in leaves a stream standing until it is asked for.
    assert!(host_waits().is_none() || !worker.on_device.is_ready(step).unwrap());
    worker.commit(step).unwrap();
    assert_eq!(value_at(&worker.capturer, PAGE as usize), Some(5));
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_step_that_was_given_up_leaves_nothing_in_a_later_one() {
    let device = Device::open().unwrap();
    let mut worker = Worker::new(&device);
    for watched in [true, true, false, false, true] {
        let step = worker.begin(4, 256);
        worker.on_device.upload(&worker.capturer, &worker.choices).unwrap();
        // SAFETY: this follows an upload, and the choices live.
        unsafe { worker.on_device.enqueue() }.unwrap();
        watched.then(|| worker.on_device.watch().unwrap());
        worker.capturer.discard(step).unwrap();
    }
    let steps = [worker.start(5, 1), worker.start(6, 2)];
    // The first stream runs as far ahead of the copies as it may.
    device.synchronize().unwrap();
    steps.into_iter().for_each(|step| worker.commit(step).unwrap());
    assert_eq!([4, 5, 6].map(|slot| value_at(&worker.capturer, slot)), [None, Some(1), Some(2)]);
    assert_eq!(worker.capturer.load().iter().sum::<u64>(), 2);
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_step_whose_kernel_did_not_run_once_has_no_rows() {
    let mut worker = Worker::new(&Device::open().unwrap());
    for launches in [None, Some(0), Some(2)] {
        let step = worker.start(4, 1);
        worker.commit(step).unwrap();
        let step = worker.begin(4, 2);
        if let Some(launches) = launches {
            worker.on_device.upload(&worker.capturer, &worker.choices).unwrap();
            // SAFETY: this follows an upload, and the choices live.
            (0..launches).for_each(|_| unsafe { worker.on_device.enqueue() }.unwrap());
            worker.on_device.watch().unwrap();
        }
        assert_eq!(worker.commit(step), Err(CudaError::Launches(launches.unwrap_or(0))));
        assert_eq!(value_at(&worker.capturer, 4), None);
    }
    assert_eq!(worker.capturer.load()[..3], [0, 3, 0]);
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_refused_capture_changes_nothing() {
    let engine = Engine::new();
    let mut worker = Worker::new(&engine.device);
    let no_step = Err(CudaError::Step(StepError::NoStep));
    assert_eq!(worker.on_device.start(&worker.capturer, &worker.choices), no_step);
    assert_eq!(worker.on_device.watch(), no_step);

    let (first, second) = (worker.start(4, 1), worker.start(5, 2));
    let Worker { capturer, choices, on_device } = &mut worker;
    for shape in [[2, 1, 1], [1, 0, 1], [1, 1, 2], [1, 2 * MAX_TOKENS as usize + 1, 1]] {
        choices.write(&vec![9; shape.iter().product()], shape).unwrap();
        assert!(matches!(on_device.start(capturer, &*choices), Err(CudaError::Step(_))));
    }
    assert!(matches!(choices.write(&[9], [1, 2, 1]), Err(CudaError::Step(_))));
    let elsewhere = DeviceChoices::new(&Device::open().unwrap()).unwrap();
    assert_eq!(on_device.start(capturer, &elsewhere), Err(CudaError::OtherStream));
    let mut other = create(&Config { slots: 2 * SLOTS, ..small() });
    assert_eq!(on_device.start(&other, &*choices), Err(CudaError::OtherCapturer));
    assert_eq!(on_device.commit(&mut other, first), Err(CudaError::OtherCapturer));
    engine.capture(|| {
        assert_eq!(on_device.start(capturer, &*choices), Err(CudaError::Capturing));
        assert_eq!(on_device.watch(), Err(CudaError::Capturing));
        assert_eq!(on_device.commit(capturer, first), Err(CudaError::Capturing));
    });

    assert_eq!(worker.commit(second), Err(CudaError::Step(StepError::OutOfOrder(second))));
    assert_eq!((worker.commit(first), worker.commit(second)), (Ok(()), Ok(())));
    assert_eq!([4, 5].map(|slot| value_at(&worker.capturer, slot)), [Some(1), Some(2)]);
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_copy_in_flight_survives_a_move_to_another_thread_and_a_drop() {
    let device = Device::open().unwrap();
    let mut worker = Worker::new(&device);
    let step = worker.start(4, 1);
    let thread = std::thread::spawn(move || {
        worker.commit(step).unwrap();
        let _never_committed = worker.start(5, 2);
        value_at(&worker.capturer, 4)
    });
    assert_eq!(thread.join().unwrap(), Some(1));
    device.synchronize().unwrap();
}
