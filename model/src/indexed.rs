//! The indexes of a [`crate::Mesh`], which share structure with their earlier versions.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use rpds::HashTrieMapSync as Map;

use crate::{Changes, Resource};

/// Resources by key and by address. An address has a list, because a new pod can be given one before the old
/// pod is reported gone, and Services can share a load balancer.
#[derive(Debug, Clone)]
pub(crate) struct Indexed<R: Resource> {
    pub by_key: Map<R::Key, Arc<R>>,
    pub by_ip: Map<IpAddr, Vec<Arc<R>>>,
    addresses: fn(&R) -> Vec<IpAddr>,
}

impl<R: Resource> Indexed<R> {
    pub fn new(addresses: fn(&R) -> Vec<IpAddr>) -> Self {
        Self { by_key: Map::default(), by_ip: Map::default(), addresses }
    }

    pub fn at(&self, ip: IpAddr) -> &[Arc<R>] {
        listed(&self.by_ip, &ip)
    }

    pub fn reuse_in(&self, changes: &mut Changes<R>) {
        for value in &mut changes.put {
            if let Some(held) = self.by_key.get(value.key()).filter(|held| *held == value) {
                *value = held.clone();
            }
        }
    }

    pub fn apply(&mut self, changes: &Changes<R>, is_snapshot: bool) {
        if is_snapshot && !self.by_key.is_empty() {
            let kept: HashSet<_> = changes.put.iter().map(|value| value.key()).collect();
            let gone: Vec<_> = self.by_key.keys().filter(|key| !kept.contains(key)).cloned().collect();
            gone.iter().for_each(|key| self.remove(key));
        }
        changes.remove.iter().for_each(|key| self.remove(key));
        for value in &changes.put {
            match self.by_key.get(value.key()) {
                Some(held) if Arc::ptr_eq(held, value) => continue,
                Some(_) => self.remove(value.key()),
                None => {}
            }
            (self.addresses)(value).iter().for_each(|ip| list(&mut self.by_ip, ip, value));
            self.by_key.insert_mut(value.key().clone(), value.clone());
        }
    }

    fn remove(&mut self, key: &R::Key) {
        for ip in self.by_key.get(key).map(|old| (self.addresses)(old)).unwrap_or_default() {
            unlist(&mut self.by_ip, &ip, |held| held.key() == key);
        }
        self.by_key.remove_mut(key);
    }
}

pub(crate) fn listed<'a, K: Eq + Hash, V>(index: &'a Map<K, Vec<Arc<V>>>, key: &K) -> &'a [Arc<V>] {
    index.get(key).map_or(&[], Vec::as_slice)
}

pub(crate) fn list<K: Clone + Eq + Hash, V>(index: &mut Map<K, Vec<Arc<V>>>, key: &K, value: &Arc<V>) {
    match index.get_mut(key) {
        Some(values) => values.push(value.clone()),
        None => index.insert_mut(key.clone(), vec![value.clone()]),
    }
}

pub(crate) fn unlist<K: Clone + Eq + Hash, V>(
    index: &mut Map<K, Vec<Arc<V>>>,
    key: &K,
    is_it: impl Fn(&V) -> bool,
) {
    let Some(values) = index.get_mut(key) else { return };
    values.retain(|value| !is_it(value));
    if values.is_empty() {
        index.remove_mut(key);
    }
}
