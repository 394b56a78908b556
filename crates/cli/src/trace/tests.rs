use std::time::Duration;

use batchloom_pool_alloc::PageSize;
use batchloom_prefix_cache::Token;
use proptest::prelude::*;

use super::{Trace, TraceRequest, built_in, fields::Ids, read};

fn load(text: &str) -> Result<Vec<TraceRequest>, String> {
    read::requests("t.jsonl", text, PageSize::new(4).unwrap()).map_err(|error| format!("{error:#}"))
}

fn tokens(request: &TraceRequest) -> Vec<Token> {
    let mut tokens = Vec::new();
    request.prompt.write(&mut tokens);
    assert_eq!(tokens.len(), request.prompt.len().as_usize());
    tokens
}

#[test]
fn equal_hash_ids_give_equal_tokens_and_others_differ_at_once() {
    let ids = ["0", "4294967296", "-1", "18446744073709551615", "-9223372036854775808", "0"];
    let lines =
        ids.map(|id| format!(r#"{{"input_length":6,"output_length":1,"hash_ids":[{id},7]}}"#));
    let prompts: Vec<_> = load(&lines.join("\n")).unwrap().iter().map(tokens).collect();
    for (i, a) in prompts.iter().enumerate() {
        assert!(a.iter().all(|token| *token < 1 << 31));
        for (j, b) in prompts.iter().enumerate() {
            assert_eq!(a[0] == b[0], ids[i] == ids[j]);
            assert_eq!(a == b, ids[i] == ids[j]);
            assert_eq!(a[4..], b[4..]);
        }
    }
}

#[test]
fn a_last_block_without_an_id_is_shared_with_nothing() {
    let requests =
        load(&r#"{"input_length":6,"output_length":1,"hash_ids":[3]}"#.repeat(2)).unwrap();
    let (a, b) = (tokens(&requests[0]), tokens(&requests[1]));
    assert_eq!(a[..4], b[..4]);
    assert_ne!(a[4], b[4]);
}

#[test]
fn other_spellings_read_like_a_clean_line() {
    let clean = r#"{"input_length":5,"output_length":2,"hash_ids":[1,2],"salt":"7"}"#;
    for text in [
        format!("{clean}\r\n\r\n"),
        format!("[{clean}]"),
        clean.replace(',', ",\n  "),
        r#"{"input_length":5.0,"output_length":"2","hash_ids":[1.0,"2"],"salt":7.0}"#.into(),
        clean.replace('}', r#","note":{"a":[]},"priority":null,"timestamp":1.7e12}"#),
    ] {
        assert_eq!(load(&text), load(clean), "{text}");
    }
}

#[test]
fn time_counts_from_the_earliest_request() {
    let stamps = ["1700000000002.5", "null", "1700000000000", "1700000000001"];
    let lines = stamps.map(|t| format!(r#"{{"timestamp":{t},"input_ids":[1],"output_length":1}}"#));
    let requests = load(&lines.join("\n")).unwrap();
    let arrivals: Vec<_> = requests.iter().map(|request| request.arrival).collect();
    assert_eq!(arrivals, [2500, 2500, 0, 1000].map(Duration::from_micros));
    let trace = Trace { name: String::new(), built_in: false, requests };
    assert_eq!(trace.arrival_order(), [2, 3, 0, 1]);
}

#[test]
fn a_malformed_line_names_file_line_and_field() {
    let good = r#"{"input_ids":[1],"output_length":1,"timestamp":0}"#;
    for (fields, named) in [
        (r#""input_ids":[1]"#, "`output_length`"),
        (r#""input_ids":[1],"output_length":-1"#, "`output_length`"),
        (r#""input_ids":[1,2.5],"output_length":1"#, "`input_ids[1]`"),
        (r#""input_ids":[],"output_length":1"#, "`input_ids`"),
        (r#""input_ids":[1],"input_length":2,"output_length":1"#, "`input_length`"),
        (r#""input_length":1e15,"output_length":1,"hash_ids":[]"#, "`input_length`"),
        (r#""input_length":9,"output_length":1,"hash_ids":[1]"#, "`hash_ids`"),
        (r#""input_length":4,"output_length":1,"hash_ids":[1,2]"#, "--trace-block"),
        (r#""input_length":4,"output_length":1,"hash_ids":[1e18]"#, "lost digits"),
        (r#""input_ids":[1],"output_length":1,"timestamp":"noon""#, "`timestamp`"),
        (r#""input_ids":[1],"output_length":1,"timestamp":1e300"#, "`timestamp`"),
        (r#""input_ids":[1],"output_length":1,"salt":[]"#, "`salt`"),
    ] {
        for text in
            [format!("{good}\n\n{{{fields}}}\n{good}"), format!("[{good},\n\n{{{fields}}}]")]
        {
            let message = load(&text).unwrap_err();
            assert!(
                message.starts_with("t.jsonl, line 3: ") && message.contains(named),
                "{message}"
            );
        }
    }
    assert_eq!(load("\n").unwrap_err(), "t.jsonl has no requests");
}

#[test]
fn a_list_is_refused_at_the_first_id_over_its_limit() {
    let read = |text| serde_json::from_str::<Ids<u8, 2>>(text).map_err(|error| error.to_string());
    assert_eq!(*read("[7,8]").unwrap(), [7, 8]);
    assert!(read("[7,8,9,never read").unwrap_err().contains("limit of 2 ids"));
}

#[test]
fn the_built_in_workload_overflows_the_default_pool() {
    let requests = built_in::chats();
    assert!(requests.is_sorted_by_key(|request| request.arrival));
    let mut pages = std::collections::HashSet::new();
    for request in &requests {
        pages.extend(tokens(request).into_iter().step_by(64));
    }
    let outputs: usize = requests.iter().map(|request| request.output_len as usize).sum();
    assert!(pages.len() * 64 + outputs > 4 << 20, "{} pages", pages.len());
}

proptest! {
    #[test]
    fn damaged_text_is_read_or_refused(at in 0..90usize, cut in 0..8usize, noise in ".{0,6}") {
        let mut text = r#"{"timestamp":0,"input_length":6,"output_length":1,"hash_ids":[1,2]}"#.repeat(2);
        text.replace_range(at..at + cut, &noise);
        match load(&text) {
            Ok(requests) => prop_assert!(requests.iter().all(|request| !tokens(request).is_empty())),
            Err(message) => prop_assert!(message.starts_with("t.jsonl"), "{message}"),
        }
    }
}
