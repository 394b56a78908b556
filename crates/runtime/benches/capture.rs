//! Times the capture of one step, one JSON line for each state and path.
//!
//! By default only the CPU twin runs. `--cuda` adds the kernel, and a state that needs 15 GB.
//! `--once` takes one sample and leaves that state out. `kernels/bundle/capture_torch.py` times
//! the same states in PyTorch.
#![expect(unsafe_code, reason = "the choices are borrowed as an engine's would be")]

mod timing;

use batchloom_capturer::{Capturer, Config, Kind, Layout, hook};
use batchloom_runtime::cuda::{ChoicesView, Device, DeviceCapturer};
use cudarc::driver::DevicePtr;

use crate::timing::{Result, has_flag, median_us, print, stream_of, time_graph};

const PAGE: u32 = 64;

/// A step whose tokens lie on scattered slots.
struct State {
    name: &'static str,
    config: Config,
    slots: Vec<u32>,
    samples: usize,
}

impl State {
    fn new(name: &'static str, layout: &Layout, tokens: u32, pool: u32, samples: usize) -> Self {
        // The pool is a power of two, so an odd stride repeats no slot.
        let slots = (0..tokens).map(|token| PAGE + token.wrapping_mul(0x9E37_79B1) % pool);
        let config = Config::new(layout.clone(), PAGE + pool, PAGE, tokens);
        let config = Config { count_load: true, pool_rows: Some(pool), ..config };
        let samples = if has_flag("--once") { 1 } else { samples };
        Self { name, config, slots: slots.collect(), samples }
    }

    fn capturer(&self) -> Result<Capturer> {
        Ok(Capturer::new(self.config.clone())?.ok_or("capture is off")?)
    }

    fn layers(&self) -> Vec<Vec<i32>> {
        let (layout, mut state) = (&self.config.layout, 1u64);
        let mut id = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (((state >> 32) * u64::from(layout.limit())) >> 32) as i32
        };
        let layer = |_| (0..self.slots.len() * layout.k()).map(|_| id()).collect();
        (0..layout.layers()).map(layer).collect()
    }

    /// A path that lost rows would be fast for the wrong reason.
    fn verify(&self, capturer: &Capturer, layers: &[Vec<i32>]) -> Result {
        let (token, k) = (self.slots.len() - 1, self.config.layout.k());
        let (page, at) = (self.slots[token] / PAGE, (self.slots[token] % PAGE) as usize);
        let row = layers.iter().flat_map(|ids| &ids[token * k..]).copied();
        assert!(capturer.read(&[page], at, at + 2)?.to_vec().into_iter().eq(row));
        Ok(())
    }
}

fn time_twin(state: &State, layers: &[Vec<i32>]) -> Result {
    let (mut capturer, k) = (state.capturer()?, state.config.layout.k());
    let us = median_us(state.samples.min(21), || {
        let step = capturer.begin(&state.slots)?;
        for (layer, ids) in layers.iter().enumerate() {
            hook(Some(&mut capturer), layer, ids, k);
        }
        Ok(capturer.commit(step)?)
    });
    print(state.name, "cpu", "twin", us?);
    state.verify(&capturer, layers)
}

fn time_kernel(state: &State, layers: &[Vec<i32>]) -> Result {
    let (device, mut capturer) = (Device::open()?, state.capturer()?);
    let stream = stream_of(&device)?;
    let tensors = layers.iter().map(|ids| Ok(stream.clone_htod(ids)?));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = tensors.iter().map(|tensor| tensor.device_ptr(&stream).0).collect();
    // SAFETY: the tensors have this shape, and outlive the device capturer.
    let choices =
        unsafe { ChoicesView::from_raw(&addresses, state.slots.len(), capturer.layout().k()) };
    let mut on_device = DeviceCapturer::new(&device, &capturer)?;

    let whole = median_us(state.samples, || {
        let step = capturer.begin(&state.slots)?;
        on_device.start(&capturer, choices)?;
        Ok(on_device.commit(&mut capturer, step)?)
    });
    print(state.name, device.name(), "kernel, copy and host store", whole?);
    state.verify(&capturer, layers)?;

    let copied = median_us(state.samples, || {
        let step = capturer.begin(&state.slots)?;
        on_device.start(&capturer, choices)?;
        while !on_device.is_ready(step)? {}
        Ok(capturer.discard(step)?)
    });
    print(state.name, device.name(), "kernel and copy", copied?);

    // Indexer rows are too large to keep by slot.
    if capturer.layout().kind() == Kind::RoutedExperts {
        on_device.keep_on_device()?;
    }
    let _never_committed = capturer.begin(&state.slots)?;
    on_device.upload(&capturer, choices)?;
    // SAFETY: the graph is launched only after this upload.
    time_graph(state.name, &device, state.samples, || Ok(unsafe { on_device.enqueue() }?))
}

fn main() -> Result {
    let experts = Layout::routed_experts(58, 0..58, 8, 256)?;
    let indexer = Layout::indexer(61, 2048, 1 << 15)?;
    let mut states = vec![
        State::new("experts, 256 tokens", &experts, 256, 1 << 18, 301),
        State::new("experts, 8192 tokens", &experts, 8192, 1 << 18, 101),
        State::new("indexer, 256 tokens", &indexer, 256, 2048, 21),
    ];
    if has_flag("--cuda") && !has_flag("--once") {
        states.push(State::new("indexer, 8192 tokens", &indexer, 8192, 8192, 5));
    }
    for state in &states {
        let layers = state.layers();
        time_twin(state, &layers)?;
        if has_flag("--cuda") {
            time_kernel(state, &layers)?;
        }
    }
    Ok(())
}
