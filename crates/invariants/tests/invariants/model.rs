//! The audit against a plain model, on random states with random damage.

use std::collections::BTreeMap;

use batchloom_invariants::{CheckConfig, Checker, FaultKind, Owner, PoolKind, Snapshot};
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::engine::{Engine, Role};

/// Lists made of runs, rising and falling, of lengths around those where the audit changes method.
fn healthy() -> impl Strategy<Value = Engine> {
    let run = (prop_oneof![1..4u32, 14..20u32, 1..150u32], any::<bool>(), 0..8usize, any::<u8>());
    vec(run, 1..12).prop_map(|runs| {
        let owners = [Owner::Request(1), Owner::Request(2), Owner::Session(3), Owner::Deferred(4)];
        let nodes = (0..3).map(|locks| Role::Cached { node: locks.into(), locks });
        let roles = [Role::Free].into_iter().chain(nodes).chain(owners.map(Role::Owned));
        let mut lists: Vec<_> = roles.map(|role| (role, Vec::new())).collect();
        let mut total = 0;
        for (len, falls, list, place) in runs {
            let run = (1..=len).map(|at| total + if falls { len + 1 - at } else { at });
            let ids = &mut lists[list].1;
            let at = if place < 200 { ids.len() } else { ids.len() / 2 };
            ids.splice(at..at, run);
            total += len;
        }
        let (once, twice) = (lists[2].1.clone(), lists[3].1.clone());
        lists.push((Role::Borrowed(owners[0]), [&twice[..], &once].concat()));
        lists.push((Role::Borrowed(owners[3]), twice.into_iter().rev().collect()));
        Engine::new(PoolKind::Full, total, lists)
    })
}

/// Any engine, with counters that may or may not have followed the damage.
pub(crate) fn damaged() -> impl Strategy<Value = Engine> {
    let damage = (0..7u8, any::<Index>(), any::<Index>(), any::<Index>());
    (healthy(), vec(damage, 0..3), any::<bool>()).prop_map(|(mut engine, damages, recount)| {
        for (how, list, place, id) in damages {
            let id = id.index(engine.figures.total as usize + 3) as u32;
            let (role, ids) = list.get_mut(&mut engine.lists);
            let (at, last) = (place.index(ids.len().max(1)), ids.len().saturating_sub(1));
            match (how, role) {
                (0, _) => ids.insert(at, id),
                (1, Role::Cached { locks, .. }) => *locks ^= 1,
                _ if ids.is_empty() => {}
                (2, _) => drop(ids.remove(at)),
                (3, _) => ids.swap(at, last / 2),
                (4, _) => ids.iter_mut().for_each(|moved| *moved = moved.wrapping_sub(id % 20)),
                _ => ids[at] = id,
            }
        }
        if recount {
            engine.figures = engine.recount();
        }
        engine
    })
}

/// The ids at fault, by kind, from looking at each id alone.
fn expected(engine: &Engine) -> BTreeMap<FaultKind, Vec<u32>> {
    let mut roles: BTreeMap<u32, Vec<Role>> =
        (1..=engine.figures.total).map(|id| (id, Vec::new())).collect();
    for (role, ids) in &engine.lists {
        ids.iter().for_each(|&id| roles.entry(id).or_default().push(*role));
    }
    let mut faults = BTreeMap::<_, Vec<_>>::new();
    for (id, roles) in roles {
        let (mut free, mut owned, mut read, mut locks) = (0, 0, 0, Vec::new());
        for role in roles {
            match role {
                Role::Free => free += 1,
                Role::Owned(_) => owned += 1,
                Role::Borrowed(_) => read += 1,
                Role::Cached { locks: count, .. } => locks.push(count),
            }
        }
        let held = owned + locks.len();
        let sole_node = locks.first().filter(|_| held == 1);
        let rules = match id {
            0 => vec![(FaultKind::ReservedZero, true)],
            _ if id > engine.figures.total => vec![(FaultKind::OutOfRange, true)],
            _ => vec![
                (FaultKind::DoubleFree, free > 1),
                (FaultKind::UseAfterFree, free > 0 && (held > 0 || read > 0)),
                (FaultKind::TwoOwners, held > 1 || (owned > 0 && read > 0)),
                (FaultKind::Lost, free + held == 0),
                (FaultKind::LeakedLock, sole_node.is_some_and(|&locks| locks > read)),
                (FaultKind::MissingLock, sole_node.is_some_and(|&locks| locks < read)),
            ],
        };
        for (kind, _) in rules.into_iter().filter(|rule| rule.1) {
            faults.entry(kind).or_default().push(id);
        }
    }
    faults
}

proptest! {
    #[test]
    fn the_audit_finds_exactly_what_the_model_finds(engines in vec(damaged(), 1..5)) {
        // One checker for all, since its buffers must carry nothing over.
        let mut checker = Checker::new(CheckConfig::default());
        for engine in engines {
            let findings = checker.audit(&engine).err().map_or(Vec::new(), |violation| violation.findings);
            let expected = expected(&engine);
            let has = |kind| findings.iter().any(|found| found.kind == kind);
            prop_assert_eq!(has(FaultKind::CounterDrift), engine.figures != engine.recount());
            prop_assert_eq!(has(FaultKind::Equation), !engine.figures.balanced());
            let mut counts = BTreeMap::new();
            for found in findings.iter().filter(|found| found.kind < FaultKind::CounterDrift) {
                *counts.entry(found.kind).or_insert(0) += found.count as usize;
                prop_assert!(found.ids.iter().all(|id| expected[&found.kind].contains(id)));
            }
            prop_assert_eq!(counts, expected.iter().map(|(&kind, ids)| (kind, ids.len())).collect());
            // Only a fault may cost a second pass.
            prop_assert_eq!(engine.times_listed.get(), if findings.is_empty() { 1 } else { 2 });
        }
    }

    #[test]
    fn a_saved_snapshot_gives_the_same_findings_as_the_engine(engine in damaged()) {
        let text = serde_json::to_string(&Snapshot::take(&engine, 3)).unwrap();
        let snapshot: Snapshot = serde_json::from_str(&text).unwrap();
        let mut checker = Checker::new(CheckConfig::default());
        prop_assert_eq!(checker.audit(&snapshot), checker.audit(&engine));
        prop_assert_eq!(snapshot.step(), 3);
    }
}
