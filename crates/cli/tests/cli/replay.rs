//! `batchloom replay`.

use std::{
    fs,
    process::{Command, Output},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder with `trace.jsonl` in it.
struct Folder(TempDir);

impl Folder {
    fn with(requests: impl IntoIterator<Item = Value>) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write(
            "trace.jsonl",
            requests.into_iter().map(|it| format!("{it}\n")).collect::<String>(),
        );
        folder
    }

    /// Eight chats of five turns on one system prompt, in blocks of 64 tokens.
    fn chats() -> Self {
        Self::with((0..40u32).map(|index| {
            let (chat, turn) = (index % 8, index / 8);
            let blocks: Vec<_> =
                (0..2).chain((0..2 * turn + 2).map(|at| 100 * (chat + 1) + at)).collect();
            json!({
                "timestamp": 1500 * turn + chat, "priority": 20 * (index % 3), "hash_ids": blocks,
                "input_length": 64 * blocks.len() as u32 - index, "output_length": 90 + 3 * index,
            })
        }))
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn run_as(&self, mut command: Command, flags: &str) -> Output {
        let args =
            "replay trace.jsonl --trace-block 64 --json".split(' ').chain(flags.split_whitespace());
        command.current_dir(&self.0).args(args).output().unwrap()
    }

    fn report(&self, flags: &str) -> Value {
        let output = self.run_as(batchloom(), flags);
        assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn refusal(&self, flags: &str) -> String {
        let output = self.run_as(batchloom(), flags);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{flags}");
        String::from_utf8(output.stderr).unwrap()
    }
}

fn batchloom() -> Command {
    Command::new(env!("CARGO_BIN_EXE_batchloom"))
}

#[test]
fn no_setting_changes_the_output_and_each_mechanism_fires() {
    let folder = Folder::chats();
    folder.write("eager.toml", "conservativeness = 0");
    let plain = folder.report("");
    assert_eq!((&plain["finished"], &plain["output_tokens"]), (&json!(40), &json!(5940)));
    for (flags, fired) in [
        ("--page-size 1", "hit_tokens"),
        ("--page-size 16 --chunk 100 --no-overlap --mixed", "hit_tokens"),
        ("--capacity 2K --config eager.toml --eviction lfu", "retractions"),
        ("--capacity 2K --queue priority", "preemptions"),
        ("--capacity 4K --queue lpm --chunk 0", "hit_tokens"),
        ("--no-cache --audit-every 1", "audits"),
        ("--window 100", "hit_tokens"),
        ("--state-slots 64", "states_restored"),
        ("--int8-checkpoints", "states_restored"),
        ("--unified", "states_restored"),
        ("--draft-tokens 3", "accepted_drafts"),
        ("--dcp 2", "hit_tokens"),
        ("--remote-prefill", "transfers"),
        (
            "--window 100 --state-slots 64 --unified --draft-tokens 2 --remote-prefill",
            "states_restored",
        ),
        ("--capture experts --capacity 2K --config eager.toml", "verified_rows"),
        ("--capture indexer --draft-tokens 2", "verified_rows"),
    ] {
        let report = folder.report(flags);
        assert_eq!(report["output_digest"], plain["output_digest"], "{flags}");
        assert!(report[fired].as_u64().unwrap() > 0, "{flags}: no {fired}");
    }
    assert_eq!(folder.report("--no-cache")["hit_tokens"], 0);

    let peak_ids = |flags: &str, name: &str| {
        let report = folder.report(flags);
        let pool =
            report["pools"].as_array().unwrap().iter().find(|it| it["pool"] == name).unwrap();
        pool["peak"].as_f64().unwrap() * pool["total"].as_f64().unwrap()
    };
    let full = peak_ids("", "full");
    assert!(peak_ids("--window 100", "window") < 0.8 * full);
    assert!(peak_ids("--dcp 2", "full") < 0.8 * full);
    assert!(peak_ids("--unified", "slabs") > full);
    assert!(peak_ids("--int8-checkpoints", "checkpoint") > 0.0);
}

#[cfg(unix)]
#[test]
fn an_output_goes_through_a_link_or_a_pipe_and_never_over_an_input() {
    use std::os::unix::fs::{FileTypeExt, symlink};

    let folder = Folder::chats();
    let path = |name| folder.0.path().join(name);
    folder.write("real", "stale");
    symlink("real", path("link")).unwrap();
    assert!(Command::new("mkfifo").arg(path("pipe")).status().unwrap().success());
    let pipe = path("pipe");
    let reader = std::thread::spawn(|| fs::read_to_string(pipe).unwrap());
    folder.report("--requests link --snapshot pipe");
    assert!(path("link").is_symlink() && fs::metadata(path("pipe")).unwrap().file_type().is_fifo());
    assert!(folder.lines("real").len() == 40 && reader.join().unwrap().contains("free"));

    let printed = folder.run_as(batchloom(), "--requests -").stdout;
    assert_eq!(printed.iter().filter(|&&byte| byte == b'\n').count(), 41);
    for flags in
        ["--requests ./trace.jsonl", "--html link --requests real", "--html no/folder", "--html ."]
    {
        assert!(folder.refusal(flags).contains("cannot write"));
    }
    assert_eq!(folder.lines("trace.jsonl").len(), 40);
}

#[test]
fn a_closed_standard_error_changes_no_exit_code() {
    for (flags, code) in [("--capacity 256", 0), ("--capacity 0", 2)] {
        let mut command = batchloom();
        command.stderr(std::io::pipe().unwrap().1);
        assert_eq!(Folder::chats().run_as(command, flags).status.code(), Some(code));
    }
}

#[test]
fn a_sessions_turns_give_what_the_same_turns_sent_whole_do() {
    let new_tokens = |index: u32| Vec::from_iter(index * 100..index * 100 + 30 + index);
    let turns = Folder::with((0..9).map(|index| {
        json!({"session": format!("chat {}", index % 3), "input_ids": new_tokens(index), "output_length": 11})
    }));
    let report = turns.report("--no-cache --requests out.jsonl --output-ids");
    assert_eq!(report["sessions_resumed"], 6);

    let mut histories = [const { Vec::new() }; 3];
    let whole = Folder::with((0..).zip(turns.lines("out.jsonl")).map(|(index, result)| {
        let history = &mut histories[index as usize % 3];
        history.extend(new_tokens(index).into_iter().map(Value::from));
        let request = json!({"input_ids": history, "output_length": 11});
        history.extend_from_slice(result["output_ids"].as_array().unwrap());
        request
    }));
    assert_eq!(whole.report("")["output_digest"], report["output_digest"]);
    assert_eq!(
        turns.report("--page-size 4 --capacity 160")["output_digest"],
        report["output_digest"]
    );
}

#[test]
fn results_follow_the_trace_and_say_why_a_request_was_refused() {
    let request = |time, len: u32| json!({"timestamp": time, "input_ids": Vec::from_iter(0..len), "output_length": 2});
    let folder = Folder::with([request(900, 10), request(0, 17), request(0, 9)]);
    let report = folder.report("--page-size 4 --capacity 16 --requests out.jsonl");
    assert_eq!([&report["finished"], &report["refused"], &report["hit_tokens"]], [2, 1, 8]);
    let results = folder.lines("out.jsonl");
    assert_eq!([&results[0]["status"], &results[1]["status"]], ["finished", "refused"]);
    assert_eq!([&results[0]["hit_tokens"], &results[2]["hit_tokens"]], [8, 0]);
    assert_eq!(results[1]["reason"], "the request needs 5 KV pages, but the capacity is 4");
}

#[test]
fn a_config_sizes_the_pool_and_flags_win() {
    let folder = Folder::chats();
    let config = "page_size = 16.0\nchunk = \"1K\"\nstatic_memory_fraction = 0.5\n\
        [model]\nfull_layers = 32\nelement_bytes = 2\n\
        attention.gqa = { kv_heads = 8, key_dim = 128, value_dim = 128 }\n\
        [memory]\ndevice_gib = 40\nweights_gib = 16\n[cost]\nstep_us = 1e6\n";
    folder.write("engine.toml", format!("\u{feff}{}", config.replace('\n', "\r\n")));
    // 4 GiB, at 128 KiB a token.
    let report = folder.report("--config engine.toml");
    assert_eq!(report["pools"][0]["total"], 2048);
    assert!(report["first_token_ms"]["p50"].as_f64().unwrap() >= 1000.0);
    assert_eq!(folder.report("--config engine.toml --page-size 32")["pools"][0]["total"], 1024);
}

#[test]
fn a_bad_setting_is_named_as_it_was_written() {
    let folder = Folder::chats();
    for (flags, message) in [
        ("--page-size 0", "--page-size must be from 1"),
        ("--capacity 10", "--capacity must be from 64"),
        ("--capacity 9999999M", "--capacity"),
        ("--max-running 2000000000", "--max-running must be from 1 to 1048576"),
        ("--remote-prefill --capture experts", "--remote-prefill cannot go with capture"),
        ("--snapshot s.json --snapshot-at 1M", "--snapshot-at 1048576 is beyond the replay"),
    ] {
        let refusal = folder.refusal(flags);
        assert!(refusal.contains(message), "{refusal}");
    }
    for (config, message) in [
        ("page_sise = 4", "page_sise"),
        ("[checks]\nmood = 'warn'", "checks.mood"),
        ("[cost]\nstep_us = -1", "engine.toml: cost.step_us must be"),
        ("max_running = 0", "engine.toml: max_running must be"),
        ("chunk = 1.5", "chunk: invalid type"),
        ("[memory]\ndevice_gib = 8", "[model] and [memory]"),
        ("[graphs]\ncuda_graph_max_bs = 2000000000", "1048576"),
        ("[watchdog]\nhard_timeout_s = -1", "engine.toml: "),
        ("\nchunk =", "line 2"),
    ] {
        folder.write("engine.toml", config);
        let refusal = folder.refusal("--config engine.toml");
        assert!(refusal.contains(message), "{refusal}");
    }
}

#[test]
fn a_snapshot_in_mid_flight_passes_the_audit_until_it_is_damaged() {
    let folder = Folder::chats();
    folder.report(
        "--capacity 8K --window 100 --state-slots 32 --unified --snapshot s.json --snapshot-at 50",
    );
    let audit = || {
        batchloom().current_dir(&folder.0).args(["audit", "s.json"]).output().unwrap().status.code()
    };
    assert_eq!(audit(), Some(0));
    let mut snapshot = folder.lines("s.json").remove(0);
    assert_eq!((&snapshot["step"], snapshot["rows"].as_array().unwrap().len()), (&json!(50), 8));
    snapshot["pools"][0]["free"].as_array_mut().unwrap().pop();
    folder.write("s.json", snapshot.to_string());
    assert_eq!(audit(), Some(1));
}

#[test]
fn the_page_has_its_charts_and_keeps_a_file_name_as_text() {
    let folder = Folder::chats();
    folder.write("<b>.jsonl", folder.read("trace.jsonl"));
    folder.write("eplb.toml", "[eplb]\ninterval_passes = 100");
    let args = "replay <b>.jsonl --trace-block 64 --config eplb.toml --html page.html".split(' ');
    let table = batchloom().current_dir(&folder.0).args(args).output().unwrap().stdout;
    assert!(String::from_utf8(table).unwrap().contains("40 of 40"));
    let page = folder.read("page.html");
    assert!(page.contains("&lt;b&gt;.jsonl") && !page.contains("<b>"));
    assert_eq!(page.matches("<svg").count(), 9);
}

mod stand_in {
    use super::*;
    use crate::driver::on_stand_in;

    #[test]
    #[ignore = "needs the stand-in driver"]
    fn the_kernel_audits_both_tables_of_a_replay() {
        let (folder, flags) = (Folder::chats(), "--capacity 4K --window 100 --audit-every 100");
        let output = folder.run_as(on_stand_in(), flags);
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            output.status.success() && report["device"].as_str().unwrap().starts_with("cuda: ")
        );
        assert_eq!(report["output_digest"], folder.report("--device cpu")["output_digest"]);
    }
}
