//! Prints replies in the order of their prompts, and the closing line.

use std::{io::Write, mem, time::Duration};

use anyhow::{Result, ensure};
use batchloom_engine::{Reply, Server, Tokenizer};
use batchloom_runtime::{Finish, RequestId, capturer::wire, prefix_cache::Token};
use serde_json::{Map, json};

struct Pending<'a> {
    decode: Box<dyn FnMut(Token) -> Result<String> + 'a>,
    unprinted: String,
    has_ended: bool,
}

/// Streams the earliest unfinished reply, and holds back the later ones until it has ended.
pub(crate) struct Printer<'a> {
    tokenizer: &'a Tokenizer,
    json: bool,
    replies: Vec<Pending<'a>>,
    printing: usize,
}

impl<'a> Printer<'a> {
    /// For the requests `0..count`.
    pub(crate) fn new(tokenizer: &'a Tokenizer, count: usize, json: bool) -> Self {
        let pending = |index: usize| Pending {
            decode: Box::new(tokenizer.stream()),
            unprinted: if json || count == 1 { String::new() } else { format!("[{}] ", index + 1) },
            has_ended: false,
        };
        Self { tokenizer, json, replies: (0..count).map(pending).collect(), printing: 0 }
    }

    pub(crate) fn token(&mut self, request: RequestId, token: Token) -> Result<()> {
        let pending = &mut self.replies[request.0 as usize];
        pending.unprinted += &(pending.decode)(token)?;
        Ok(())
    }

    pub(crate) fn reply(&mut self, reply: Reply) -> Result<()> {
        let (index, finish) = (reply.completion.id.0 as usize, reply.completion.finish);
        ensure!(finish.is_complete(), "prompt {} ended early: {finish:?}", index + 1);
        let pending = &mut self.replies[index];
        if self.json {
            pending.unprinted = response(self.tokenizer, reply)?;
        }
        pending.unprinted.push('\n');
        pending.has_ended = true;
        Ok(())
    }

    pub(crate) fn flush(&mut self, out: &mut impl Write) -> Result<()> {
        while let Some(pending) = self.replies.get_mut(self.printing) {
            out.write_all(mem::take(&mut pending.unprinted).as_bytes())?;
            if !pending.has_ended {
                break;
            }
            self.printing += 1;
        }
        Ok(out.flush()?)
    }
}

fn response(tokenizer: &Tokenizer, Reply { completion, top_logits }: Reply) -> Result<String> {
    let mut meta_info = json!({
        "finish_reason": {"type": if completion.finish == Finish::Stop { "stop" } else { "length" }},
        "prompt_tokens": completion.prompt_tokens.0,
        "completion_tokens": completion.output.len(),
        "cached_tokens": completion.hit_tokens.0,
        "retractions": completion.retractions,
        "top_logits": top_logits,
    });
    if let Some(rows) = completion.rows {
        meta_info["routed_experts"] = wire::encode_raw(&rows?).into();
    }
    if !completion.hidden.is_empty() {
        // The last token is never an input, so it has no state.
        let positions =
            completion.prompt_tokens.as_usize() + completion.output.len().saturating_sub(1);
        let taps = completion.hidden.iter().map(|(tap, values)| {
            (tap.to_string(), values.chunks(values.len() / positions).collect())
        });
        meta_info["hidden_states"] = taps.collect::<Map<_, _>>().into();
    }
    let text = tokenizer.decode(&completion.output)?;
    Ok(json!({"text": text, "output_ids": completion.output, "meta_info": meta_info}).to_string())
}

pub(crate) fn summary(server: &Server, elapsed: Duration) -> String {
    let (stats, counters) = (server.runtime().stats(), server.counters());
    let mut line = format!(
        "{} tokens in {:.2} s, {:.1} tokens/s; hit rate {:.1}%; control plane {:.3}% of the time",
        stats.output_tokens,
        elapsed.as_secs_f64(),
        stats.output_tokens as f64 / elapsed.as_secs_f64(),
        100.0 * stats.hit_tokens as f64 / stats.prompt_tokens as f64,
        100.0 * server.control_plane_time().div_duration_f64(elapsed),
    );
    if counters.slots_written > 0 {
        line += &format!("; {} expert slots rewritten", counters.slots_written);
    }
    line
}
