//! Arbitrary bytes in each kind of file give a result or a message, never a crash.

use std::{fs, process::Command};

use proptest::{collection::vec, prelude::*, sample::Index};

const TRACE: &str =
    r#"{"timestamp": 1, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}"#;
const LOAD: &str = r#"{"logical_count": [[9, 1, 2], [0, 4, 4]]}"#;

/// A sound file, and the arguments that read it as `damaged.json`.
const READERS: [(&str, &str); 7] = [
    (TRACE, "replay damaged.json --capacity 1K"),
    (
        "capacity = '1K'\nwindow = 8\n[cost]\nstep_us = 1.5",
        "replay trace.jsonl --config damaged.json",
    ),
    (
        r#"{"version": 1, "step": 1, "pools": [{"pool": "full", "total": 2, "free": [1, 2]}]}"#,
        "audit damaged.json",
    ),
    (
        r#"{"max_running_requests": 4, "overrides": {"cuda_graph_bs": [1, 4]}}"#,
        "policy merge damaged.json",
    ),
    (
        r#"{"meta_info": {"routed_experts": "AQAAAAIAAAA="}}"#,
        "topk decode damaged.json --layers 1 --k 2",
    ),
    (LOAD, "eplb plan damaged.json --slots 4 --gpus 2 --nodes 1 --out plan.json"),
    (
        r#"{"physical_to_logical_map": [[0, 1, 0, 2], [0, 1, 2, 1]]}"#,
        "eplb score load.json --slots 4 --gpus 2 --nodes 1 --placement damaged.json",
    ),
];

fn exit_code(file: &[u8], args: &str) -> Option<i32> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in
        [("damaged.json", file), ("trace.jsonl", TRACE.as_bytes()), ("load.json", LOAD.as_bytes())]
    {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.current_dir(&folder).args(args.split(' ')).output().unwrap().status.code()
}

#[test]
fn the_sound_files_are_read() {
    READERS
        .iter()
        .for_each(|(file, args)| assert_eq!(exit_code(file.as_bytes(), args), Some(0), "{args}"));
}

proptest! {
    #[test]
    fn a_damaged_file_is_read_or_refused(
        (file, args) in proptest::sample::select(&READERS),
        at in any::<Index>(),
        cut in 0..4usize,
        // Digits often leave the syntax whole, and so reach the checks behind it.
        noise in prop_oneof![vec(any::<u8>(), 0..6), vec(b'0'..=b'9', 1..4)],
    ) {
        let (mut bytes, at) = (file.as_bytes().to_vec(), at.index(file.len()));
        bytes.splice(at..file.len().min(at + cut), noise);
        prop_assert!(matches!(exit_code(&bytes, args), Some(0..=2)));
    }
}
