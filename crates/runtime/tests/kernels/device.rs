//! The ownership kernel against its twin, through cudarc, on the stand-in driver or a real one.
#![expect(unsafe_code, reason = "these tests play an engine that holds raw CUDA handles")]

use batchloom_invariants::{FaultKind, Owner};
use batchloom_runtime::{
    cuda::{CudaError, Device, DeviceAuditor, DeviceTable, TableView},
    ownership::Report,
};
use cudarc::driver::DevicePtr;
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::{
    engine::{Engine, host_waits},
    state::{self, Request, State},
};

fn write_all(table: &mut DeviceTable, state: &State) {
    table.apply((0..).zip(&state.table).map(|(row, pages)| (row, 0, &pages[..]))).unwrap();
}

fn table_of(device: &Device, state: &State) -> DeviceTable {
    let (rows, width) = (state.table.len() as u32, state.table[0].len() as u32);
    let mut table = DeviceTable::new(device, rows, width).unwrap();
    write_all(&mut table, state);
    table
}

fn audit<'t>(
    auditor: &mut DeviceAuditor,
    state: &State,
    table: impl Into<TableView<'t>>,
) -> Report {
    auditor.start(&state.claims(), table).unwrap();
    auditor.wait().unwrap().unwrap()
}

fn kinds(report: &Report) -> Vec<FaultKind> {
    report.faults().iter().map(|fault| fault.kind).collect()
}

/// One auditor takes every case, so that anything left over from an audit shows in the next.
#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn the_kernel_reports_what_the_twin_does() {
    let device = Device::open().unwrap();
    let auditor = std::cell::RefCell::new(DeviceAuditor::new(&device).unwrap());
    proptest!(|(state in state::damaged())| {
        let report = audit(&mut auditor.borrow_mut(), &state, &table_of(&device, &state));
        prop_assert_eq!(report, state.twin_report());
    });
}

/// More pages, tiles and writes than a grid has threads, with every kind of fault many times.
#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_pool_larger_than_the_grid_is_audited_whole() {
    let device = Device::open().unwrap();
    let entries = if host_waits().is_some() { 300 } else { 40_000 };
    let pages = |row: u32| (row * entries..(row + 1) * entries).collect();
    let request = |row| Request { row, first: 0, shared: vec![1, 2, 3], private: pages(row) };
    let mut state = State {
        total: 41 * entries - 1,
        free: (5..entries).collect(),
        cached: vec![1, 2, 3],
        deferred: vec![4],
        requests: (1..=40).map(request).collect(),
        ..State::small()
    }
    .with_table();
    let mut auditor = DeviceAuditor::new(&device).unwrap();
    assert!(audit(&mut auditor, &state, &table_of(&device, &state)).is_clean());

    state.free.extend(5..100);
    for (row, pages) in (0..).zip(&mut state.table) {
        pages[290..295].copy_from_slice(&[0, u32::MAX - row, 5 + row, 4, entries + row]);
    }
    let report = audit(&mut auditor, &state, &table_of(&device, &state));
    assert_eq!(report.faults().len(), 7);
    assert_eq!(report, state.twin_report());
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_fault_in_the_devices_copy_alone_is_found() {
    let (device, state) = (Device::open().unwrap(), State::small());
    let mut table = table_of(&device, &state);
    table.apply([(2, 3, &[3][..])]).unwrap();
    let report = audit(&mut DeviceAuditor::new(&device).unwrap(), &state, &table);

    assert!(state.twin_report().is_clean());
    assert_eq!(
        kinds(&report),
        [FaultKind::UseAfterFree, FaultKind::TableMismatch, FaultKind::Lost]
    );
    let findings = report.findings(&state.claims());
    assert_eq!(
        findings.iter().map(|finding| &finding.ids[..]).collect::<Vec<_>>(),
        [[3], [2], [12]]
    );
    assert!(findings.iter().all(|finding| finding.owners == [Owner::Request(98)]));
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn an_engines_table_is_audited_in_order_on_its_stream() {
    let (engine, mut state) = (Engine::new(), State::small());
    state.table[1][3] = 10;
    let mut cells = engine.stream.clone_htod(&state.table.concat()).unwrap();
    // SAFETY: `cells` holds three rows of five, and outlives the auditor.
    let table = unsafe { TableView::from_raw(cells.device_ptr(&engine.stream).0, 3, 5) };
    let mut auditor = DeviceAuditor::new(&engine.device).unwrap();

    auditor.start(&state.claims(), table).unwrap();
    engine.stream.memset_zeros(&mut cells).unwrap();
    assert_eq!(auditor.wait().unwrap().unwrap(), state.twin_report());
    assert!(kinds(&audit(&mut auditor, &state, table)).contains(&FaultKind::ReservedZero));

    drop(auditor);
    assert_eq!(engine.stream.clone_dtoh(&cells).unwrap(), [0; 15], "the stream is still usable");
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn one_graph_audits_claims_of_any_size() {
    const ROWS: usize = 6;
    const WIDTH: usize = 3010;
    let engine = Engine::new();
    let table = DeviceTable::new(&engine.device, ROWS as u32, WIDTH as u32).unwrap();
    let mut auditor = DeviceAuditor::new(&engine.device).unwrap();
    // SAFETY: the graph is dropped first, and is launched only after an upload.
    let graph = engine.capture(|| unsafe { auditor.enqueue(&table) }.unwrap());
    let parts = std::cell::RefCell::new((table, auditor));

    proptest!(|(mut state in state::damaged())| {
        let (table, auditor) = &mut *parts.borrow_mut();
        state.table.resize(ROWS, Vec::new());
        state.table.iter_mut().for_each(|row| row.resize(WIDTH, 0));
        write_all(table, &state);
        auditor.upload(&state.claims()).unwrap();
        graph.launch().unwrap();
        auditor.watch().unwrap();
        prop_assert_eq!(auditor.wait().unwrap().unwrap(), state.twin_report());
    });
    drop(graph);
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn calls_that_a_graph_would_freeze_are_refused() {
    let (engine, state) = (Engine::new(), State::small());
    let mut table = table_of(&engine.device, &state);
    let mut auditor = DeviceAuditor::new(&engine.device).unwrap();
    engine.capture(|| {
        assert_eq!(table.apply([(1, 0, &[1][..])]), Err(CudaError::Capturing));
        assert_eq!(auditor.start(&state.claims(), &table), Err(CudaError::Capturing));
        assert_eq!(auditor.watch(), Err(CudaError::Capturing));
    });
    assert!(audit(&mut auditor, &state, &table).is_clean());
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn steps_never_wait_for_the_device() {
    let (device, state) = (Device::open().unwrap(), State::small());
    let mut table = DeviceTable::new(&device, 3, 4096).unwrap();
    let mut auditor = DeviceAuditor::new(&device).unwrap();
    let (waits, mut reports) = (host_waits(), 0);
    for step in 0.. {
        // Row 0 belongs to nobody. Its growing deltas outgrow the staging buffers.
        table.apply([(0, 0, &vec![9; 1 << step.min(12)][..])]).unwrap();
        write_all(&mut table, &state);
        if !auditor.is_pending() {
            auditor.start(&state.claims(), &table).unwrap();
        }
        if let Some(report) = auditor.poll().unwrap() {
            assert!(report.is_clean());
            reports += 1;
        }
        if reports == 10 {
            break;
        }
    }
    assert_eq!(host_waits(), waits);
    write_all(&mut table, &state);
    device.synchronize().unwrap();
    assert_eq!(host_waits(), waits.map(|waits| waits + 1), "a wait would have been counted");
}

/// Nothing is read between steps, so each step's staging must survive the steps after it.
#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn deltas_apply_in_order_even_where_they_overlap() {
    const WIDTH: usize = 40;
    let engine = Engine::new();
    let delta = (0..3u32, any::<Index>(), vec(any::<u32>(), 0..=WIDTH));
    proptest!(|(steps in vec(vec(delta, 0..5), 0..24))| {
        let mut table = DeviceTable::new(&engine.device, 3, WIDTH as u32).unwrap();
        let mut model = [0; 3 * WIDTH];
        for deltas in &steps {
            let deltas = deltas.iter().map(|(row, start, pages)| {
                let start = start.index(WIDTH - pages.len() + 1);
                model[*row as usize * WIDTH + start..][..pages.len()].copy_from_slice(pages);
                (*row, start as u32, &pages[..])
            });
            table.apply(deltas).unwrap();
        }
        prop_assert_eq!(engine.read::<u32>(table.address(), model.len()), model);
    });
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn a_refused_call_changes_nothing() {
    let (engine, mut state) = (Engine::new(), State::small());
    let mut table = table_of(&engine.device, &state);
    for (row, start) in [(3, 0), (2, 4), (0, u32::MAX), (u32::MAX, 0)] {
        let refusal = table.apply([(1, 0, &[6][..]), (row, start, &[6, 6])]);
        let end = u64::from(start) + 2;
        assert_eq!(refusal, Err(CudaError::OutsideTable { row, start, end, rows: 3, width: 5 }));
    }
    assert_eq!(engine.read::<u32>(table.address(), 15), state.table.concat());

    let mut auditor = DeviceAuditor::new(&engine.device).unwrap();
    assert_eq!((auditor.poll(), auditor.wait()), (Ok(None), Ok(None)));
    assert_eq!(auditor.watch(), Err(CudaError::NoAudit));
    let elsewhere = table_of(&Device::open().unwrap(), &state);
    assert_eq!(auditor.start(&state.claims(), &elsewhere), Err(CudaError::OtherStream));

    state.free.pop();
    auditor.start(&state.claims(), &table).unwrap();
    assert_eq!(auditor.start(&State::small().claims(), &table), Err(CudaError::Busy));
    assert_eq!(kinds(&auditor.wait().unwrap().unwrap()), [FaultKind::Lost]);
    auditor.watch().unwrap();
    assert_eq!(auditor.wait(), Err(CudaError::NoAudit), "an old report is not given twice");

    let too_large = DeviceTable::new(&engine.device, 1 << 16, 1 << 16).unwrap_err();
    assert_eq!(too_large, CudaError::TooLarge { what: "table entries", count: 1 << 32 });
    assert!(matches!(Device::open_nth(u16::MAX), Err(CudaError::Driver { code: 101, .. })));
}

#[test]
#[ignore = "needs a CUDA driver: cargo xtask test"]
fn work_in_flight_survives_a_move_to_another_thread_and_a_drop() {
    let (device, state) = (Device::open().unwrap(), State::small());
    let mut auditor = DeviceAuditor::new(&device).unwrap();
    auditor.start(&state.claims(), &table_of(&device, &state)).unwrap();
    let worker = std::thread::spawn(move || {
        let report = auditor.wait().unwrap().unwrap();
        auditor.start(&state.claims(), &table_of(&device, &state)).unwrap();
        report
    });
    assert!(worker.join().unwrap().is_clean());
}
