//! `batchloom audit`.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn healthy() -> Value {
    let row = |id| json!({"owner": {"request": id}, "row": id, "committed": 3, "allocated": 3, "width": 8});
    json!({
        "version": 1,
        "step": 1200,
        "pools": [{"pool": "full", "total": 7, "free": [1, 2]}, {"pool": "window", "total": 2, "free": []}],
        "cached": [{"node": 9, "pool": "full", "locks": 2, "pages": [3]}],
        "owners": [
            {"owner": {"request": 1}, "pool": "full", "shared": [3], "pages": [4, 5]},
            {"owner": {"request": 2}, "pool": "full", "shared": [3], "pages": [6, 7]},
            {"owner": {"request": 1}, "pool": "window", "pages": [1]},
            {"owner": {"request": 2}, "pool": "window", "pages": [2]},
        ],
        "rows": [row(1), row(2)],
    })
}

/// The healthy snapshot, with one value replaced.
fn with(pointer: &str, value: Value) -> Value {
    let mut snapshot = healthy();
    *snapshot.pointer_mut(pointer).unwrap() = value;
    snapshot
}

/// The command on a machine with no GPU, whatever this one has.
fn without_gpu() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn audit(mut command: Command, snapshot: impl ToString, args: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::with_suffix("-state.json").unwrap();
    std::fs::write(&file, snapshot.to_string()).unwrap();
    command.arg("audit").arg(file.path()).args(args).output().unwrap()
}

fn result(output: &Output, status: i32) -> Value {
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_refused(output: &Output, causes: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &[][..]), "{message}");
    assert!(causes.iter().all(|cause| message.contains(cause)), "{causes:?} not in {message}");
}

#[test]
fn a_healthy_snapshot_passes_and_the_path_is_named() {
    let outcome = result(&audit(without_gpu(), healthy(), &["--json"]), 0);
    assert_eq!((&outcome["violations"], &outcome["device"]), (&json!(0), &json!("cpu")));
    let text = String::from_utf8(audit(without_gpu(), healthy(), &[]).stdout).unwrap();
    let ending = "Holdings at step 1,200: no violation\nPage table (cpu): no violation\n";
    assert!(text.ends_with(ending), "{text}");
}

#[test]
fn both_audits_name_a_page_with_two_owners() {
    for (pointer, pool, page) in
        [("/owners/1/pages/0", "full", 4), ("/owners/3/pages/0", "window", 1)]
    {
        let outcome = result(&audit(without_gpu(), with(pointer, json!(page)), &["--json"]), 1);
        for finding in [&outcome["findings"][0], &outcome["table_findings"][0]] {
            let named = ["kind", "pool", "ids", "owners"].map(|key| &finding[key]);
            let owners = json!([{"request": 1}, {"request": 2}]);
            assert_eq!(json!(named), json!(["two_owners", pool, [page], owners]));
        }
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (snapshot, cause) in [
        (String::new(), "EOF"),
        ("{\n\"version\": 1,\n\"pols\": []}".into(), "unknown field `pols`"),
        (with("/version", json!(2)).to_string(), "version 2"),
        (with("/pools/0/free/0", json!(-1)).to_string(), "`-1`, expected u32 at line 1"),
        (with("/pools/0/total", json!(u32::MAX)).to_string(), "over the limit"),
    ] {
        assert_refused(&audit(without_gpu(), snapshot, &[]), &["-state.json", cause]);
    }
}

#[test]
fn cuda_without_a_gpu_is_a_clear_error() {
    let output = audit(without_gpu(), healthy(), &["--device", "cuda"]);
    assert_refused(&output, &["--device cuda failed", "CUDA"]);
}

mod stand_in {
    use super::*;
    use crate::driver::on_stand_in;

    #[test]
    #[ignore = "needs the stand-in driver: cargo xtask test"]
    fn the_kernel_runs_by_default_and_agrees_with_the_cpu() {
        for (snapshot, status) in [
            (healthy(), 0),
            (with("/owners/1/pages", json!([4, 0, 99, 1])), 1),
            (with("/owners/3/pages", json!([1])), 1),
            (with("/rows/1/row", json!(1)), 1),
            (with("/rows", json!([])), 0),
        ] {
            let mut kernel = result(&audit(on_stand_in(), &snapshot, &["--json"]), status);
            let cpu = result(&audit(on_stand_in(), &snapshot, &["--json", "--device=cpu"]), status);
            assert_eq!(kernel["device"], "cuda: stand-in driver (no GPU)");
            kernel["device"] = json!("cpu");
            assert_eq!(kernel, cpu);
        }
    }

    #[test]
    #[ignore = "needs the stand-in driver: cargo xtask test"]
    fn a_table_too_large_for_the_device_falls_to_the_cpu_unless_cuda_was_asked_for() {
        let snapshot = with("/rows/1/row", json!(u32::MAX));
        let output = audit(on_stand_in(), &snapshot, &["--json"]);
        assert_eq!(result(&output, 0)["device"], "cpu");
        assert!(String::from_utf8_lossy(&output.stderr).contains("using the CPU"));
        assert_refused(&audit(on_stand_in(), &snapshot, &["--device=cuda"]), &["over the limit"]);
    }
}
