//! An interval tree that does not use the heap, as the existing crates do. Hooks in `malloc` use
//! it.

use super::mapped_vec::MappedVec;
use nix::errno::Errno;
use std::ops::{Index, IndexMut, Range};

/// Names an interval for as long as it is in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(u32);

impl Id {
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The treap's heap priority: a hash of the id, which keeps the tree shallow.
    fn priority(self) -> u64 {
        fastrand::Rng::with_seed(self.0.into()).u64(..)
    }
}

type Link = Option<Id>;

#[derive(Clone, Copy)]
struct Node<T> {
    start: usize,
    end: usize,
    /// The highest end in this subtree.
    max_end: usize,
    left: Link,
    /// In a vacant node, the next vacant one.
    right: Link,
    value: T,
}

/// A treap, in the order of the intervals' starts and then their ids.
pub struct IntervalTree<T: Copy> {
    nodes: MappedVec<Node<T>>,
    root: Link,
    vacant: Link,
}

impl<T: Copy> Default for IntervalTree<T> {
    fn default() -> Self {
        Self { nodes: MappedVec::default(), root: None, vacant: None }
    }
}

/// A cursor over the intervals that overlap a range. It stays valid while the tree changes.
pub struct Overlaps {
    range: Range<usize>,
    after: Option<(usize, Id)>,
}

impl Overlaps {
    pub fn of(range: Range<usize>) -> Self {
        Self { range, after: None }
    }

    /// The next interval that shares an address with the range.
    pub fn next<T: Copy>(&mut self, tree: &IntervalTree<T>) -> Option<Id> {
        let id = tree.search(tree.root.filter(|_| !self.range.is_empty()), self)?;
        self.after = Some(tree.key(id));
        Some(id)
    }
}

impl<T: Copy> IntervalTree<T> {
    pub fn insert(&mut self, range: Range<usize>, value: T) -> Result<Id, Errno> {
        let node = Node { start: 0, end: 0, max_end: 0, left: None, right: None, value };
        let id = match self.vacant {
            Some(id) => {
                self.vacant = std::mem::replace(&mut self.nodes[id.index()], node).right;
                id
            }
            None => self.nodes.push(node).map(|()| Id(self.nodes.len() as u32 - 1))?,
        };
        self.link(id, range);
        Ok(id)
    }

    pub fn remove(&mut self, id: Id) {
        self.root = self.unlink(self.root, id);
        self.nodes[id.index()].right = self.vacant.replace(id);
    }

    pub fn range(&self, id: Id) -> Range<usize> {
        self.nodes[id.index()].start..self.nodes[id.index()].end
    }

    pub fn set_range(&mut self, id: Id, range: Range<usize>) {
        self.root = self.unlink(self.root, id);
        self.link(id, range);
    }

    /// The intervals that share an address with `range`, by their starts.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = Id> {
        let mut overlaps = Overlaps::of(range);
        std::iter::from_fn(move || overlaps.next(self))
    }

    /// The lowest part of `range` that intervals cover with no gap.
    pub fn first_run(&self, range: Range<usize>) -> Option<Range<usize>> {
        let mut intervals = self.overlapping(range.clone()).map(|id| self.range(id));
        let mut run = intervals.next()?;
        while let Some(next) = intervals.next().filter(|next| next.start <= run.end) {
            run.end = run.end.max(next.end);
        }
        Some(run.start.max(range.start)..run.end.min(range.end))
    }

    fn key(&self, id: Id) -> (usize, Id) {
        (self.nodes[id.index()].start, id)
    }

    fn search(&self, tree: Link, wanted: &Overlaps) -> Link {
        let (id, Overlaps { range, after }) = (tree?, wanted);
        let node = &self.nodes[id.index()];
        if node.max_end <= range.start {
            return None;
        }
        let is_new = Some(self.key(id)) > *after;
        match self.search(node.left.filter(|_| is_new), wanted) {
            Some(found) => Some(found),
            None if node.start >= range.end => None,
            None if is_new && node.end > range.start => Some(id),
            None => self.search(node.right, wanted),
        }
    }

    fn link(&mut self, id: Id, range: Range<usize>) {
        let node = &mut self.nodes[id.index()];
        (node.start, node.end) = (range.start, range.end);
        let alone = self.with_children(id, None, None);
        let (below, above) = self.split(self.root, self.key(id));
        let below = self.join(below, alone);
        self.root = self.join(below, above);
    }

    fn unlink(&mut self, tree: Link, id: Id) -> Link {
        let top = tree?;
        let Node { mut left, mut right, .. } = self.nodes[top.index()];
        match self.key(id).cmp(&self.key(top)) {
            std::cmp::Ordering::Equal => return self.join(left, right),
            std::cmp::Ordering::Less => left = self.unlink(left, id),
            std::cmp::Ordering::Greater => right = self.unlink(right, id),
        }
        self.with_children(top, left, right)
    }

    /// Divides a tree into what comes before `key`, and the rest.
    fn split(&mut self, tree: Link, key: (usize, Id)) -> (Link, Link) {
        let Some(top) = tree else { return (None, None) };
        let Node { left, right, .. } = self.nodes[top.index()];
        if self.key(top) < key {
            let (below, above) = self.split(right, key);
            (self.with_children(top, left, below), above)
        } else {
            let (below, above) = self.split(left, key);
            (below, self.with_children(top, above, right))
        }
    }

    fn join(&mut self, below: Link, above: Link) -> Link {
        let (Some(low), Some(high)) = (below, above) else { return below.or(above) };
        if low.priority() > high.priority() {
            let right = self.join(self.nodes[low.index()].right, above);
            self.with_children(low, self.nodes[low.index()].left, right)
        } else {
            let left = self.join(below, self.nodes[high.index()].left);
            self.with_children(high, left, self.nodes[high.index()].right)
        }
    }

    fn with_children(&mut self, id: Id, left: Link, right: Link) -> Link {
        let max_end = |child: Link| child.map_or(0, |child| self.nodes[child.index()].max_end);
        let of_children = max_end(left).max(max_end(right));
        let node = &mut self.nodes[id.index()];
        (node.left, node.right, node.max_end) = (left, right, node.end.max(of_children));
        Some(id)
    }
}

impl<T: Copy> Index<Id> for IntervalTree<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        &self.nodes[id.index()].value
    }
}

impl<T: Copy> IndexMut<Id> for IntervalTree<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.nodes[id.index()].value
    }
}

#[cfg(test)]
mod tests {
    use super::{Id, IntervalTree};
    use std::ops::Range;

    #[test]
    fn it_agrees_with_a_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut tree, mut list) = (IntervalTree::default(), Vec::<(Id, Range<usize>)>::new());
        for _ in 0..3000 {
            let [changed, asked] = [(); 2].map(|()| {
                let start = random.usize(..4000);
                start..start + random.usize(1..40)
            });
            let place = random.usize(..list.len().max(1));
            match random.u8(..4) {
                0 if !list.is_empty() => tree.remove(list.swap_remove(place).0),
                1 if !list.is_empty() => {
                    tree.set_range(list[place].0, changed.clone());
                    list[place].1 = changed;
                }
                _ => list.push((tree.insert(changed.clone(), ()).unwrap(), changed)),
            }
            let mut expected = list.clone();
            expected.retain(|(_, range)| range.start < asked.end && asked.start < range.end);
            expected.sort_by_key(|(id, range)| (range.start, *id));
            let found = tree.overlapping(asked.clone()).map(|id| (id, tree.range(id)));
            assert_eq!(found.collect::<Vec<_>>(), expected);
            let is_covered = |at: &usize| expected.iter().any(|(_, range)| range.contains(at));
            let run = asked.clone().skip_while(|at| !is_covered(at)).take_while(is_covered);
            assert!(tree.first_run(asked).unwrap_or(0..0).eq(run));
        }
    }
}
