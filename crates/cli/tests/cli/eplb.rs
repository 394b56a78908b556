//! `batchloom eplb`.

use std::{
    fs,
    process::{Command, Output},
};

use serde_json::{Value, json};
use tempfile::TempDir;

const SMALL: &str = "--slots 6 --gpus 2 --nodes 1";
const DUMP: &str = "dump.pt --slots 24 --gpus 4 --nodes 2";

/// A folder to work in, with a recorder dump and a load that has a dense layer.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.put("dump.pt", include_bytes!("recorder_sample.pt"));
        folder.put("load.json", r#"{"logical_count": [[0, 0, 0, 0], [90.0, 4.0, 3.0, 3.0]]}"#);
        folder
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn map(&self, name: &str) -> Vec<Vec<i64>> {
        let file: Value = serde_json::from_str(&self.text(name)).unwrap();
        assert_eq!(file.as_object().unwrap().len(), 1, "SGLang fails on any other key");
        serde_json::from_value(file["physical_to_logical_map"].clone()).unwrap()
    }

    fn run(&self, args: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
        command.current_dir(&self.0).arg("eplb").args(args.split(' ')).output().unwrap()
    }

    fn figures(&self, args: &str) -> Value {
        let output = self.run(&format!("{args} --json"));
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn fails(&self, args: &str, status: i32, cause: &str) {
        let output = self.run(args);
        assert_eq!(output.status.code(), Some(status), "{args}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{cause}: {output:?}");
    }
}

#[test]
fn a_plan_has_dense_rows_and_names_the_flags_that_it_needs() {
    let folder = Folder::new();
    let output =
        folder.run(&format!("plan load.json {SMALL} --groups 0 --previous none --out p.json"));
    let flags = "--init-expert-location p.json --ep-num-redundant-experts 2 \
                 --ep-dispatch-algorithm dynamic";
    assert!(String::from_utf8_lossy(&output.stdout).contains(flags), "{output:?}");
    assert_eq!(folder.map("p.json").iter().map(Vec::len).collect::<Vec<_>>(), [6, 6]);
    let score = folder.figures(&format!("score load.json {SMALL} --placement p.json"));
    assert_eq!([&score["layers"], &score["same_gpu"]], [1, 0]);
    assert_eq!(score["balancedness"], 1.0);
}

#[test]
fn a_score_matches_a_case_worked_by_hand() {
    let folder = Folder::new();
    folder.put("load.json", "[[0, 0, 0], [6, 2, 4]]");
    folder.put("new.json", r#"{"physical_to_logical_map": [[0, 1, 0, 2]]}"#);
    folder.put("old.json", r#"{"physical_to_logical_map": [[0, 1, 2, 0], [0, 0, 1, 2]]}"#);
    let score = folder.figures(
        "score load.json --slots 4 --gpus 2 --nodes 2 --placement new.json --previous old.json",
    );
    assert_eq!([&score["balancedness"], &score["before"]["balancedness"]], [6.0 / 7.0, 1.0]);
    assert_eq!(
        [&score["moved"], &score["moved_cross_node"], &score["before"]["same_gpu"]],
        [2, 2, 1]
    );
    assert_eq!(score["moved_fraction"], 0.5);
}

#[test]
fn a_dump_is_planned_like_the_same_counts_in_json() {
    let count = |pass: usize, layer: usize, expert: usize| match layer {
        0 => 0,
        _ => 1000 / (1 + (5 * expert + 3 * layer) % 16) + (7 * pass + expert) % 11,
    };
    let table = |cell: &dyn Fn(usize, usize) -> usize| -> Value {
        (0..4).map(|layer| (0..16).map(|expert| cell(layer, expert)).collect::<Value>()).collect()
    };
    let passes: Value = (0..6).map(|pass| table(&|l, e| count(pass, l, e))).collect();
    let sums = table(&|l, e| (0..6).map(|pass| count(pass, l, e)).sum());
    let folder = Folder::new();
    let expected = (folder.figures(&format!("plan {DUMP} --out p.json")), folder.map("p.json"));
    for counts in [passes, sums] {
        folder.put(
            "load.json",
            format!("\u{feff}{}\r\n", json!({"rank": 0, "logical_count": counts})),
        );
        let args = DUMP.replace("dump.pt", "load.json");
        assert_eq!(
            (folder.figures(&format!("plan {args} --out p.json")), folder.map("p.json")),
            expected
        );
    }
}

#[test]
fn an_npz_holds_the_same_plan_without_dense_rows() {
    let folder = Folder::new();
    folder.figures(&format!("plan {DUMP} --out p.json"));
    folder.figures(&format!("plan {DUMP} --out p.npz"));
    let mut archive =
        zip::ZipArchive::new(fs::File::open(folder.0.path().join("p.npz")).unwrap()).unwrap();
    let mut array = |name| {
        let file = npyz::NpyFile::new(archive.by_name(name).unwrap()).unwrap();
        (file.shape().to_vec(), file.into_vec::<i64>().unwrap())
    };
    assert_eq!(array("phys2log.npy"), (vec![3, 24], folder.map("p.json")[1..].concat()));
    assert_eq!(array("layer_ids.npy"), (vec![3], vec![1, 2, 3]));
    assert_eq!(array("world_size.npy"), (vec![], vec![4]));
    assert_eq!(
        folder.figures(&format!("score {DUMP} --placement p.npz --previous p.json"))["moved"],
        0
    );
    folder.fails(
        "score dump.pt --slots 24 --gpus 2 --nodes 2 --placement p.npz",
        2,
        "world_size of 4",
    );
}

#[test]
fn a_replan_keeps_to_its_budget_and_may_replace_the_previous_file() {
    let folder = Folder::new();
    // An eighth of the 72 slots in layers with load is 9.
    for (budget, most) in [("0", 0), ("3", 3), ("12.5%", 9)] {
        let plan = folder
            .figures(&format!("plan {DUMP} --previous trivial --max-moves {budget} --out p.json"));
        assert!((most / 2..=most).contains(&plan["moved"].as_u64().unwrap()), "{plan}");
        assert_eq!(
            plan["balancedness"].as_f64() > plan["before"]["balancedness"].as_f64(),
            most > 0
        );
    }
    let again = format!("plan {DUMP} --previous p.json --out p.json");
    assert_ne!(folder.figures(&again)["moved"], 0);
    assert_eq!(folder.figures(&again)["moved"], 0);
}

#[test]
fn a_dead_gpu_is_emptied_and_its_spill_reported() {
    let folder = Folder::new();
    let grouped = format!("{DUMP} --groups 2");
    folder.figures(&format!("plan {grouped} --out p.json"));
    folder.fails(&format!("score {grouped} --placement trivial"), 1, "outside their group's node");
    folder.fails(
        &format!("score {grouped} --placement p.json --dead-gpu 1"),
        1,
        "no slot on a live GPU",
    );
    let repair = format!("plan {grouped} --previous p.json --dead-gpu 1");
    folder.fails(&format!("{repair} --max-moves 1 --out q.json"), 2, "over the 1 allowed");
    folder.fails(&format!("{repair} --out q.npz"), 2, "cannot describe a dead GPU");
    // The first node is left with six slots for eight experts, in each of three layers.
    folder.fails(&format!("{repair} --out q.json"), 0, "6 experts are outside");
    assert!(folder.map("q.json").iter().all(|row| row[6..12] == [-1; 6]));
    assert_eq!(folder.figures(&format!("score {grouped} --placement q.json"))["spilled"], 6);
    assert_eq!(
        folder.figures(&format!("plan {grouped} --previous q.json --out p.json"))["spilled"],
        0
    );
}

#[test]
fn a_load_of_zeros_is_placed_but_has_no_balance() {
    let folder = Folder::new();
    folder.put("load.json", "[[0, 0, 0, 0]]");
    let plan = folder.figures(&format!("plan load.json {SMALL} --out p.json --html p.html"));
    assert_eq!(plan["balancedness"], Value::Null);
    let row = folder.map("p.json").concat();
    assert!(row.chunks(3).all(|gpu| gpu[0] != gpu[1] && gpu[1] != gpu[2] && gpu[0] != gpu[2]));
}

#[test]
fn bad_loads_are_refused_with_their_cause_and_change_nothing() {
    let folder = Folder::new();
    folder.put("p.json", "kept");
    for (counts, cause) in [
        ("[[1, -2]]", "layer 0, expert 1: the count -2 is negative"),
        ("[[[5, 5]], [[-1, 0]]]", "pass 1, layer 0, expert 0"),
        ("[[1, NaN]]", "at [0, 1]: NaN is not finite"),
        ("[[1, -Infinity]]", "at [0, 1]: Infinity is not finite"),
        ("[[1, 1e999]]", "out of range"),
        ("[[1e308, 1e308]]", "too large"),
        ("[[1, 2], [3]]", "at [1]: ragged"),
        ("[[1, 2], 3]", "ragged"),
        ("[[1, [2]]]", "ragged"),
        ("[[], [[1]]]", "ragged"),
        ("[[1, null]]", "at [0, 1]: invalid type: null"),
        ("[1, 2]", "its shape is [2]"),
        ("[[[[1]]]]", "over 3 dimensions"),
        ("[[]]", "empty"),
        ("[[1]], \"logical_count\": [[2]]", "twice"),
    ] {
        folder.put("load.json", format!("{{\"logical_count\": {counts}}}"));
        folder.fails(&format!("plan load.json {SMALL} --out p.json"), 2, cause);
    }
    folder.put("load.json", "{\"counts\": [[1]]}");
    folder.fails(&format!("plan load.json {SMALL} --out p.json"), 2, "the key is missing");
    folder.put("dump.pt", &include_bytes!("recorder_sample.pt")[..900]);
    folder.fails(
        &format!("plan {DUMP} --out p.json"),
        2,
        "cannot read `logical_count` from dump.pt",
    );
    assert_eq!(folder.text("p.json"), "kept");
}

#[test]
fn impossible_topologies_and_clashing_files_are_refused() {
    let folder = Folder::new();
    for (flags, cause) in [
        ("--slots 7 --gpus 2 --nodes 1", "7 slots cannot be shared equally among 2 GPUs"),
        ("--slots 6 --gpus 3 --nodes 2", "3 GPUs cannot be shared equally among 2 nodes"),
        ("--slots 6 --gpus 0 --nodes 1", "GPUs must be at least 1"),
        ("--slots 2 --gpus 2 --nodes 1", "4 experts do not fit in 2 slots"),
        ("--slots 99999999999 --gpus 1 --nodes 1", "over the limit"),
        (&format!("{SMALL} --groups 3"), "4 experts cannot be shared equally among 3 groups"),
        (&format!("{SMALL} --dead-gpu 2"), "there is no GPU 2"),
        (&format!("{SMALL} --dead-gpu 0"), "4 experts do not fit in 3 slots"),
        (&format!("{SMALL} --max-moves 101%"), "from 0% to 100%"),
        (&format!("{SMALL} --html p.json"), "it is an input, or another output"),
    ] {
        folder.fails(&format!("plan load.json {flags} --out p.json"), 2, cause);
    }
    folder.fails(
        &format!("plan load.json {SMALL} --out ./load.json"),
        2,
        "it is an input, or another output",
    );
    assert!(!folder.0.path().join("p.json").exists());
}

#[test]
fn bad_placements_are_refused_with_their_cause() {
    let folder = Folder::new();
    for (rows, status, cause) in [
        ("[[0, 1, 2, 3]]", 2, "has 4 slots, but --slots is 6"),
        ("[[0, 1, 2, 3, 0, 1.5]]", 2, "1.5 is not an expert id"),
        ("[[0, 1, 2, 3, 0, -2]]", 2, "-2 is not an expert id"),
        ("[[0, 1, 2, 3, 0, 4]]", 2, "layer 1, slot 5: there is no expert 4"),
        ("[[0, 1, 2, 3, 0, -1]]", 2, "its GPU is live"),
        ("[[0, 1, 2, 0, 1, 2]]", 1, "expert 3 has no slot"),
        (&json!(vec![[0, 1, 2, 3, 0, 1]; 3]).to_string(), 2, "it has 3 rows"),
    ] {
        folder.put("p.json", format!("{{\"physical_to_logical_map\": {rows}}}"));
        folder.fails(&format!("score load.json {SMALL} --placement p.json"), status, cause);
    }
}

#[test]
fn the_page_draws_both_placements_and_keeps_names_as_text() {
    let folder = Folder::new();
    folder.put("a&b.json", folder.text("load.json"));
    folder.figures(&format!("plan a&b.json {SMALL} --out p.json --html p.html"));
    let page = folder.text("p.html");
    assert!(page.contains("<h1>Expert placement for a&amp;b.json</h1>"));
    assert!(page.contains("GPU load in layer 1"));
    assert_eq!([page.matches("<svg").count(), page.matches("<rect").count()], [2, 4]);
}
