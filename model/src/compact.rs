//! Keeping the model small as it is read: each name, node and set of labels is held once, and lists have no spare room.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use arcstr::ArcStr;
use foldhash::HashSet;
use serde::{Deserialize, Deserializer};

use crate::{Labels, Node, Place};

static TEXTS: LazyLock<Pool<ArcStr>> =
    LazyLock::new(|| Pool::new(|text| ArcStr::strong_count(text) != Some(1)));
static LABELS: LazyLock<Pool<Arc<Labels>>> = LazyLock::new(|| Pool::new(is_shared));
static NODES: LazyLock<Pool<Arc<Node>>> = LazyLock::new(|| Pool::new(is_shared));

struct Pool<T> {
    /// With the size at which it next forgets what nobody else holds.
    all: Mutex<(HashSet<T>, usize)>,
    is_held: fn(&T) -> bool,
}

fn is_shared<T>(value: &Arc<T>) -> bool {
    Arc::strong_count(value) > 1
}

impl<T: Clone + Eq + Hash> Pool<T> {
    fn new(is_held: fn(&T) -> bool) -> Self {
        Self { all: Mutex::default(), is_held }
    }

    fn share<V: ?Sized + Eq + Hash>(&self, value: &V, keep: impl FnOnce() -> T) -> T
    where
        T: Borrow<V>,
    {
        let (all, tidy_at) = &mut *self.all.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.get(value) {
            return known.clone();
        }
        if all.len() >= *tidy_at {
            all.retain(self.is_held);
            *tidy_at = all.len() + all.len() / 4 + 64;
        }
        let kept = keep();
        all.insert(kept.clone());
        kept
    }
}

pub(crate) fn text(text: &str) -> ArcStr {
    TEXTS.share(text, || text.into())
}

pub(crate) fn node<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Node>, D::Error> {
    Node::deserialize(from).map(|node| NODES.share(&node, || node.clone().into()))
}

pub(crate) fn place<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Place>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.as_deref().map(text))
}

pub(crate) fn labels<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Labels>, D::Error> {
    Labels::deserialize(from).map(|labels| LABELS.share(&labels, || labels.clone().into()))
}

pub(crate) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>, L: From<Vec<T>> + AsRef<[T]>>(
    from: D,
) -> Result<L, D::Error> {
    Vec::deserialize(from).map(|list| exact(list).into())
}

/// An allocator may leave a block where it is when asked to shrink it, so this moves out of it.
pub(crate) fn exact<T>(mut list: Vec<T>) -> Vec<T> {
    if list.len() == list.capacity() {
        return list;
    }
    let mut exact = Vec::with_capacity(list.len());
    exact.append(&mut list);
    exact
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_shares_what_is_held_and_forgets_the_rest() {
        let pool = Pool::<Arc<u32>>::new(is_shared);
        let held = pool.share(&0, || 0.into());
        (1..10_000).for_each(|number| drop(pool.share(&number, || number.into())));
        assert!(Arc::ptr_eq(&held, &pool.share(&0, || 0.into())));
        assert!(pool.all.lock().unwrap().0.len() < 100);
    }
}
