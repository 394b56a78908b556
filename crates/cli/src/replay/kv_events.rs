//! `--kv-events`. Without the feature, the flags are still there, to say how to get it.

use batchloom_kv_events::{Endpoint, Form};

pub(super) use self::publishing::Events;
use super::args::one_of;

const FORMS: [(&str, Form); 2] = [("map", Form::Map), ("array", Form::Array)];

#[derive(Debug, clap::Args)]
#[group(id = "events")]
#[command(next_help_heading = "KV events (in a build with `--features kv-events`)")]
pub(crate) struct Args {
    /// Publish the cache's changes over ZMQ: PORT on loopback, tcp://HOST:PORT or ipc://PATH
    #[arg(long, value_name = "ENDPOINT")]
    kv_events: Option<Endpoint>,
    /// Answer subscribers that have seen a gap here, by vLLM's replay protocol
    #[arg(long, value_name = "ENDPOINT", requires = "kv_events")]
    kv_events_replay: Option<Endpoint>,
    /// Events as maps (vLLM, SGLang 1.0) or arrays (SGLang 0.5) [default: map]
    #[arg(long, value_name = "FORM", requires = "kv_events", value_parser = one_of(FORMS))]
    kv_events_form: Option<Form>,
    /// The first frame of each message [default: empty]
    #[arg(long, value_name = "TOPIC", requires = "kv_events")]
    kv_events_topic: Option<String>,
}

#[cfg(feature = "kv-events")]
mod publishing {
    use anyhow::Result;
    use batchloom_kv_events::{Config, Publisher};
    use batchloom_prefix_cache::Event;
    use batchloom_runtime::Runtime;

    #[derive(Debug)]
    pub(crate) struct Events(Publisher);

    impl Events {
        pub(crate) fn start(args: &super::Args, rank: u32) -> Result<Option<Self>> {
            let Some(endpoint) = args.kv_events.clone() else { return Ok(None) };
            let publisher = Publisher::bind(&Config {
                replay_endpoint: args.kv_events_replay.clone(),
                topic: args.kv_events_topic.clone().unwrap_or_default(),
                form: args.kv_events_form.unwrap_or_default(),
                rank,
                ..Config::new(endpoint)
            })?;
            crate::output::note(format_args!("publishing KV events on {}", publisher.endpoint()));
            if let Some(endpoint) = publisher.replay_endpoint() {
                crate::output::note(format_args!("answering requests for a replay on {endpoint}"));
            }
            Ok(Some(Self(publisher)))
        }

        pub(crate) fn publish(&mut self, runtime: &mut Runtime) {
            self.0.publish(|from_scratch| take(runtime, from_scratch));
        }

        pub(crate) fn close(self, runtime: &mut Runtime) -> Result<()> {
            tracing::debug!("the queue of KV events was full {} times", self.0.overflows());
            Ok(self.0.close(|from_scratch| take(runtime, from_scratch))?)
        }
    }

    fn take(runtime: &mut Runtime, from_scratch: bool) -> Vec<Event> {
        if from_scratch {
            runtime.start_events();
        }
        runtime.take_events()
    }
}

#[cfg(not(feature = "kv-events"))]
mod publishing {
    use anyhow::{Result, ensure};
    use batchloom_runtime::Runtime;

    #[derive(Debug)]
    pub(crate) enum Events {}

    impl Events {
        pub(crate) fn start(args: &super::Args, _: u32) -> Result<Option<Self>> {
            ensure!(
                args.kv_events.is_none(),
                "--kv-events needs ZMQ, which this build lacks: build with `--features kv-events`"
            );
            Ok(None)
        }

        pub(crate) fn publish(&mut self, _: &mut Runtime) {
            match *self {}
        }

        pub(crate) fn close(self, _: &mut Runtime) -> Result<()> {
            match self {}
        }
    }
}
