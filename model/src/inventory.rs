//! Sets of resources, and the deltas that carry one set to the next.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{ClusterName, PodUid, Service, ServiceName, Settings, Slice, SliceKey, Workload};

pub trait Resource: PartialEq {
    type Key: Clone + Ord + Hash + Serialize + DeserializeOwned + std::fmt::Debug;
    fn key(&self) -> &Self::Key;
}

impl Resource for Workload {
    type Key = PodUid;
    fn key(&self) -> &PodUid {
        &self.pod.uid
    }
}

impl Resource for Service {
    type Key = ServiceName;
    fn key(&self) -> &ServiceName {
        &self.name
    }
}

impl Resource for Slice {
    type Key = SliceKey;
    fn key(&self) -> &SliceKey {
        &self.key
    }
}

/// Applied in this order: `replaces`, removals, then everything put.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Delta {
    /// This is a snapshot of these clusters: forget all else that is held about them. Clusters not named
    /// are kept, so a controller that restarts without reaching a peer does not erase that peer.
    pub replaces: Vec<ClusterName>,
    pub settings: Option<Arc<Settings>>,
    pub workloads: Changes<Workload>,
    pub services: Changes<Service>,
    pub slices: Changes<Slice>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Changes<R: Resource> {
    pub remove: Vec<R::Key>,
    pub put: Vec<Arc<R>>,
}

impl<R: Resource> Default for Changes<R> {
    fn default() -> Self {
        Self { remove: Vec::new(), put: Vec::new() }
    }
}

type Table<R> = BTreeMap<<R as Resource>::Key, Arc<R>>;

impl<R: Resource> Changes<R> {
    fn record(&mut self, old: &Table<R>, new: &Table<R>) {
        self.remove.extend(old.keys().filter(|key| !new.contains_key(key)).cloned());
        self.put.extend(new.values().filter(|value| old.get(value.key()) != Some(value)).cloned());
    }

    fn apply_to(&self, table: &mut Table<R>) {
        for key in &self.remove {
            table.remove(key);
        }
        table.extend(self.put.iter().map(|value| (value.key().clone(), value.clone())));
    }
}

/// Resources by key, with no indexes: the controller's form of the mesh.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Inventory {
    pub workloads: Table<Workload>,
    pub services: Table<Service>,
    pub slices: Table<Slice>,
}

impl Inventory {
    /// Adds to `delta` whatever turns this inventory into `new`.
    pub fn diff(&self, new: &Inventory, delta: &mut Delta) {
        delta.workloads.record(&self.workloads, &new.workloads);
        delta.services.record(&self.services, &new.services);
        delta.slices.record(&self.slices, &new.slices);
    }

    /// For the inventory of a single cluster, so a snapshot replaces all of it.
    pub fn apply(&mut self, delta: &Delta) {
        if !delta.replaces.is_empty() {
            *self = Self::default();
        }
        delta.workloads.apply_to(&mut self.workloads);
        delta.services.apply_to(&mut self.services);
        delta.slices.apply_to(&mut self.slices);
    }
}
