//! Nodes, and the arena that holds them.

use std::ops::{Index, IndexMut};

use batchloom_pool_alloc::{Full, Held, PoolId, Window};

use crate::{MediaSpan, Namespace, Saved, Token, Usage, hash::stable_hash};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(pub(super) u32);

impl NodeId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// An entry of the table of edges. It carries its hash, so that the table can grow without a cache
/// miss for each node.
#[derive(Debug, Clone, Copy)]
pub(super) struct Edge {
    pub(super) child: NodeId,
    pub(super) hash: u32,
}

impl Edge {
    /// The table reads both ends of a hash.
    #[inline]
    pub(super) fn widen(hash: u32) -> u64 {
        u64::from(hash) << 32 | u64::from(hash)
    }
}

/// A component of a node, with its own locks and its own eviction order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Pages,
    Window,
    State,
}

impl Part {
    pub(super) const ALL: [Self; 3] = [Self::Pages, Self::Window, Self::State];

    pub(super) fn of(pool: PoolId) -> Option<Self> {
        match pool {
            PoolId::Full => Some(Self::Pages),
            PoolId::Window => Some(Self::Window),
            PoolId::State | PoolId::Checkpoint => Some(Self::State),
            PoolId::Row => None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct PerPart<T>([T; 3]);

impl<T> Index<Part> for PerPart<T> {
    type Output = T;
    #[inline]
    fn index(&self, part: Part) -> &T {
        &self.0[part as usize]
    }
}

impl<T> IndexMut<Part> for PerPart<T> {
    #[inline]
    fn index_mut(&mut self, part: Part) -> &mut T {
        &mut self.0[part as usize]
    }
}

/// A run of whole pages. A root has none, and stands for a namespace.
#[derive(Debug, Default)]
pub(super) struct Node {
    pub(super) parent: Option<NodeId>,
    pub(super) children: u32,
    /// Pages from the root to the end of this node.
    pub(super) end: u32,
    /// Files the node among the edges, or stands for a root's namespace. It never decides a hit.
    pub(super) hash: u64,
    /// The pages' tokens and, with bigram keys, the one after them.
    pub(super) tokens: Vec<Token>,
    /// Spans that start in the first page. Any other span begins a node of its own.
    pub(super) media: Box<[MediaSpan]>,
    /// On the first salted node below unsalted ones: the salt's root, which counts it as a child.
    pub(super) salt: Option<NodeId>,
    pub(super) pages: Held<Full>,
    /// The hash of each page, if it has been reported in an event.
    pub(super) reported: Vec<u64>,
    /// Window pages for the last of `pages`; those before are tombstones. A locked window is whole.
    pub(super) window: Held<Window>,
    /// The recurrent state exactly at the end of the node.
    pub(super) state: Option<Saved>,
    pub(super) locks: PerPart<u32>,
    pub(super) usage: Usage,
    pub(super) window_used: u64,
    pub(super) state_used: u64,
    /// Invalidated: it lives only until its locks go.
    pub(super) stale: bool,
    /// Set on a root that lookups can still reach.
    pub(super) namespace: Option<Box<Namespace>>,
}

impl Node {
    /// The number of pages.
    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.pages.len().0
    }

    #[inline]
    pub(super) fn start(&self) -> u32 {
        self.end - self.len()
    }

    /// The pool and ids of one component.
    #[inline]
    pub(super) fn ids(&self, part: Part) -> (PoolId, &[u32]) {
        match (part, &self.state) {
            (Part::Pages, _) => (PoolId::Full, self.pages.raw()),
            (Part::Window, _) => (PoolId::Window, self.window.raw()),
            (Part::State, Some(saved)) => (saved.pool(), saved.raw()),
            (Part::State, None) => (PoolId::State, &[]),
        }
    }

    pub(super) fn is_loose_leaf(&self) -> bool {
        self.children == 0 && self.locks == PerPart::default()
    }

    /// Whether eviction may take from this component now.
    #[inline]
    pub(super) fn is_candidate(&self, part: Part) -> bool {
        let free = if part == Part::Pages { self.is_loose_leaf() } else { self.locks[part] == 0 };
        free && !self.ids(part).1.is_empty()
    }
}

/// Nodes by id. The ids of removed nodes are reused.
#[derive(Debug, Default)]
pub(super) struct Arena {
    nodes: Vec<Option<Node>>,
    vacant: Vec<NodeId>,
}

impl Arena {
    pub(super) fn insert(&mut self, node: Node) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            NodeId(self.nodes.len() as u32 - 1)
        });
        self.nodes[id.index()] = Some(node);
        id
    }

    pub(super) fn remove(&mut self, id: NodeId) -> Option<Node> {
        self.nodes[id.index()].take().inspect(|_| self.vacant.push(id))
    }

    pub(super) fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.index())?.as_ref()
    }

    /// One more than the highest id in use.
    pub(super) fn bound(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        (0..).zip(&self.nodes).filter_map(|(id, node)| Some((NodeId(id), node.as_ref()?)))
    }

    /// A hash of the namespace and media that begin with `node`, or zero if none do.
    pub(super) fn context(&self, node: &Node) -> u64 {
        let root = node.salt.or(node.parent.filter(|_| node.start() == 0));
        let media = if node.media.is_empty() { 0 } else { stable_hash(&node.media) };
        root.map_or(0, |root| self[root].hash) ^ media
    }

    /// `id`, its parent, and so on to the root.
    pub(super) fn upwards(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        let with_node = |id| (id, &self[id]);
        std::iter::successors(Some(with_node(id)), move |(_, node)| node.parent.map(with_node))
    }
}

impl Index<NodeId> for Arena {
    type Output = Node;
    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        self.nodes[id.index()].as_ref().expect("a lock or a child keeps its node alive")
    }
}

impl IndexMut<NodeId> for Arena {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.index()].as_mut().expect("a lock or a child keeps its node alive")
    }
}
