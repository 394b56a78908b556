//! The workload that runs without a trace: seeded multi-turn chats on a few system prompts.

use std::{ops::Range, time::Duration};

use batchloom_pool_alloc::{PageSize, TokenCount};

use super::{TracePrompt, TraceRequest};

const CHATS: u64 = 640;
const CHATS_PER_TREND: u64 = 160;
const CHAT_GAP_MILLIS: u64 = 500;
const BLOCK: PageSize = PageSize::new(64).unwrap();
const SYSTEM_PROMPT_BLOCKS: [u32; 6] = [12, 32, 8, 20, 48, 4];

/// Knuth's 64-bit linear congruential generator, so that no dependency can change the workload.
struct Dice(u64);

impl Dice {
    fn roll(&mut self, range: Range<u32>) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        range.start + (((self.0 >> 32) * u64::from(range.end - range.start)) >> 32) as u32
    }
}

pub(super) fn chats() -> Vec<TraceRequest> {
    let mut dice = Dice(2024);
    let mut used = 0;
    let mut new_blocks = |count: u32| {
        used += count;
        used - count..used
    };
    let system_prompts = SYSTEM_PROMPT_BLOCKS.map(&mut new_blocks);

    let mut requests = Vec::new();
    for chat in 0..CHATS {
        let mut millis = chat * CHAT_GAP_MILLIS + u64::from(dice.roll(0..2000));
        // The lesser of two rolls favours the first system prompts, and the first moves on with time.
        let choices = 0..system_prompts.len() as u32;
        let system = dice.roll(choices.clone()).min(dice.roll(choices));
        let system = (system as usize + (chat / CHATS_PER_TREND) as usize) % system_prompts.len();
        let mut history: Vec<u32> = system_prompts[system].clone().collect();
        for _turn in 0..dice.roll(1..8) {
            let pastes_a_document = dice.roll(0..5) == 0;
            history.extend(new_blocks(dice.roll(if pastes_a_document { 40..120 } else { 1..16 })));
            let len = TokenCount(history.len() as u32 * BLOCK.get() - dice.roll(0..BLOCK.get()));
            let output_len = dice.roll(40..700);
            requests.push(TraceRequest {
                arrival: Duration::from_millis(millis),
                prompt: TracePrompt::from_blocks(history.as_slice().into(), BLOCK, len),
                output_len,
                ..TraceRequest::default()
            });
            // The next turn quotes the answer, once it has been streamed and read.
            history.extend(new_blocks(output_len.div_ceil(BLOCK.get())));
            millis += u64::from(output_len * 20 + dice.roll(2_000..30_000));
        }
    }

    requests.sort_by_key(|request| request.arrival);
    let start = requests[0].arrival;
    for (index, request) in requests.iter_mut().enumerate() {
        request.line = index + 1;
        request.arrival -= start;
    }
    requests
}
