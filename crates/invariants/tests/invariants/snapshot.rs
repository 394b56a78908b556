//! Snapshots as another engine would write them.

use batchloom_invariants::{CheckConfig, Checker, FaultKind, Snapshot};
use serde_json::{Value, json};

fn written() -> Value {
    json!({
        "version": 1,
        "pools": [{"pool": "full", "total": 6, "free": [5, 6]}],
        "cached": [{"node": 3, "pool": "full", "locks": 1, "pages": [1, 2]}],
        "owners": [{"owner": {"request": 7}, "pool": "full", "shared": [1, 2], "pages": [3, 4]}],
        "rows": [{"owner": {"request": 7}, "row": 1, "committed": 250, "allocated": 256, "width": 4096}],
    })
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Vec<FaultKind>, String> {
    let mut json = written();
    edit(&mut json);
    let snapshot: Snapshot = serde_json::from_value(json).map_err(|error| error.to_string())?;
    let violations = Checker::new(CheckConfig::default()).audit(&snapshot).err().into_iter();
    Ok(violations.flat_map(|violation| violation.findings).map(|found| found.kind).collect())
}

#[test]
fn counters_are_optional_and_checked_when_given() {
    assert_eq!(edited(|_| {}), Ok(vec![]));
    assert_eq!(edited(|json| json["pools"][0]["counters"] = json!({"available": 2})), Ok(vec![]));
    let at_the_limit = json!([{"pool": "rows", "total": 1 << 26, "free": []}]);
    assert!(
        serde_json::from_value::<Snapshot>(json!({"version": 1, "pools": at_the_limit})).is_ok()
    );
    let drifted = edited(|json| json["pools"][0]["counters"] = json!({"available": 3}));
    assert_eq!(drifted, Ok(vec![FaultKind::CounterDrift, FaultKind::Equation]));
    let freed = edited(|json| json["pools"][0]["free"][0] = json!(4));
    assert_eq!(freed, Ok(vec![FaultKind::UseAfterFree, FaultKind::Lost]));
}

#[test]
fn malformed_snapshots_are_refused_with_the_cause() {
    let pool = written()["pools"][0].clone();
    for (place, value, cause) in [
        ("/version", json!(2), "version 2 is not supported"),
        ("/pools", json!([]), "declares no pool"),
        ("/pools", json!([pool, pool]), "the full pool is declared twice"),
        (
            "/pools/0/total",
            json!(4_000_000_000u32),
            "total of 4000000000 is over the limit of 67108864",
        ),
        ("/owners/0/pool", json!("window"), "request 7 lists ids of the window pool"),
        ("/cached/0/pool", json!("state"), "cache node 3 lists ids of the state pool"),
        ("/cached/0", json!({"node": 3, "pool": "full", "lock": 1}), "unknown field `lock`"),
    ] {
        let error = edited(|json| *json.pointer_mut(place).unwrap() = value).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
