//! One engine of the fleet, on simulated time.

use std::time::Duration;

use anyhow::Result;
use batchloom_kv_events::{Encoder, Form};
use batchloom_runtime::{Bootstrap, Engine, Request, Settings, Stats, sim::SimWorker};

pub(crate) struct Worker {
    pub engine: Engine<SimWorker>,
    encoder: Encoder,
    /// Prompt tokens of the requests that it has not answered, which any router can count.
    pub open_tokens: u64,
}

impl Worker {
    pub(crate) fn start(settings: &Settings, form: Form) -> Result<Self> {
        let mut engine = Bootstrap::new(settings).start(|_, _| Ok(SimWorker::default()))?;
        engine.runtime_mut().start_events();
        Ok(Self { engine, encoder: Encoder::new(form, 0), open_tokens: 0 })
    }

    pub(crate) fn stats(&self) -> Stats {
        self.engine.runtime().stats()
    }

    /// A refusal shows in the runtime's statistics.
    pub(crate) fn submit(&mut self, request: Request, prompt_tokens: u64) {
        if self.engine.submit(request).is_ok() {
            self.open_tokens += prompt_tokens;
        }
    }

    /// What a `Publisher` would send now.
    pub(crate) fn payload(&mut self) -> Option<Vec<u8>> {
        self.encoder.encode(self.engine.runtime_mut().take_events())
    }

    /// Serves up to `time`. What a step did is not told before the time at which it ended.
    pub(crate) fn run_until(
        &mut self,
        time: Duration,
        mut send: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while self.engine.now() <= time {
            self.payload().map_or(Ok(()), |payload| send(&payload))?;
            while let Some(completion) = self.engine.runtime_mut().take_completion() {
                self.open_tokens -= u64::from(completion.prompt_tokens.0);
            }
            if self.engine.runtime().is_idle() {
                self.engine.worker_mut().sleep_until(time);
                break;
            }
            self.engine.step()?;
        }
        Ok(())
    }
}
