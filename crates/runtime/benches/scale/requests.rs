//! The scheduler under a steady turnover of requests, with a full pool and the default checks.

use std::{fmt, time::Duration};

use batchloom_kv_events::{Encoder, Form};
use batchloom_runtime::{
    Batch, LazyPrompt, Plan, Prompt, Request, RequestId, Runtime, Settings, StepOutput,
    pool_alloc::TokenCount,
};

use crate::{Case, Result, Times, random, timed};

/// Enough for eight audits, of which one also checks the shape of the tree.
const MEASURED_STEPS: usize = 8000;
const SYSTEM_PROMPTS: u32 = 16;

#[derive(Clone, Copy)]
pub(crate) struct Load {
    running: u32,
    pool_mi: u32,
    /// The mean. Its first quarter is a shared system prompt.
    prompt: u32,
    page_size: u32,
    waiting: u32,
    events: bool,
}

const LARGE: Load =
    Load { running: 4096, pool_mi: 100, prompt: 2048, page_size: 64, waiting: 0, events: false };

pub(crate) const CASES: [Load; 9] = [
    Load { running: 256, pool_mi: 1, ..LARGE },
    Load { running: 256, ..LARGE },
    Load { running: 1024, ..LARGE },
    Load { pool_mi: 16, ..LARGE },
    LARGE,
    Load { prompt: 16384, ..LARGE },
    Load { waiting: 100_000, ..LARGE },
    Load { page_size: 1, ..LARGE },
    Load { events: true, ..LARGE },
];

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { running, pool_mi, prompt, page_size, waiting, events } = self;
        write!(f, "[{running} running, pool {pool_mi}M, prompts {prompt}, page {page_size}, ")?;
        write!(f, "{waiting} waiting, events {}]", if *events { "on" } else { "off" })
    }
}

#[derive(Debug)]
struct Generated {
    id: u32,
    shared: u32,
    len: u32,
}

impl LazyPrompt for Generated {
    fn token_count(&self) -> TokenCount {
        TokenCount(self.len)
    }

    fn write(&self, into: &mut Vec<u32>) {
        let start = into.len();
        into.resize(start + self.shared as usize, self.id % SYSTEM_PROMPTS);
        into.resize(start + self.len as usize, SYSTEM_PROMPTS + self.id);
    }
}

#[derive(Default)]
struct Figures {
    decode: Times,
    prefill: Times,
    audited: Times,
    encode: Times,
    decoded: u64,
}

struct Driver {
    load: Load,
    runtime: Runtime,
    batch: Batch,
    output: StepOutput,
    encoder: Encoder,
    state: u64,
    submitted: u32,
    open: u32,
}

impl Driver {
    /// Replaces the requests that have ended, then plans and commits one step.
    fn step(&mut self, most_output: u32, figures: &mut Figures) -> Result<()> {
        let Self { load, runtime, batch, output, state, .. } = self;
        let audits = runtime.stats().audits;
        let (plan, planning) = timed(|| -> Result<_> {
            while runtime.take_completion().is_some() {
                self.open -= 1;
            }
            while self.open < load.running + load.waiting {
                let len = load.prompt / 2 + random(state, load.prompt);
                let prompt = Generated { id: self.submitted, shared: load.prompt / 4, len };
                let (id, prompt) = (RequestId(prompt.id.into()), Prompt::Lazy(Box::new(prompt)));
                let request = Request::new(id, prompt, 1 + random(state, most_output));
                runtime.submit(request, Duration::ZERO)?;
                (self.submitted, self.open) = (self.submitted + 1, self.open + 1);
            }
            Ok(runtime.plan(batch, Duration::ZERO)?)
        });
        if plan? != Plan::Step {
            return Err("the runtime has stalled".into());
        }
        output.clear();
        batch.entries().iter().for_each(|it| output.push(&[7][..it.samples().into()]));
        let (events, committing) =
            timed(|| runtime.commit(output, Duration::ZERO).map(|()| runtime.take_events()));
        let events = events?;
        figures.encode.0.push(timed(|| self.encoder.encode(events)).1);

        let times = if runtime.stats().audits > audits {
            &mut figures.audited
        } else if batch.is_decode() {
            figures.decoded += batch.entries().len() as u64;
            &mut figures.decode
        } else {
            &mut figures.prefill
        };
        times.0.push(planning + committing);
        Ok(())
    }
}

impl Case for Load {
    fn run(&self) -> Result<()> {
        let capacity = self.pool_mi << 20;
        let mut runtime = Runtime::new(&Settings {
            page_size: self.page_size,
            capacity: Some(capacity),
            max_running: self.running,
            context_len: Some(1 << 15),
            ..Settings::default()
        })?;
        if self.events {
            runtime.start_events();
        }
        let mut driver = Driver {
            load: Load { waiting: 0, ..*self },
            runtime,
            batch: Batch::default(),
            output: StepOutput::default(),
            encoder: Encoder::new(Form::Map, 0),
            state: 1,
            submitted: 0,
            open: 0,
        };
        // Short replies fill the cache quickly. Then long ones take their place.
        while driver.runtime.stats().prefill_tokens < u64::from(capacity) {
            driver.step(1, &mut Figures::default())?;
        }
        driver.load = *self;
        let mut figures = Figures::default();
        while figures.decode.0.len() < 1000 {
            driver.step(1000, &mut figures)?;
        }
        figures = Figures::default();
        (0..MEASURED_STEPS).try_for_each(|_| driver.step(1000, &mut figures))?;

        let Figures { decode, prefill, audited, encode, decoded } = figures;
        println!("  decode step   {decode}, of {} requests", decoded / decode.0.len() as u64);
        println!("  prefill step  {prefill}\n  audited step  {audited}");
        println!("  any step      {:.1?}", Times([decode.0, prefill.0, audited.0].concat()).mean());
        if self.events {
            let (snapshot, time) = timed(|| driver.encoder.snapshot().len());
            println!(
                "  encoding      {encode}\n  snapshot      {time:.1?}, {} MiB",
                snapshot >> 20
            );
            println!("  new listing   {:.1?}", timed(|| driver.runtime.start_events()).1);
        }
        Ok(())
    }
}
