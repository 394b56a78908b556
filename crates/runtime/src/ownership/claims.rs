//! What the host believes about one pool, in the flat form that the kernel reads.

use std::ops::Range;

use batchloom_invariants::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse};

/// Sums `pages`, the first of which is in `column`, each weighted by its column.
///
/// The weights are distinct and not zero, so changing one entry or swapping two always changes
/// the sum. `weight` in `ownership.cu` is the same function.
pub(super) fn checksum(column: u32, pages: &[u32]) -> u64 {
    const GOLDEN: u32 = 0x9E37_79B1;
    let mut spread = column.wrapping_mul(GOLDEN);
    pages.iter().fold(0, |sum, &page| {
        spread = spread.wrapping_add(GOLDEN);
        sum.wrapping_add(u64::from(page) * u64::from(spread ^ (spread >> 15)))
    })
}

/// What one row of the table should hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RowClaim {
    /// The row's index in the table.
    pub row: u32,
    /// Who uses the row.
    pub owner: Owner,
    /// The column of the first live entry: 0, unless a sliding window has moved on.
    pub first: u32,
    /// How many of the live entries, from the first, are cached pages. The rest are private.
    pub shared: u32,
    /// The number of live entries.
    pub entries: u32,
    /// A digest of the live entries and their columns.
    pub checksum: u64,
}

/// In the order in which a row is worked out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
enum Role {
    /// Only a count of full-attention pages, which tells where a window ends.
    Extent,
    Borrowed,
    Owned,
}

/// The ids of one call to the ledger.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
struct Span {
    owner: Owner,
    role: Role,
    /// Where they are in `Claims::listed`.
    ids: Range<usize>,
    /// The row and column of the first, if the owner has a row.
    place: Option<(u32, u32)>,
}

impl Span {
    fn len(&self) -> u32 {
        u32::try_from(self.ids.len()).unwrap_or(u32::MAX)
    }
}

/// Who should hold each id of one pool, and what each row of its table should contain.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Claims {
    pool: PoolKind,
    total: u32,
    free: Vec<u32>,
    cached: Vec<u32>,
    held: Vec<u32>,
    rows: Vec<RowClaim>,
    /// Each cache node, and where its ids end in `cached`.
    nodes: Vec<(u64, usize)>,
    listed: Vec<u32>,
    spans: Vec<Span>,
}

impl Default for Claims {
    fn default() -> Self {
        Self {
            pool: PoolKind::Full,
            total: 0,
            free: Vec::new(),
            cached: Vec::new(),
            held: Vec::new(),
            rows: Vec::new(),
            nodes: Vec::new(),
            listed: Vec::new(),
            spans: Vec::new(),
        }
    }
}

impl Claims {
    /// Replaces these claims with those of `holdings` on `pool`, reusing the buffers.
    ///
    /// Only the full and window pools have a table. In the others, every owned id counts as held.
    pub fn gather(&mut self, pool: PoolKind, holdings: &impl Holdings) {
        (self.pool, self.total) = (pool, 0);
        for ids in [&mut self.free, &mut self.cached, &mut self.held, &mut self.listed] {
            ids.clear();
        }
        self.rows.clear();
        self.nodes.clear();
        self.spans.clear();
        holdings.list(&mut Gatherer(self));
        self.lay_out_rows();
    }

    /// The ledger's calls come in any order, so rows can be worked out only at the end.
    fn lay_out_rows(&mut self) {
        self.rows.sort_unstable_by_key(|claim| (claim.owner, claim.row));
        self.spans.sort_unstable_by_key(|span| (span.owner, span.role, span.ids.start));
        let mut rows = self.rows.iter_mut().peekable();
        for spans in self.spans.chunk_by_mut(|a, b| a.owner == b.owner) {
            let owner = spans[0].owner;
            while rows.next_if(|claim| claim.owner < owner).is_some() {}
            let Some(claim) = rows.next_if(|claim| claim.owner == owner) else {
                for span in spans.iter().filter(|span| span.role == Role::Owned) {
                    self.held.extend_from_slice(&self.listed[span.ids.clone()]);
                }
                continue;
            };
            let count = |role| {
                let spans = spans.iter().filter(|span| span.role == role);
                spans.map(Span::len).fold(0, u32::saturating_add)
            };
            claim.shared = count(Role::Borrowed);
            claim.entries = claim.shared.saturating_add(count(Role::Owned));
            claim.first = count(Role::Extent).saturating_sub(claim.entries);
            let mut column = claim.first;
            for span in spans.iter_mut().filter(|span| span.role != Role::Extent) {
                let part = checksum(column, &self.listed[span.ids.clone()]);
                claim.checksum = claim.checksum.wrapping_add(part);
                span.place = Some((claim.row, column));
                column = column.saturating_add(span.len());
            }
        }
        self.spans.retain(|span| span.role != Role::Extent);
    }

    /// The pool that these claims are about.
    pub fn pool(&self) -> PoolKind {
        self.pool
    }

    /// The pool's ids are `1..=total`.
    pub fn total(&self) -> u32 {
        self.total
    }

    /// The free list.
    pub fn free(&self) -> &[u32] {
        &self.free
    }

    /// The ids that the prefix cache holds.
    pub fn cached(&self) -> &[u32] {
        &self.cached
    }

    /// The ids whose owner has no row, such as deferred frees.
    pub fn held(&self) -> &[u32] {
        &self.held
    }

    /// The rows in use, ordered by owner.
    pub fn rows(&self) -> &[RowClaim] {
        &self.rows
    }

    /// The `(row, start, pages)` writes that turn an empty table into the expected one.
    pub fn deltas(&self) -> impl Iterator<Item = (u32, u32, &[u32])> {
        self.spans.iter().filter_map(|span| {
            let (row, column) = span.place?;
            Some((row, column, self.listed.get(span.ids.clone())?))
        })
    }

    /// Everyone who, by the host's account, holds or borrows `id`.
    pub(super) fn holders(&self, id: u32) -> impl Iterator<Item = Owner> {
        let has_id = move |span: &&Span| {
            self.listed.get(span.ids.clone()).is_some_and(|ids| ids.contains(&id))
        };
        let places = self.cached.iter().enumerate().filter(move |&(_, &cached)| cached == id);
        let nodes = places.filter_map(|(at, _)| {
            let &(node, _) = self.nodes.get(self.nodes.partition_point(|&(_, end)| end <= at))?;
            Some(Owner::CacheNode(node))
        });
        nodes.chain(self.spans.iter().filter(has_id).map(|span| span.owner))
    }
}

struct Gatherer<'a>(&'a mut Claims);

impl Gatherer<'_> {
    fn span(&mut self, pool: PoolKind, owner: Owner, role: Role, ids: &[u32]) {
        let claims = &mut *self.0;
        let start = claims.listed.len();
        let role = match (pool, claims.pool) {
            _ if ids.is_empty() => return,
            (listed, wanted) if listed == wanted => {
                claims.listed.extend_from_slice(ids);
                role
            }
            (PoolKind::Full, PoolKind::Window) => Role::Extent,
            _ => return,
        };
        claims.spans.push(Span { owner, role, ids: start..start + ids.len(), place: None });
    }
}

impl Ledger for Gatherer<'_> {
    fn pool(&mut self, figures: &PoolFigures) {
        if figures.pool == self.0.pool {
            self.0.total = figures.total;
        }
    }

    fn free(&mut self, pool: PoolKind, ids: &[u32]) {
        if pool == self.0.pool {
            self.0.free.extend_from_slice(ids);
        }
    }

    fn owned(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]) {
        self.span(pool, owner, Role::Owned, ids);
    }

    fn cached(&mut self, pool: PoolKind, node: u64, _locks: u32, ids: &[u32]) {
        if pool == self.0.pool {
            self.0.cached.extend_from_slice(ids);
            self.0.nodes.push((node, self.0.cached.len()));
        }
    }

    fn borrowed(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]) {
        self.span(pool, owner, Role::Borrowed, ids);
    }

    fn row(&mut self, owner: Owner, RowUse { row, .. }: RowUse) {
        if matches!(self.0.pool, PoolKind::Full | PoolKind::Window) {
            self.0.rows.push(RowClaim { row, owner, first: 0, shared: 0, entries: 0, checksum: 0 });
        }
    }

    fn broken_tree(&mut self, _node: u64, _what: &str) {}
}
