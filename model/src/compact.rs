//! Keeping the model small as it is read: each name and each set of labels is held once, and lists have no spare room.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use serde::{Deserialize, Deserializer};

use crate::{Labels, Place};

static TEXTS: LazyLock<Pool<str>> = LazyLock::new(Pool::new);
static LABELS: LazyLock<Pool<Labels>> = LazyLock::new(Pool::new);

/// With the size at which it next forgets what nobody else holds.
struct Pool<T: ?Sized>(Mutex<(HashSet<Arc<T>>, usize)>);

impl<T: ?Sized + Eq + Hash> Pool<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn share(&self, value: &T, keep: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let (all, tidy_at) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.get(value) {
            return known.clone();
        }
        if all.len() >= *tidy_at {
            all.retain(|each| Arc::strong_count(each) > 1);
            *tidy_at = all.len() + all.len() / 4 + 64;
        }
        let kept = keep();
        all.insert(kept.clone());
        kept
    }
}

pub(crate) fn text(text: &str) -> Arc<str> {
    TEXTS.share(text, || text.into())
}

pub(crate) fn place<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Place>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.as_deref().map(text))
}

pub(crate) fn labels<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Labels>, D::Error> {
    let labels = Arc::new(Labels::deserialize(from)?);
    Ok(LABELS.share(&labels, || labels.clone()))
}

pub(crate) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    Vec::deserialize(from).map(exact)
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
        let pool = Pool::<u32>::new();
        let held = pool.share(&0, || 0.into());
        (1..10_000).for_each(|number| drop(pool.share(&number, || number.into())));
        assert!(Arc::ptr_eq(&held, &pool.share(&0, || 0.into())));
        assert!(pool.0.lock().unwrap().0.len() < 100);
    }
}
