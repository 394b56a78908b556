//! An engine's holdings and page table as plain lists, with ways to damage them.

use batchloom_invariants::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse};
use batchloom_runtime::ownership::{Auditor, Claims, Report};
use proptest::{collection::vec, prelude::*, sample::Index};

#[derive(Debug, Clone)]
pub(crate) struct Request {
    pub(crate) row: u32,
    /// Pages that have left the window. Always 0 in the full pool.
    pub(crate) first: usize,
    pub(crate) shared: Vec<u32>,
    pub(crate) private: Vec<u32>,
}

impl Request {
    /// Owners run against the order of rows, so that mixing up the two shows.
    pub(crate) fn owner(&self) -> Owner {
        Owner::Request(100 - u64::from(self.row))
    }

    pub(crate) fn pages(&self) -> Vec<u32> {
        [&self.shared[..], &self.private].concat()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct State {
    pub(crate) pool: PoolKind,
    pub(crate) total: u32,
    pub(crate) free: Vec<u32>,
    pub(crate) cached: Vec<u32>,
    pub(crate) deferred: Vec<u32>,
    pub(crate) requests: Vec<Request>,
    /// Dense: every row has one width.
    pub(crate) table: Vec<Vec<u32>>,
}

impl State {
    /// Twelve pages: 1-3 free, 4-6 cached in node 0, 7 deferred, and the rest in rows 1 and 2.
    pub(crate) fn small() -> Self {
        let requests = vec![
            Request { row: 1, first: 0, shared: vec![4, 5], private: vec![8, 9] },
            Request { row: 2, first: 0, shared: vec![4], private: vec![10, 11, 12] },
        ];
        let (free, cached, deferred) = (vec![1, 2, 3], vec![4, 5, 6], vec![7]);
        Self { pool: PoolKind::Full, total: 12, free, cached, deferred, requests, table: vec![] }
            .with_table()
    }

    /// Fills dead entries with a page that is in use, as a real table would.
    pub(crate) fn with_table(mut self) -> Self {
        let ends = self.requests.iter().map(|request| request.first + request.pages().len());
        self.table = vec![vec![1; ends.max().unwrap_or(0) + 1]; self.requests.len() + 1];
        for request in &self.requests {
            let pages = request.pages();
            self.table[request.row as usize][request.first..][..pages.len()]
                .copy_from_slice(&pages);
        }
        self
    }

    pub(crate) fn claims(&self) -> Claims {
        let mut claims = Claims::default();
        claims.gather(self.pool, self);
        claims
    }

    pub(crate) fn row(&self, row: u32) -> &[u32] {
        self.table.get(row as usize).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn twin_report(&self) -> Report {
        Auditor::default().check(&self.claims(), |row| self.row(row))
    }

    fn damage(&mut self, how: u8, at: Index, other: Index, id: u32) {
        let list = match how % 3 {
            0 => &mut self.free,
            1 => &mut self.cached,
            _ => &mut self.deferred,
        };
        let live = |request: &Request| {
            let (row, columns) = (request.row as usize, 0..request.pages().len());
            columns.map(|column| (row, request.first + column)).collect::<Vec<_>>()
        };
        let mut cells: Vec<_> = self.requests.iter().flat_map(live).collect();
        cells.retain(|&(row, column)| self.table.get(row).is_some_and(|row| column < row.len()));
        match how {
            0..3 => list.push(id),
            3..6 if !list.is_empty() => drop(list.remove(at.index(list.len()))),
            6..9 if !cells.is_empty() => self.table[at.get(&cells).0][at.get(&cells).1] = id,
            9 if !cells.is_empty() => {
                let (&(row_a, a), &(row_b, b)) = (at.get(&cells), other.get(&cells));
                (self.table[row_a][a], self.table[row_b][b]) =
                    (self.table[row_b][b], self.table[row_a][a]);
            }
            10 if self.table.len() > 1 => drop(self.table.pop()),
            11 => self.table.iter_mut().for_each(|row| row.truncate(1 + at.index(row.len()))),
            _ => {}
        }
    }
}

impl Holdings for State {
    /// Splits and interleaves its lists, as a ledger allows.
    fn list(&self, ledger: &mut dyn Ledger) {
        ledger.pool(&PoolFigures::new(self.pool, self.total));
        ledger.pool(&PoolFigures::new(PoolKind::State, 2));
        ledger.free(PoolKind::State, &[1, 2]);
        for request in &self.requests {
            ledger.owned(self.pool, request.owner(), &request.private[..request.private.len() / 2]);
        }
        self.free.chunks(100).for_each(|ids| ledger.free(self.pool, ids));
        for (node, ids) in (0..).zip(self.cached.chunks(3)) {
            ledger.cached(self.pool, node, 0, ids);
        }
        ledger.owned(self.pool, Owner::Deferred(7), &self.deferred);
        for request in &self.requests {
            let (owner, row) = (request.owner(), request.row);
            ledger.row(owner, RowUse { row, committed: 0, allocated: 0, width: 0 });
            ledger.owned(self.pool, owner, &request.private[request.private.len() / 2..]);
            request.shared.chunks(5).for_each(|ids| ledger.borrowed(self.pool, owner, ids));
            if self.pool == PoolKind::Window {
                ledger.owned(
                    PoolKind::Full,
                    owner,
                    &vec![1; request.first + request.pages().len()],
                );
            }
        }
    }
}

/// Mostly tiny pools, where faults collide, and some with rows of several of the kernel's tiles.
pub(crate) fn healthy() -> impl Strategy<Value = State> {
    let pages = prop_oneof![3 => 0..40u32, 1 => 40..3000u32]
        .prop_flat_map(|total| Just(Vec::from_iter(1..=total)).prop_shuffle());
    let requests = vec((0..5usize, any::<Index>(), any::<Index>()), 0..6);
    (pages, requests, any::<[Index; 2]>(), any::<bool>()).prop_map(
        |(mut free, requests, [cached, deferred], window)| {
            let total = free.len() as u32;
            let mut take = |share: Index| free.split_off(free.len() - share.index(free.len() + 1));
            let cached = take(cached);
            let requests = (1..).zip(requests).map(|(row, (first, shared, private))| Request {
                row,
                first: if window { first } else { 0 },
                shared: cached[..shared.index(cached.len() + 1)].to_vec(),
                private: take(private),
            });
            let requests = requests.collect();
            let deferred = take(deferred);
            let pool = if window { PoolKind::Window } else { PoolKind::Full };
            State { pool, total, free, cached, deferred, requests, table: vec![] }.with_table()
        },
    )
}

/// A state with up to four faults, in the host's lists or only in the table.
pub(crate) fn damaged() -> impl Strategy<Value = State> {
    let faults = vec((0..12u8, any::<[Index; 3]>()), 0..5);
    (healthy(), faults).prop_map(|(mut state, faults)| {
        for (how, [at, other, id]) in faults {
            // From -1, which a table of signed entries may hold, to just past the pool.
            let id = (id.index(state.total as usize + 4) as u32).wrapping_sub(1);
            state.damage(how, at, other, id);
        }
        state
    })
}
