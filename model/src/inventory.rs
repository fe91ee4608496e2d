//! Sets of resources, and the deltas that carry one set to the next.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::tenants::Page;
use crate::{
    ClusterName, Export, ExportKey, Import, Namespace, NamespaceInfo, NodeInfo, NodeName, PodUid, Service,
    ServiceName, Settings, Slice, SliceKey, Workload,
};

pub trait Resource: PartialEq {
    type Key: Clone + Ord + Hash + Serialize + DeserializeOwned + std::fmt::Debug;
    fn key(&self) -> &Self::Key;
}

macro_rules! resources {
    ($($type:ty => $key:ty, $($field:ident).+;)*) => {$(
        impl Resource for $type {
            type Key = $key;
            fn key(&self) -> &$key {
                &self.$($field).+
            }
        }
    )*};
}

resources! {
    NamespaceInfo => Namespace, name;
    NodeInfo => NodeName, name;
    Workload => PodUid, pod.uid;
    Service => ServiceName, name;
    Slice => SliceKey, key;
    Export => ExportKey, key;
    Import => ServiceName, name;
    Page => u8, index;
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
    pub namespaces: Changes<NamespaceInfo>,
    pub nodes: Changes<NodeInfo>,
    pub exports: Changes<Export>,
    pub imports: Changes<Import>,
    pub tenants: Changes<Page>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it tells only of pods and endpoints.
    pub fn is_churn(&self) -> bool {
        let Self {
            replaces,
            settings,
            workloads: _,
            slices: _,
            services,
            namespaces,
            nodes,
            exports,
            imports,
            tenants,
        } = self;
        let rest =
            [services.len(), namespaces.len(), nodes.len(), exports.len(), imports.len(), tenants.len()];
        replaces.is_empty() && settings.is_none() && rest == [0; 6]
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
    /// Every key that is removed or put.
    pub fn keys(&self) -> impl Iterator<Item = &R::Key> {
        self.remove.iter().chain(self.put.iter().map(|value| value.key()))
    }

    fn len(&self) -> usize {
        self.remove.len() + self.put.len()
    }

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
    pub namespaces: Table<NamespaceInfo>,
    pub nodes: Table<NodeInfo>,
    pub exports: Table<Export>,
    pub imports: Table<Import>,
    pub tenants: Table<Page>,
}

impl Inventory {
    /// Adds to `delta` whatever turns this inventory into `new`.
    pub fn diff(&self, new: &Inventory, delta: &mut Delta) {
        delta.workloads.record(&self.workloads, &new.workloads);
        delta.services.record(&self.services, &new.services);
        delta.slices.record(&self.slices, &new.slices);
        delta.namespaces.record(&self.namespaces, &new.namespaces);
        delta.nodes.record(&self.nodes, &new.nodes);
        delta.exports.record(&self.exports, &new.exports);
        delta.imports.record(&self.imports, &new.imports);
        delta.tenants.record(&self.tenants, &new.tenants);
    }

    /// For the inventory of a single cluster, so a snapshot replaces all of it.
    pub fn apply(&mut self, delta: &Delta) {
        if !delta.replaces.is_empty() {
            *self = Self::default();
        }
        delta.workloads.apply_to(&mut self.workloads);
        delta.services.apply_to(&mut self.services);
        delta.slices.apply_to(&mut self.slices);
        delta.namespaces.apply_to(&mut self.namespaces);
        delta.nodes.apply_to(&mut self.nodes);
        delta.exports.apply_to(&mut self.exports);
        delta.imports.apply_to(&mut self.imports);
        delta.tenants.apply_to(&mut self.tenants);
    }
}
