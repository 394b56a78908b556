//! The CPU twin of `ownership.cu`: the path without a GPU, and the kernel's oracle.

use batchloom_invariants::FaultKind;

use super::{Claims, Fault, KINDS, Report, RowClaim, claims::checksum};

// A page's marks: the ways in which it has been listed.
const FREE: u8 = 1;
const CACHED: u8 = 2;
const PRIVATE: u8 = 4;
const SHARED: u8 = 8;
const FREE_AGAIN: u8 = 16;
const HELD_AGAIN: u8 = 32;

/// Whether a page with these marks is a fault of this kind.
fn shows(kind: FaultKind, marks: u8) -> bool {
    let any = |wanted: u8| marks & wanted != 0;
    match kind {
        FaultKind::DoubleFree => any(FREE_AGAIN),
        FaultKind::UseAfterFree => any(FREE) && any(CACHED | PRIVATE | SHARED),
        FaultKind::TwoOwners => any(HELD_AGAIN) || (any(PRIVATE) && any(CACHED | SHARED)),
        FaultKind::Lost => !any(FREE | CACHED | PRIVATE),
        _ => false,
    }
}

/// A row's live entries, as far as the table has them.
#[derive(Clone, Copy)]
struct LiveRow<'a> {
    claim: &'a RowClaim,
    pages: &'a [u32],
}

impl<'a> LiveRow<'a> {
    fn new(claim: &'a RowClaim, row: &'a [u32]) -> Self {
        let tail = row.get(claim.first as usize..).unwrap_or_default();
        Self { claim, pages: tail.get(..claim.entries as usize).unwrap_or(tail) }
    }

    fn shared_and_private(self) -> (&'a [u32], &'a [u32]) {
        self.pages.split_at(self.pages.len().min(self.claim.shared as usize))
    }

    fn matches(self) -> bool {
        self.pages.len() == self.claim.entries as usize
            && checksum(self.claim.first, self.pages) == self.claim.checksum
    }
}

fn host_lists(claims: &Claims) -> [(u8, &[u32]); 3] {
    [(FREE, claims.free()), (CACHED, claims.cached()), (PRIVATE, claims.held())]
}

/// Audits a page table in host memory. It keeps one byte a page between audits.
#[derive(Debug, Default)]
pub struct Auditor {
    marks: Vec<u8>,
}

impl Auditor {
    /// Compares `claims` with the table whose rows `row` returns.
    ///
    /// Entries outside a row's live range are not read. For a row that it lacks, `row` returns
    /// an empty slice.
    pub fn check<'t>(&mut self, claims: &Claims, row: impl Fn(u32) -> &'t [u32]) -> Report {
        let rows = claims.rows().iter().map(|claim| LiveRow::new(claim, row(claim.row)));
        if self.is_clean(claims, rows.clone()) {
            return Report::default();
        }
        self.diagnose(claims, &rows.collect::<Vec<_>>())
    }

    fn cleared_marks(&mut self, claims: &Claims) -> &mut [u8] {
        self.marks.clear();
        self.marks.resize(claims.total() as usize + 1, 0);
        &mut self.marks
    }

    /// If as many ids are held as the pool has, and each page is among them, none is doubled or
    /// out of range. So a healthy pool costs one store a page, with no look at earlier marks.
    fn is_clean<'a>(
        &mut self,
        claims: &Claims,
        mut rows: impl Iterator<Item = LiveRow<'a>> + Clone,
    ) -> bool {
        let marks = self.cleared_marks(claims);
        let private = rows.clone().map(|row| (PRIVATE, row.shared_and_private().1));
        let lists = host_lists(claims).into_iter().map(|(mark, ids)| stamp(marks, mark, ids));
        let listed = lists.sum::<usize>();
        let in_rows = private.map(|(mark, ids)| stamp(marks, mark, ids)).sum::<usize>();
        let is_cached = |&page: &u32| marks.get(page as usize) == Some(&CACHED);
        listed + in_rows == claims.total() as usize
            && !marks[1..].contains(&0)
            && rows.all(|row| row.matches() && row.shared_and_private().0.iter().all(is_cached))
    }

    #[cold]
    fn diagnose(&mut self, claims: &Claims, rows: &[LiveRow<'_>]) -> Report {
        let marks = self.cleared_marks(claims);
        let in_rows = rows.iter().flat_map(|row| {
            let (shared, private) = row.shared_and_private();
            [(SHARED, shared), (PRIVATE, private)]
        });
        let lists: Vec<_> = host_lists(claims).into_iter().chain(in_rows).collect();
        for &(mark, ids) in &lists {
            let again = match mark {
                FREE => FREE_AGAIN,
                SHARED => 0,
                _ => HELD_AGAIN,
            };
            for &id in ids {
                if let Some(marks) = marks.get_mut(id as usize) {
                    *marks |= if *marks & mark == 0 { mark } else { again };
                }
            }
        }
        let ids = || lists.iter().flat_map(|&(_, ids)| ids).copied();
        let rows_where = |wanted: &dyn Fn(&LiveRow<'_>) -> bool| {
            let found = || rows.iter().filter(|row| wanted(row)).map(|row| row.claim.row);
            (found().count() as u64, found().min().zip(found().max()).map(Into::into))
        };
        Report::new(KINDS.map(|kind| {
            let (count, page) = match kind {
                FaultKind::TableMismatch => {
                    let (count, rows) = rows_where(&|row| !row.matches());
                    return Fault { kind, count, page: None, rows };
                }
                FaultKind::OutOfRange => count_and_lowest(ids().filter(|&id| id > claims.total())),
                FaultKind::ReservedZero => count_and_lowest(ids().filter(|&id| id == 0)),
                _ => {
                    let pages = 1..=claims.total();
                    count_and_lowest(pages.filter(|&page| shows(kind, marks[page as usize])))
                }
            };
            let rows = page.and_then(|page| rows_where(&|row| row.pages.contains(&page)).1);
            Fault { kind, count, page, rows }
        }))
    }
}

/// Overwrites the marks of `ids`, and returns how many ids there are.
fn stamp(marks: &mut [u8], mark: u8, ids: &[u32]) -> usize {
    let mut stamp_one = |&id: &u32| {
        if let Some(marks) = marks.get_mut(id as usize) {
            *marks = mark;
        }
    };
    // Fixed chunks make the compiler unroll, which it will not do for a loop with a branch.
    let (chunks, rest) = ids.as_chunks::<8>();
    chunks.iter().for_each(|chunk| chunk.iter().for_each(&mut stamp_one));
    rest.iter().for_each(stamp_one);
    ids.len()
}

fn count_and_lowest(ids: impl Iterator<Item = u32>) -> (u64, Option<u32>) {
    ids.fold((0, None), |(count, lowest), id| (count + 1, Some(id.min(lowest.unwrap_or(id)))))
}
