//! Pods and EndpointSlices, indexed by what joins them, so that a change finds what it concerns without a search.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use causeway_model::{Name, spread};

use super::SERVICE_NAME;
use crate::objects;

/// Each holds a hash, so a match is only a candidate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Link {
    Pod(u64),
    Uid(u64),
    Address(u64),
    Service(u64),
    /// A label of a pod that has no address yet.
    Waiting(u64),
}

impl Link {
    pub fn pod(name: &str) -> Self {
        Self::Pod(spread(name))
    }

    pub fn address(ip: IpAddr) -> Self {
        Self::Address(spread(ip))
    }

    pub fn service(name: &str) -> Self {
        Self::Service(spread(name))
    }

    pub fn waiting(key: &str, value: &str) -> Self {
        Self::Waiting(spread((key, value)))
    }
}

pub trait Linked: PartialEq {
    fn links(&self) -> Vec<Link>;
}

impl Linked for objects::Pod {
    fn links(&self) -> Vec<Link> {
        let labels = self.metadata.labels.iter().filter(|_| self.is_waiting());
        [Link::pod(self.metadata.name.as_str()), Link::Uid(spread(self.uid()))]
            .into_iter()
            .chain(self.ips().map(Link::address))
            .chain(labels.map(|(key, value)| Link::waiting(key, value)))
            .collect()
    }
}

impl Linked for objects::EndpointSlice {
    fn links(&self) -> Vec<Link> {
        let of_endpoints = self.endpoints.iter().flat_map(|endpoint| {
            endpoint
                .addresses
                .iter()
                .copied()
                .map(Link::address)
                .chain([Link::pod(&endpoint.target_ref.name)])
        });
        of_endpoints.chain(self.metadata.label(SERVICE_NAME).map(Link::service)).collect()
    }
}

#[derive(Debug)]
pub struct Table<T> {
    objects: BTreeMap<Name, T>,
    /// No name is `None`, which is only where a link's range starts.
    index: BTreeSet<(Link, Option<Name>)>,
    touched: Touched,
}

/// The objects that have changed, and the links of every version that they have had meanwhile.
#[derive(Debug, Default)]
pub struct Touched {
    pub names: BTreeSet<Name>,
    pub links: BTreeSet<Link>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), index: BTreeSet::new(), touched: Touched::default() }
    }
}

impl<T> std::ops::Deref for Table<T> {
    type Target = BTreeMap<Name, T>;

    fn deref(&self) -> &Self::Target {
        &self.objects
    }
}

impl<T: Linked> Table<T> {
    /// `None` is a deletion. Returns whether anything changed.
    pub fn set(&mut self, name: &Name, object: Option<T>) -> bool {
        if self.objects.get(name) == object.as_ref() {
            return false;
        }
        let (old, new) = (self.objects.remove(name), object.iter().flat_map(T::links));
        for link in old.iter().flat_map(T::links) {
            self.index.remove(&(link, Some(name.clone())));
            self.touched.links.insert(link);
        }
        for link in new {
            self.index.insert((link, Some(name.clone())));
            self.touched.links.insert(link);
        }
        self.objects.extend(object.map(|object| (name.clone(), object)));
        self.touched.names.insert(name.clone());
        true
    }

    pub fn take_touched(&mut self) -> Touched {
        std::mem::take(&mut self.touched)
    }

    pub fn names_at(&self, links: impl IntoIterator<Item = Link>) -> BTreeSet<Name> {
        let at = |link| self.index.range((link, None)..).take_while(move |(each, _)| *each == link);
        links.into_iter().flat_map(at).filter_map(|(_, name)| name.clone()).collect()
    }

    /// In the order of their names.
    pub fn at(&self, links: impl IntoIterator<Item = Link>) -> impl DoubleEndedIterator<Item = &T> {
        self.names_at(links).into_iter().filter_map(|name| self.objects.get(&name))
    }
}
