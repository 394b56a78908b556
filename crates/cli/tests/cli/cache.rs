//! `batchloom cache`.

use std::{
    collections::BTreeSet,
    process::{Command, Output},
};

use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

fn run(requests: &[Value], args: &str) -> Output {
    let file = tempfile::NamedTempFile::with_suffix("-trace.jsonl").unwrap();
    std::fs::write(&file, requests.iter().map(|line| format!("{line}\n")).collect::<String>())
        .unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.arg("cache").arg(file.path()).args(args.split_whitespace()).output().unwrap()
}

fn rows(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = String::from_utf8(output.stdout).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn hits(requests: &[Value], args: &str) -> Vec<u64> {
    let rows = rows(run(requests, &format!("--json {args}")));
    rows.iter().map(|row| row["hit_tokens"].as_u64().unwrap()).collect()
}

fn prompt(tokens: impl IntoIterator<Item = u32>) -> Value {
    json!({"input_ids": Vec::from_iter(tokens), "output_length": 1})
}

fn with(mut request: Value, field: &str, value: impl Into<Value>) -> Value {
    request[field] = value.into();
    request
}

#[test]
fn every_combination_gets_a_row_in_the_order_asked() {
    let trace = [prompt(0..9), prompt(10..19), prompt(20..29), prompt(0..9)];
    let rows = rows(run(&trace, "--json --page-size 4 --capacity 1K,20 --eviction optimal,lru"));
    let expected = [(1024, "optimal", 8), (1024, "lru", 8), (20, "optimal", 8), (20, "lru", 0)];
    assert_eq!(rows.len(), expected.len());
    for (row, (capacity, eviction, hit_tokens)) in rows.iter().zip(expected) {
        assert_eq!((&row["page_size"], &row["prompt_tokens"]), (&json!(4), &json!(36)));
        assert_eq!((&row["capacity"], &row["eviction"]), (&json!(capacity), &json!(eviction)));
        assert_eq!(row["hit_tokens"], hit_tokens);
        assert!(row["us_per_request"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_last_token_is_never_a_hit() {
    let trace = [prompt(0..8), prompt(0..8), prompt(0..9)];
    assert_eq!(hits(&trace, "--page-size 4 --capacity 1K --eviction lru,optimal"), [12, 12]);
}

#[test]
fn equal_hash_ids_hit_and_others_do_not() {
    let request = |ids| json!({"input_length": 1200, "hash_ids": ids, "output_length": 1});
    let trace = [request([1, 2, 3]), request([1, 2, 4]), request([5, 2, 3])];
    assert_eq!(hits(&trace, "--page-size 1 --capacity 1M --eviction lru,optimal"), [1024, 1024]);
}

#[test]
fn salts_and_adapters_keep_prompts_apart() {
    let parts = [("salt", "x"), ("adapter", "x"), ("salt", "y"), ("salt", "x")];
    let trace = parts.map(|(field, name)| with(prompt(0..5), field, name));
    assert_eq!(hits(&trace, "--page-size 4 --capacity 1K --eviction lru,optimal"), [4, 4]);
}

#[test]
fn a_turn_hits_the_prompt_of_the_turn_before() {
    let turn = |tokens| with(prompt(tokens), "session", "a");
    let trace = [turn(0..5), turn(0..3), turn(7..9)];
    let rows = rows(run(&trace, "--json --page-size 1 --capacity 1K --eviction lru,optimal"));
    for row in rows {
        assert_eq!((&row["prompt_tokens"], &row["hit_tokens"]), (&json!(26), &json!(14)));
    }
}

#[test]
fn prompts_go_in_order_of_arrival() {
    let at = |millis: u32, tokens| with(prompt(tokens), "timestamp", millis);
    let trace = [at(0, 0..4), at(9, 4..8), at(5, 0..4)];
    assert_eq!(hits(&trace, "--page-size 1 --capacity 4 --eviction lru"), [3]);
}

#[test]
fn the_priority_policy_reads_the_traces_priorities() {
    let trace = [with(prompt(0..4), "priority", 1), prompt(4..8), prompt(8..12), prompt(0..4)];
    assert_eq!(hits(&trace, "--page-size 1 --capacity 8 --eviction lru,priority"), [0, 3]);
}

#[test]
fn a_prompt_larger_than_the_pool_is_a_miss_that_evicts_nothing() {
    let trace = [prompt(0..5), prompt(0..99), prompt(0..5)];
    for row in rows(run(&trace, "--json --page-size 4 --capacity 8 --eviction lru,optimal")) {
        assert_eq!((&row["too_large"], &row["hit_tokens"]), (&json!(1), &json!(4)));
    }
    let table = String::from_utf8(run(&trace, "--page-size 4 --capacity 8").stdout).unwrap();
    assert!(table.contains("3 requests, 109 prompt tokens") && table.contains("3.67%"), "{table}");
    assert!(table.contains("count as misses"), "{table}");
}

#[test]
fn the_page_has_a_line_for_each_policy_and_every_figure() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hits.html");
    let trace = [prompt(0..9), prompt(10..19), prompt(20..29), prompt(0..9)];
    let args = format!("--page-size 4 --capacity 1K,20 --html {}", path.display());
    assert!(run(&trace, &args).status.success());
    let page = std::fs::read_to_string(path).unwrap();
    for policy in ["lru", "adaptive", "optimal"] {
        assert!(page.contains(&format!("</i>{policy}")), "{page}");
    }
    assert_eq!((page.matches("<circle").count(), page.matches("22.22%").count()), (6, 4));
}

#[test]
fn the_default_policy_beats_lru_on_the_built_in_workload() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.args("cache --json --capacity 64K --eviction lru,adaptive,optimal".split(' '));
    let rows = rows(command.output().unwrap());
    let hits: Vec<_> = rows.iter().map(|row| row["hit_tokens"].as_u64().unwrap()).collect();
    assert!(hits.is_sorted_by(|a, b| a < b), "{hits:?}");
}

#[test]
fn bad_input_is_named_and_gives_no_partial_report() {
    let good = [prompt(0..5)];
    let bad = [prompt(0..5), with(prompt(0..5), "priority", "high")];
    for (trace, args, expected) in [
        (&good[..], "--capacity 1M,63", "--capacity 63"),
        (&good, "--capacity 1.5M", "--capacity"),
        (&good, "--capacity 99999999999999M", "overflows"),
        (&good, "--page-size 0", "--page-size"),
        (&good, "--eviction lru,mru", "optimal"),
        (&good, "--html no/such/folder/hits.html", "cannot write no/such/folder/hits.html"),
        (&bad, "", "-trace.jsonl, line 2: field `priority`"),
        (&[], "", "no requests"),
    ] {
        let output = run(trace, args);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(expected), "{message:?} should mention {expected:?}");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    }
}

/// Hit tokens of a cache that names each page by its whole prefix, and evicts the page for which
/// `keep` is least. `keep` is given the page and the prompts before and after the current one.
fn model(
    prompts: &[Vec<u32>],
    (page, pages): (usize, usize),
    keep: impl Fn(&[u32], &[Vec<u32>], &[Vec<u32>]) -> usize,
) -> u64 {
    let (mut cached, mut hits) = (BTreeSet::new(), 0);
    for (now, prompt) in prompts.iter().enumerate() {
        let own: Vec<_> = (1..=prompt.len() / page).map(|end| &prompt[..end * page]).collect();
        let hit = own.iter().take_while(|&key| key.len() < prompt.len() && cached.contains(key));
        let hit = hit.count();
        hits += hit * page;
        while cached.len() + prompt.len().div_ceil(page) - hit > pages {
            let rank = |key: &&[u32]| (keep(key, &prompts[..now], &prompts[now + 1..]), !key.len());
            let victim = cached.iter().copied().filter(|key| !own[..hit].contains(key));
            let victim = victim.min_by_key(rank).unwrap();
            cached.remove(victim);
        }
        cached.extend(own);
    }
    hits as u64
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases / 4, ..ProptestConfig::default() })]

    #[test]
    fn lru_and_optimal_match_a_page_by_page_model(
        mut prompts in vec(vec(0..2u32, 0..9), 1..40),
        page in 1..3usize,
        pages in 10..24usize,
    ) {
        // A last token of its own, so that every shared page may be hit.
        prompts.iter_mut().zip(2..).for_each(|(prompt, last)| prompt.push(last));
        let lru = model(&prompts, (page, pages), |key, before, _| {
            before.iter().rposition(|prompt| prompt.starts_with(key)).unwrap()
        });
        let belady = model(&prompts, (page, pages), |key, _, after| {
            after.iter().position(|prompt| prompt.starts_with(key)).map_or(0, |wait| !wait)
        });
        let trace: Vec<_> = prompts.into_iter().map(prompt).collect();
        let args = format!("--page-size {page} --capacity {} --eviction lru,optimal", page * pages);
        prop_assert_eq!(hits(&trace, &args), [lru, belady]);
    }
}
