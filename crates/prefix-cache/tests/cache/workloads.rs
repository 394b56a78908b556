//! Seeded streams of prompts with unlike patterns of reuse. Benchmarks use them too.

use std::collections::BTreeMap;

use batchloom_prefix_cache::Token;

/// Pieces of text, each a number and a length. Different numbers differ from the first token on.
pub(crate) type Prompt = Vec<(u32, u32)>;
pub(crate) type Workload = fn(&mut Author, usize) -> Vec<Prompt>;

pub(crate) const ALL: [(&str, Workload); 18] = [
    ("chats", chats),
    ("agent loops", agent_loops),
    ("shared documents", shared_documents),
    ("documents in turn", documents_in_turn),
    ("hot set and scans", hot_set_and_scans),
    ("cycle", cycle),
    ("shifting popularity", shifting_popularity),
    ("uniform", uniform),
    ("recency only", recency_only),
    ("twice, then never", twice_then_never),
    ("short prompts", short_prompts),
    ("timestamped", timestamped),
    ("branching search", branching_search),
    ("retrieval", retrieval),
    ("edited files", edited_files),
    ("evaluation runs", evaluation_runs),
    ("phases", phases),
    ("mixture", mixture),
];

pub(crate) fn named(name: &str) -> Workload {
    ALL.into_iter().find(|workload| workload.0 == name).expect("a name from `ALL`").1
}

pub(crate) fn write(prompt: &Prompt, tokens: &mut Vec<Token>) {
    tokens.clear();
    for &(piece, len) in prompt {
        let first = piece.wrapping_mul(0x9E37_79B1);
        tokens.extend((0..len).map(|offset| first ^ offset));
    }
}

/// The source of random numbers and of new text.
#[derive(Debug)]
pub(crate) struct Author {
    state: u64,
    pieces: u32,
    /// Divides every length, for quick tests on small caches.
    shrink: u32,
}

impl Author {
    pub(crate) fn new(seed: u64, shrink: u32) -> Self {
        Self { state: seed, pieces: 0, shrink }
    }

    /// Uniform in `0.0..1.0`.
    fn unit(&mut self) -> f64 {
        self.state = self.state.wrapping_mul(0xD134_2543_DE82_EF95).wrapping_add(0x9E37_79B9);
        (self.state >> 11) as f64 / (1u64 << 53) as f64
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.unit() * bound as f64) as usize
    }

    /// Each doubling between the two ends is equally likely.
    fn spread(&mut self, low: u32, high: u32) -> u32 {
        (f64::from(low) * (f64::from(high) / f64::from(low)).powf(self.unit())) as u32
    }

    /// Zipf's law, roughly.
    fn popular<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.spread(4, items.len() as u32 + 4) as usize - 4].clone()
    }

    fn text(&mut self, low: u32, high: u32) -> (u32, u32) {
        self.pieces += 1;
        (self.pieces, self.spread(low, high).div_ceil(self.shrink))
    }

    fn texts(&mut self, count: usize, low: u32, high: u32) -> Vec<(u32, u32)> {
        (0..count).map(|_| self.text(low, high)).collect()
    }

    fn question(&mut self, document: (u32, u32)) -> Prompt {
        vec![document, self.text(30, 600)]
    }
}

/// Starts groups of prompts until there are `count`. Each prompt comes with its delay, in prompts.
fn groups(count: usize, mut group: impl FnMut() -> Vec<(u32, Prompt)>) -> Vec<Prompt> {
    let mut timeline = BTreeMap::new();
    while timeline.len() < count {
        let mut at = timeline.len();
        for (delay, prompt) in group() {
            at += delay as usize;
            timeline.insert((at, timeline.len()), prompt);
        }
    }
    timeline.into_values().take(count).collect()
}

/// People who have come back before are likelier to come back again.
fn chats(author: &mut Author, count: usize) -> Vec<Prompt> {
    let system_prompts = author.texts(20, 200, 2000);
    groups(count, || {
        let (mut prompt, mut turns) = (vec![author.popular(&system_prompts)], Vec::new());
        let stays = author.unit().powi(2) * 0.9;
        prompt.push(author.text(200, 30_000));
        while turns.is_empty() || (author.unit() < stays && turns.len() < 40) {
            prompt.push(author.text(100, 2000));
            turns.push((author.spread(60, 1500), prompt.clone()));
        }
        turns
    })
}

/// Contexts grow by tool results in quick succession, are sometimes summarised, and end for good.
fn agent_loops(author: &mut Author, count: usize) -> Vec<Prompt> {
    let tools = author.texts(4, 3000, 12_000);
    groups(count, || {
        let mut prompt = vec![author.popular(&tools)];
        let steps = (0..author.spread(5, 50)).map(|_| {
            if prompt.len() > 24 {
                prompt.truncate(2);
            }
            prompt.push(author.text(100, 6000));
            let slow_tool = author.below(10) == 0;
            (
                if slow_tool { author.spread(100, 2000) } else { author.spread(5, 100) },
                prompt.clone(),
            )
        });
        steps.collect()
    })
}

fn shared_documents(author: &mut Author, count: usize) -> Vec<Prompt> {
    let documents = author.texts(5000, 2000, 40_000);
    let ask = |_| {
        let document = author.popular(&documents);
        author.question(document)
    };
    (0..count).map(ask).collect()
}

/// Each document gets a few questions, so one that has had many is about to go cold.
fn documents_in_turn(author: &mut Author, count: usize) -> Vec<Prompt> {
    groups(count, || {
        let document = author.text(5000, 50_000);
        let questions = 0..4 + author.below(5);
        questions.map(|_| (author.spread(10, 1000), author.question(document))).collect()
    })
}

fn hot_set_and_scans(author: &mut Author, count: usize) -> Vec<Prompt> {
    let hot = author.texts(100, 2000, 16_000);
    let ask = |index| {
        let scanning = index / 500 % 3 == 2 && author.below(8) > 0;
        let document = if scanning { author.text(4000, 60_000) } else { hot[author.below(100)] };
        author.question(document)
    };
    (0..count).map(ask).collect()
}

fn cycle(author: &mut Author, count: usize) -> Vec<Prompt> {
    let documents = author.texts(250, 2000, 16_000);
    (0..count).map(|index| author.question(documents[index % documents.len()])).collect()
}

/// The favourites change all at once, ten times.
fn shifting_popularity(author: &mut Author, count: usize) -> Vec<Prompt> {
    (0..10).flat_map(|_| shared_documents(author, count / 10)).collect()
}

/// Nothing can be learned.
fn uniform(author: &mut Author, count: usize) -> Vec<Prompt> {
    let documents = author.texts(1000, 2000, 16_000);
    (0..count).map(|_| vec![documents[author.below(documents.len())]]).collect()
}

/// Draws from a stack in order of last use, likelier near the top. No policy can beat LRU here.
fn recency_only(author: &mut Author, count: usize) -> Vec<Prompt> {
    let mut stack = author.texts(8000, 2000, 16_000);
    let ask = |_| {
        let depth = author.spread(4, 8000) as usize;
        stack[..=depth].rotate_right(1);
        vec![stack[0]]
    };
    (0..count).map(ask).collect()
}

/// Punishes any trust in frequency.
fn twice_then_never(author: &mut Author, count: usize) -> Vec<Prompt> {
    groups(count, || {
        let prompt = vec![author.text(1000, 30_000)];
        vec![(0, prompt.clone()), (author.spread(2, 3000), prompt)]
    })
}

fn short_prompts(author: &mut Author, count: usize) -> Vec<Prompt> {
    let tenants = author.texts(20_000, 64, 400);
    (0..10 * count).map(|_| vec![author.popular(&tenants), author.text(16, 150)]).collect()
}

/// Half of the prompts repeat a long text behind a unique beginning, and can never be hit.
fn timestamped(author: &mut Author, count: usize) -> Vec<Prompt> {
    let (template, mut prompts) = (author.text(8000, 8001), chats(author, count));
    prompts.iter_mut().step_by(2).for_each(|prompt| *prompt = vec![author.text(1, 2), template]);
    prompts
}

/// Each step goes on from any earlier one, so dead branches hang off live ones.
fn branching_search(author: &mut Author, count: usize) -> Vec<Prompt> {
    groups(count, || {
        let mut steps = vec![(0, vec![author.text(1000, 20_000)])];
        for _ in 0..author.spread(1, 30) {
            let mut prompt = steps[author.below(steps.len())].1.clone();
            prompt.push(author.text(300, 8000));
            steps.push((author.spread(3, 600), prompt));
        }
        steps
    })
}

/// Passages in any order, of which only the first few can be hit.
fn retrieval(author: &mut Author, count: usize) -> Vec<Prompt> {
    let (instructions, passages) = (author.texts(3, 100, 600), author.texts(20_000, 300, 3000));
    let ask = |_| {
        let mut prompt = vec![author.popular(&instructions)];
        prompt.extend((0..2 + author.below(8)).map(|_| author.popular(&passages)));
        prompt
    };
    (0..count).map(ask).collect()
}

/// Code completion: each edit strands all that came after it.
fn edited_files(author: &mut Author, count: usize) -> Vec<Prompt> {
    groups(count, || {
        let blocks = author.spread(4, 60) as usize;
        let mut file = author.texts(blocks, 100, 1000);
        let edits = (0..author.spread(1, 40)).map(|_| {
            let at = blocks - author.spread(1, blocks as u32) as usize;
            file[at] = author.text(100, 1000);
            (author.spread(2, 1000), file.clone())
        });
        edits.collect()
    })
}

/// A set of prompts of any size is run through a few times, and then replaced.
fn evaluation_runs(author: &mut Author, count: usize) -> Vec<Prompt> {
    let mut prompts = Vec::new();
    while prompts.len() < count {
        let size = author.spread(10, 600) as usize;
        let (examples, problems) = (author.text(200, 4000), author.texts(size, 1000, 16_000));
        for _ in 0..author.spread(1, 8) {
            prompts.extend(problems.iter().map(|&problem| vec![examples, problem]));
        }
    }
    prompts.truncate(count);
    prompts
}

/// What was learned turns wrong, again and again.
fn phases(author: &mut Author, count: usize) -> Vec<Prompt> {
    let kinds =
        [shared_documents, twice_then_never, chats, recency_only, documents_in_turn, agent_loops];
    kinds.into_iter().flat_map(|kind| kind(author, count / kinds.len())).collect()
}

fn mixture(author: &mut Author, count: usize) -> Vec<Prompt> {
    let kinds = [chats, agent_loops, shared_documents, documents_in_turn];
    let mut streams = kinds.map(|kind| kind(author, count).into_iter());
    (0..count).filter_map(|_| streams[author.below(kinds.len())].next()).collect()
}
