//! Generated inputs of any size. Traces are in blocks of [`BLOCK`] tokens.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    iter,
    path::Path,
};

/// A file in pieces. It is never held whole, since a child process inherits our peak memory.
pub(super) type Input = Box<dyn Iterator<Item = String>>;

pub(super) fn write(path: &Path, mut input: Input) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    input.try_for_each(|piece| file.write_all(piece.as_bytes()))?;
    file.flush()
}

pub(super) const BLOCK: u64 = 16;

fn scatter(seed: u64, bound: u64) -> u64 {
    let bits = seed.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((bits ^ bits >> 32).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32) % bound
}

fn request(millis: u64, blocks: impl Iterator<Item = u64>, outputs: u64) -> String {
    let blocks: Vec<_> = blocks.collect();
    let lengths =
        format!(r#""input_length": {}, "output_length": {outputs}"#, blocks.len() as u64 * BLOCK);
    format!(r#"{{"timestamp": {millis}, "hash_ids": {blocks:?}, {lengths}}}"#)
}

/// `count` blocks that only `owner` has.
fn own(owner: u64, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |block| (owner + 1) << 24 | block)
}

fn lines(requests: impl Iterator<Item = String> + 'static) -> Input {
    Box::new(requests.map(|request| request + "\n"))
}

/// Chats of four turns, each of which repeats the turns before.
pub(super) fn chats(requests: u64) -> Input {
    lines((0..requests).map(|index| {
        let (chat, turn) = (index / 4, index % 4);
        let blocks = (0..32).chain(own(chat, (turn + 1) * (8 + scatter(chat, 80))));
        request(chat * 400 + turn * 15_000, blocks, 20 + scatter(index, 500))
    }))
}

/// Sessions of eight turns.
pub(super) fn sessions(requests: u64) -> Input {
    lines((0..requests).map(|index| {
        let turn =
            request(index / 8 * 800 + index % 8 * 9000, own(index, 1 + scatter(index, 40)), 200);
        turn.replace('}', &format!(r#", "session": {}}}"#, index / 8))
    }))
}

/// One prompt, twice.
pub(super) fn long_prompt(tokens: u64) -> Input {
    lines([0, 1].into_iter().map(move |millis| request(millis, own(0, tokens / BLOCK), 100)))
}

/// Short prompts that all branch from one node, and all arrive at once.
pub(super) fn leaves(requests: u64) -> Input {
    lines((0..requests).map(|index| request(0, (0..8).chain(own(index, 5)), 1 + scatter(index, 8))))
}

/// Short prompts under 1,024 unevenly popular system prompts.
pub(super) fn fan_out(requests: u64) -> Input {
    lines((0..requests).map(|index| {
        let tenant = scatter(2 * index, 1024).min(scatter(2 * index + 1, 1024));
        request(
            index,
            own(tenant, 4 + tenant % 8).chain(own(1024 + index, 1 + scatter(index, 9))),
            1,
        )
    }))
}

/// As many requests as run together, twice over.
pub(super) fn crowd(running: u64) -> Input {
    lines((0..2 * running).map(|index| request(0, own(index, 8), 100 + scatter(index, 400))))
}

/// Skewed counts for 256 experts.
pub(super) fn expert_load(layers: u64) -> Input {
    let layer = |layer: u64| {
        Vec::from_iter((0..256).map(|expert| 100 + scatter(layer << 8 | expert, 30).pow(3)))
    };
    let counts = Vec::from_iter((0..layers).map(layer));
    lines(iter::once(format!(r#"{{"logical_count": {counts:?}}}"#)))
}

/// An SGLang response with the top 8 of 58 layers. Each 16 characters are the values 1, 2 and 3.
pub(super) fn response(thirds_of_rows: u64) -> Input {
    let rows = iter::repeat_n("AQAAAAIAAAADAAAA".repeat(58 * 8), thirds_of_rows as usize);
    let start = iter::once(r#"{"meta_info": {"routed_experts": ""#.to_owned());
    Box::new(start.chain(rows).chain([r#""}}"#.to_owned()]))
}
