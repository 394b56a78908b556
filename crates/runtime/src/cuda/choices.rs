//! A forward pass's top-k choices in device memory: what the capture kernel reads.

use batchloom_capturer::StepError;
use bytemuck::cast_slice;

use super::{
    Device, Result,
    memory::{Buffer, Uploader},
};

/// One `[tokens, width]` matrix of `i32` for each stored layer, on the device: an engine's own, or
/// those of a [`DeviceChoices`].
#[derive(Debug, Clone, Copy)]
pub struct ChoicesView<'a> {
    pub(super) layers: &'a [u64],
    pub(super) tokens: usize,
    pub(super) width: usize,
    /// Where a [`DeviceChoices`] is written.
    pub(super) device: Option<&'a Device>,
}

impl<'a> ChoicesView<'a> {
    /// Borrows the matrices that an engine's routers or indexers write, in the order of
    /// [`Layout::stored_layers`](batchloom_capturer::Layout::stored_layers). They are never written.
    ///
    /// # Safety
    /// Each of `layers` must be a 4-byte aligned device pointer to `tokens * width` values, valid
    /// until the kernel has run. Writes to them must be ordered against the capturer's stream.
    pub unsafe fn from_raw(layers: &'a [u64], tokens: usize, width: usize) -> Self {
        Self { layers, tokens, width, device: None }
    }
}

impl<'a> From<&'a DeviceChoices> for ChoicesView<'a> {
    fn from(choices: &'a DeviceChoices) -> Self {
        let DeviceChoices { tokens, width, .. } = *choices;
        Self { layers: &choices.layers, tokens, width, device: Some(&choices.device) }
    }
}

/// A device copy of choices that were made on the host, as a simulated model's are.
#[derive(Debug)]
pub struct DeviceChoices {
    device: Device,
    uploader: Uploader,
    ids: Buffer,
    layers: Vec<u64>,
    tokens: usize,
    width: usize,
}

impl DeviceChoices {
    /// Holds no layers yet. It grows with what is written.
    pub fn new(device: &Device) -> Result<Self> {
        device.refuse_capture()?;
        Ok(Self {
            device: device.clone(),
            uploader: Uploader::default(),
            ids: Buffer::zeroed(device, 0)?,
            layers: Vec::new(),
            tokens: 0,
            width: 0,
        })
    }

    /// Queues one copy of `ids`, which is `[layers, tokens, width]`, in place of the last.
    pub fn write(&mut self, ids: &[i32], [layers, tokens, width]: [usize; 3]) -> Result<()> {
        let (len, needed) = (ids.len(), layers.saturating_mul(tokens).saturating_mul(width));
        if len != needed {
            return Err(StepError::BadLength { what: "the array of choices", len, needed }.into());
        }
        self.device.refuse_capture()?;
        self.layers.clear();
        self.ids.grow(&self.device, size_of_val(ids))?;
        self.uploader.copy(&self.device, &[cast_slice(ids)], &self.ids)?;
        let address = |layer| self.ids.address + (layer * (size_of_val(ids) / layers)) as u64;
        self.layers.extend((0..layers).map(address));
        (self.tokens, self.width) = (tokens, width);
        Ok(())
    }
}
