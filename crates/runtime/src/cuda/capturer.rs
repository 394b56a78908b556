//! Runs `capture.cu`, and hands its rows to a [`Capturer`]. The structs here mirror the ones there.

use batchloom_capturer::{Capturer, Config, Kind, StepError, StepId};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_read_unaligned};
use cudarc::driver::CudaEvent;

use super::{
    ChoicesView, CudaError, Device, Result,
    kernel::{BLOCK_THREADS, Kernel},
    memory::{Buffer, Pinned, Uploader},
    narrow,
};

const PTX: &str = include_str!("../../kernels/capture.ptx");
const PIECE_VALUES: usize = 4;
const PADDING: u32 = u32::MAX;
/// The layers that one block takes of a short row. Their counters fit in its shared memory.
const GROUP_LAYERS: usize = 8;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Status {
    bad_low: u64,
    bad_high: u64,
    launches: u64,
    unused: u64,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Token {
    place: u32,
    slot: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    layers: u64,
    tokens: u64,
    status: u64,
    load: u64,
    rows: u64,
    store: u64,
    token_count: u32,
    width: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    header: u64,
    layers: u32,
    k: u32,
    value_bytes: u32,
    limit: u32,
    min_value: i32,
    group_pieces: u32,
}

/// Where one step in flight leaves its [`Status`], then its load, then its rows.
#[derive(Debug)]
struct Outbox {
    /// Dropped first: that waits for the second stream, which may still be reading `device`.
    host: Pinned,
    device: Buffer,
    /// The step whose output this is, until it is committed.
    step: Option<StepId>,
    tokens: usize,
    used_bytes: usize,
}

/// Captures top-k choices that are in device memory, without making the host wait.
///
/// One launch narrows every layer's choices, scatters them into rows and counts expert load. A
/// second stream copies the rows out while the first goes on to the next step.
///
/// ```no_run
/// use batchloom_capturer::{Capturer, Config, Layout};
/// use batchloom_runtime::cuda::{ChoicesView, Device, DeviceCapturer};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (slots, router_outputs) = ([64, 65], [0; 58]);
/// let layout = Layout::routed_experts(61, 3..61, 8, 256)?;
/// let mut capturer = Capturer::new(Config::new(layout, 1 << 20, 64, 8192))?.ok_or("off")?;
/// let mut on_device = DeviceCapturer::new(&Device::open()?, &capturer)?;
///
/// let step = capturer.begin(&slots)?;
/// // SAFETY: the forward pass, queued on the same stream, fills these 58 matrices.
/// let choices = unsafe { ChoicesView::from_raw(&router_outputs, slots.len(), 8) };
/// on_device.start(&capturer, choices)?;
/// // With the step's result, in place of `Capturer::commit`:
/// on_device.commit(&mut capturer, step)?;
/// # Ok(())
/// # }
/// ```
///
/// For a graph, capture [`enqueue`](Self::enqueue) after the model's last layer. Each step is then
/// [`upload`](Self::upload), the graph's launch, and [`watch`](Self::watch).
#[derive(Debug)]
pub struct DeviceCapturer {
    device: Device,
    copies: Device,
    config: Config,
    kernel: Kernel<Args>,
    args: Args,
    kernel_ran: CudaEvent,
    uploader: Uploader,
    /// The [`Header`], the layers' addresses and the tokens. A graph holds this address.
    inbox: Buffer,
    outboxes: Vec<Outbox>,
    /// The outbox that the header names, until it is watched.
    unwatched: Option<usize>,
    load_bytes: usize,
    store: Option<Buffer>,
    layers: Vec<u64>,
    tokens: Vec<Token>,
}

impl DeviceCapturer {
    /// Loads the kernel for `capturer`'s layout. The largest step's rows are allocated once for
    /// each step in flight, both on the device and in pinned host memory.
    pub fn new(device: &Device, capturer: &Capturer) -> Result<Self> {
        device.refuse_capture()?;
        let (config, layout) = (capturer.config(), capturer.layout());
        let (layers, k) = (layout.stored_layers().len(), layout.k());
        let max_tokens = config.max_step_tokens as usize;
        // A step's counters are 32 bits wide, and so is the kernel's arithmetic within a row.
        narrow("choices of a layer in a step", max_tokens as u64 * k as u64)?;
        narrow("choices of a token", layers as u64 * k as u64)?;

        let inbox_bytes =
            size_of::<Header>() + layers * size_of::<u64>() + max_tokens * size_of::<Token>();
        let inbox = Buffer::zeroed(device, inbox_bytes)?;
        let group_pieces = k.div_ceil(PIECE_VALUES) * layers.min(GROUP_LAYERS);
        let args = Args {
            header: inbox.address,
            layers: layers as u32,
            k: k as u32,
            value_bytes: layout.dtype().bytes() as u32,
            limit: layout.limit(),
            min_value: -i32::from(layout.kind() == Kind::Indexer),
            group_pieces: (group_pieces.next_power_of_two() as u32).min(BLOCK_THREADS),
        };

        let copies = device.with_new_stream()?;
        let load_bytes = capturer.load().len() * size_of::<u32>();
        let outbox_bytes = rows_start(load_bytes) + max_tokens * layout.row_bytes();
        let outbox = |_| {
            Ok(Outbox {
                host: Pinned::new(&copies, outbox_bytes, 0)?,
                device: Buffer::zeroed(device, outbox_bytes)?,
                step: None,
                tokens: 0,
                used_bytes: 0,
            })
        };
        let [kernel] = Kernel::load(device, PTX, ["capture_step"])?;
        Ok(Self {
            device: device.clone(),
            outboxes: (0..config.steps_in_flight).map(outbox).collect::<Result<_>>()?,
            copies,
            config: config.clone(),
            kernel,
            args,
            kernel_ran: device.stream.context().new_event(None)?,
            uploader: Uploader::default(),
            inbox,
            unwatched: None,
            load_bytes,
            store: None,
            layers: Vec::new(),
            tokens: Vec::new(),
        })
    }

    /// From the next step on, the same launch also scatters rows by KV slot into a device array of
    /// `[slots, row bytes]`, for a reader on this GPU. Returns its address, which never changes.
    ///
    /// The array does not record which rows are valid: [`Capturer::first_missing`] tells that.
    pub fn keep_on_device(&mut self) -> Result<u64> {
        if let Some(store) = &self.store {
            return Ok(store.address);
        }
        self.device.refuse_capture()?;
        let bytes = self.config.slots as usize * self.config.layout.row_bytes();
        Ok(self.store.insert(Buffer::zeroed(&self.device, bytes)?).address)
    }

    /// Queues the capture of `capturer`'s newest step, after the work that is queued so far.
    pub fn start<'c>(
        &mut self,
        capturer: &Capturer,
        choices: impl Into<ChoicesView<'c>>,
    ) -> Result<()> {
        self.upload(capturer, choices)?;
        // SAFETY: `upload` refuses to be captured, so this runs once, while the view is borrowed.
        unsafe { self.enqueue() }?;
        self.watch()
    }

    /// Queues a copy of the newest step's slots and of the addresses of `choices`. Not for a graph.
    pub fn upload<'c>(
        &mut self,
        capturer: &Capturer,
        choices: impl Into<ChoicesView<'c>>,
    ) -> Result<()> {
        let ChoicesView { layers, tokens, width, device } = choices.into();
        self.check_capturer(capturer)?;
        if device.is_some_and(|device| device.stream != self.device.stream) {
            return Err(CudaError::OtherStream);
        }
        let step = capturer.describe_step([layers.len(), tokens, width])?;
        if self.unwatched.is_some() {
            // That step was given up half-way. Watching it clears its outbox.
            self.watch()?;
        }

        let skipped_bytes = (step.first_token * width * size_of::<i32>()) as u64;
        self.layers.clear();
        self.layers.extend(layers.iter().map(|address| address + skipped_bytes));
        let mut rows = 0;
        self.tokens.clear();
        self.tokens.extend(step.slots.iter().map(|&slot| {
            let is_padding = slot < self.config.page_tokens;
            rows += u32::from(!is_padding);
            Token { place: if is_padding { PADDING } else { rows - 1 }, slot }
        }));

        // The step's own outbox, else a free one, else the oldest. The capturer bounds the steps
        // in flight, so that one's step was discarded.
        let rank = |&at: &usize| (self.outboxes[at].step != Some(step.id), self.outboxes[at].step);
        let at = (0..self.outboxes.len()).min_by_key(rank).ok_or(StepError::NoStep)?;
        let outbox = &mut self.outboxes[at];
        if outbox.step.is_some() {
            outbox.host.order_before(&self.device)?;
        }
        let (status, rows_start) = (outbox.device.address, rows_start(self.load_bytes));
        let layers = self.inbox.address + size_of::<Header>() as u64;
        let header = Header {
            layers,
            tokens: layers + size_of_val(&self.layers[..]) as u64,
            status,
            load: if self.load_bytes == 0 { 0 } else { status + size_of::<Status>() as u64 },
            rows: status + rows_start as u64,
            store: self.store.as_ref().map_or(0, |store| store.address),
            token_count: step.slots.len() as u32,
            width: width as u32,
        };
        let parts = [bytes_of(&header), cast_slice(&self.layers), cast_slice(&self.tokens)];
        self.uploader.copy(&self.device, &parts, &self.inbox)?;
        outbox.step = Some(step.id);
        outbox.tokens = step.slots.len();
        outbox.used_bytes = rows_start + rows as usize * self.config.layout.row_bytes();
        self.unwatched = Some(at);
        Ok(())
    }

    /// Queues the kernel for the last upload. A graph may capture this, and then serves steps of
    /// any size.
    ///
    /// # Safety
    /// The kernel must run on this device's stream while this capturer lives: either before the
    /// first [`upload`](Self::upload), when it does nothing, or between an upload and its
    /// [`watch`](Self::watch), while the uploaded choices are valid.
    pub unsafe fn enqueue(&mut self) -> Result<()> {
        // SAFETY: the header is all zeros or describes live buffers; the caller vouches for the
        // choices.
        unsafe { self.kernel.launch(&self.args, u32::MAX) }
    }

    /// Queues the copy of the uploaded step's rows. Call it after the graph's launch.
    pub fn watch(&mut self) -> Result<()> {
        self.device.refuse_capture()?;
        let outbox = &mut self.outboxes[self.unwatched.ok_or(StepError::NoStep)?];
        self.kernel_ran.record(&self.device.stream)?;
        self.copies.stream.wait(&self.kernel_ran)?;
        // SAFETY: `release` follows, and `commit` reads nothing that is unwatched.
        unsafe { outbox.host.download(&outbox.device, outbox.used_bytes) }?;
        // Clearing here leaves the first stream nothing but the kernel.
        outbox.device.clear_start(&self.copies, rows_start(self.load_bytes))?;
        outbox.host.release()?;
        self.unwatched = None;
        Ok(())
    }

    /// Whether [`commit`](Self::commit) would return without waiting.
    pub fn is_ready(&self, step: StepId) -> Result<bool> {
        self.device.refuse_capture()?;
        self.watched(step).map_or(Ok(true), |at| self.outboxes[at].host.is_ready())
    }

    /// Commits the oldest step with the device's rows and load, once their copy has ended.
    ///
    /// As with [`Capturer::commit`], a step with an invalid choice is over and has no rows. So is
    /// one whose kernel did not run exactly once.
    pub fn commit(&mut self, capturer: &mut Capturer, step: StepId) -> Result<()> {
        self.check_capturer(capturer)?;
        let Some(at) = self.watched(step) else {
            capturer.discard(step)?;
            return Err(CudaError::Launches(0));
        };
        let outbox = &mut self.outboxes[at];
        let output = &outbox.host.wait()?[..outbox.used_bytes];
        let (status, load) = output.split_at(size_of::<Status>());
        let status: Status = pod_read_unaligned(status);
        let outcome = match status.check(&self.config, outbox.tokens) {
            Ok(()) => {
                let rows = &output[rows_start(self.load_bytes)..];
                Ok(capturer.commit_counted(step, rows, cast_slice(&load[..self.load_bytes]))?)
            }
            Err(error) => capturer.discard(step).map(|()| Err(error))?,
        };
        outbox.step = None;
        outcome
    }

    fn watched(&self, step: StepId) -> Option<usize> {
        let at = self.outboxes.iter().position(|outbox| outbox.step == Some(step));
        at.filter(|&at| self.unwatched != Some(at))
    }

    fn check_capturer(&self, capturer: &Capturer) -> Result<()> {
        if *capturer.config() != self.config {
            return Err(CudaError::OtherCapturer);
        }
        self.device.refuse_capture()
    }
}

/// Rows start on a sector of device memory, so that whole pieces are aligned.
fn rows_start(load_bytes: usize) -> usize {
    (size_of::<Status>() + load_bytes).next_multiple_of(32)
}

impl Status {
    fn check(self, config: &Config, tokens: usize) -> Result<()> {
        if self.launches != 1 {
            return Err(CudaError::Launches(self.launches));
        }
        if self.bad_low == 0 {
            return Ok(());
        }
        let layout = &config.layout;
        let cell = (!self.bad_low >> 16) as usize / layout.k();
        Err(CudaError::Step(StepError::BadValue {
            token: cell % tokens,
            layer: layout.stored_layers()[cell / tokens],
            value: (self.bad_high << 16 | self.bad_low & 0xFFFF) as i32,
            limit: layout.limit(),
        }))
    }
}
