//! The prefix cache inside an engine's own scheduler: a round-robin loop over its own request type.

use std::{collections::VecDeque, error::Error};

use batchloom_pool_alloc::{PageCount, PageSize, TokenCount};
use batchloom_prefix_cache::{
    Eviction, Key, KvManager, Layout, Pools, RadixCache, Sequence, SequenceError, Token,
};

const PAGE: usize = 4;
const PAGES: usize = 12;
const REPLY_TOKENS: usize = 6;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Chat {
    tokens: Vec<Token>,
    tokens_left: usize,
    /// All that the cache adds to the engine's request.
    sequence: Sequence,
}

/// Stands in for the model. It stores each new token in its slot, and sums the context from there.
fn forward(memory: &mut [Token], chat: &Chat) -> Token {
    let pages: Vec<_> = chat.sequence.view().pages().collect();
    let slot = |position: usize| pages[position / PAGE].as_usize() * PAGE + position % PAGE;
    for position in chat.sequence.committed().as_usize()..chat.tokens.len() {
        memory[slot(position)] = chat.tokens[position];
    }
    (0..chat.tokens.len()).map(|position| memory[slot(position)]).sum::<Token>() % 1000
}

/// Returns each prompt with its reply, and the tokens that the cache supplied.
fn serve(prompts: Vec<Vec<Token>>) -> Result<(Vec<Vec<Token>>, TokenCount)> {
    let layout = Layout::new(PageSize::new(PAGE as u32).ok_or("a page cannot be empty")?);
    let cache = RadixCache::new(layout, Eviction::default().policy());
    let mut kv = KvManager::new(Pools::new(PageCount(PAGES as u32)), Box::new(cache));
    // Page 0 is padding, so there is one page more than the pool hands out.
    let mut memory = vec![0; (PAGES + 1) * PAGE];
    let mut waiting: VecDeque<_> = (0..).zip(prompts).collect();
    let (mut running, mut finished, mut hits) = (VecDeque::new(), Vec::new(), TokenCount(0));

    while !waiting.is_empty() || !running.is_empty() {
        if let Some((id, tokens)) = waiting.pop_front() {
            let mut sequence = kv.match_prefix(id, Key::new(&tokens));
            // This scheduler reserves the whole reply at once, so it never has to retract.
            let len = TokenCount::of(&tokens) + TokenCount(REPLY_TOKENS as u32 - 1);
            match kv.reserve(&mut sequence, len) {
                Ok(_) => {
                    hits += sequence.committed();
                    running.push_front(Chat { tokens, tokens_left: REPLY_TOKENS, sequence });
                }
                Err(SequenceError::Exhausted(_)) if !running.is_empty() => {
                    kv.release(sequence)?;
                    waiting.push_front((id, tokens));
                }
                Err(error) => return Err(error.into()),
            }
        }
        let Some(mut chat) = running.pop_front() else { continue };
        let next = forward(&mut memory, &chat);
        kv.commit(&mut chat.sequence, Key::new(&chat.tokens), TokenCount::of(&chat.tokens))?;
        chat.tokens.push(next);
        chat.tokens_left -= 1;
        if chat.tokens_left > 0 {
            running.push_back(chat);
        } else {
            kv.release(chat.sequence)?;
            finished.push(chat.tokens);
        }
    }
    Ok((finished, hits))
}

/// Eight chats that share a system prompt of four pages. They do not all fit at once.
fn prompts() -> Vec<Vec<Token>> {
    (0..8).map(|chat| (1..=16).chain([100 + chat, 200 + chat]).collect()).collect()
}

fn main() -> Result<()> {
    let (chats, hits) = serve(prompts())?;
    println!("{} chats finished, and {hits} prompt tokens came from the cache", chats.len());
    Ok(())
}

#[test]
fn later_chats_hit_and_every_reply_follows_from_its_own_prompt() {
    let mut expected = prompts();
    for tokens in &mut expected {
        (0..REPLY_TOKENS).for_each(|_| tokens.push(tokens.iter().sum::<Token>() % 1000));
    }
    let (mut chats, hits) = serve(prompts()).unwrap();
    chats.sort();
    assert_eq!((chats, hits), (expected, TokenCount(7 * 16)));
}
