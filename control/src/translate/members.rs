//! A namespace's workloads and slices. They are most of the mesh and nearly all of its changes, so each is
//! translated again only when something that it depends on has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use causeway_model::{ClusterName, Delta, Inventory, Name, NodeName, Resource, Slice, Workload};
use causeway_wire::control::Failing;

use super::links::{Link, Linked, Touched};
use super::workloads::{self, Remarks};
use super::{Frame, Scope, slices};
use crate::custom::Notes;
use crate::objects::{self, Kind};
use crate::policy::access;

/// What workloads and slices depend on, outside their namespace.
pub struct Site<'a> {
    pub cluster: &'a ClusterName,
    pub nodes: &'a BTreeMap<Name, objects::Node>,
    pub failing: &'a BTreeMap<NodeName, Failing>,
    /// Without them, only its last translation tells whether a pod was enrolled.
    pub has_pod_conditions: bool,
}

/// Each goes by the name of its object.
#[derive(Default)]
pub struct Members {
    pub workloads: BTreeMap<Name, Arc<Workload>>,
    slices: BTreeMap<Name, Arc<Slice>>,
    remarks: BTreeMap<Name, Remarks>,
}

/// The pods and slices to translate again.
pub struct Stale {
    pods: BTreeSet<Name>,
    slices: BTreeSet<Name>,
}

/// The members that were translated again.
#[derive(Default)]
pub struct Revision {
    pub before: Inventory,
    pub after: Inventory,
    pub alters_notes: bool,
}

impl Stale {
    pub fn all(scope: &Scope, members: &Members) -> Self {
        Self {
            pods: scope.pods.keys().chain(members.workloads.keys()).cloned().collect(),
            slices: scope.slices.keys().chain(members.slices.keys()).cloned().collect(),
        }
    }

    pub fn after(pods: Touched, slices: Touched, scope: &Scope, frame: &Frame) -> Self {
        let listing = scope.slices.names_at(pods.links.iter().copied());
        let expecting = pods.links.iter().filter_map(|link| frame.expecting.get(link)).flatten().copied();
        let expecting = scope.slices.names_at(expecting);

        // A folder's manifests can give two pods one UID, and then one hides the other.
        let mut links: Vec<_> = pods.links.into_iter().filter(|link| matches!(link, Link::Uid(_))).collect();
        let of_listing = listing.iter().filter_map(|name| scope.slices.get(name)).map(Linked::links);
        for of_slice in of_listing.chain([Vec::from_iter(slices.links)]) {
            if of_slice.iter().any(|link| frame.marking.contains(link)) {
                links.extend(of_slice);
            }
        }
        Self {
            pods: pods.names.into_iter().chain(scope.pods.names_at(links)).collect(),
            slices: slices.names.into_iter().chain(listing).chain(expecting).collect(),
        }
    }
}

impl Revision {
    pub fn add_to(&self, delta: &mut Delta) {
        self.before.diff(&self.after, delta);
    }
}

impl Members {
    pub fn revise(&mut self, mut stale: Stale, site: &Site<'_>, scope: &Scope, frame: &Frame) -> Revision {
        let Revision { mut before, mut after, mut alters_notes } = Revision::default();
        for name in stale.pods {
            let (object, mut remarks) = (scope.pods.get(&name), Remarks::default());
            let last = self.workloads.get(&name).map(Arc::as_ref);
            let new =
                object.and_then(|pod| workloads::translate(pod, last, site, scope, frame, &mut remarks));
            if let Some(pod) = object.filter(|_| new.as_ref() != last) {
                stale.slices.extend(scope.slices.names_at(pod.links()));
            }
            let remarks = Some(remarks).filter(|remarks| *remarks != Remarks::default());
            alters_notes |= self.remarks.remove(&name) != remarks;
            self.remarks.extend(remarks.map(|remarks| (name.clone(), remarks)));
            replace(&mut self.workloads, name, new, [&mut before.workloads, &mut after.workloads]);
        }
        for name in stale.slices {
            let object = scope.slices.get(&name);
            let new = object.and_then(|slice| slices::translate(slice, &self.workloads, site, scope, frame));
            replace(&mut self.slices, name, new, [&mut before.slices, &mut after.slices]);
        }
        Revision { before, after, alters_notes }
    }

    pub fn report(&self, scope: &Scope, frame: &Frame, notes: &mut Notes) {
        for Remarks { warnings, event, .. } in self.remarks.values() {
            notes.warnings.extend(warnings.iter().cloned());
            notes.events.extend(event.clone());
        }
        let unguarded: Vec<_> = self
            .remarks
            .iter()
            .filter_map(|(name, remarks)| Some((name, &**remarks.unguarded.as_ref()?)))
            .collect();
        let policies = frame.info().into_iter().flat_map(|info| &info.access);
        for (object, policy) in scope.of_kind(Kind::AccessPolicy).zip(policies) {
            access::report(object, policy, &unguarded, notes);
        }
    }
}

/// One that has not changed is kept, since the hub shares it.
fn replace<R: Resource>(
    members: &mut BTreeMap<Name, Arc<R>>,
    name: Name,
    new: Option<R>,
    [before, after]: [&mut BTreeMap<R::Key, Arc<R>>; 2],
) {
    let old = members.remove(&name);
    let new = new.map(|new| old.clone().filter(|old| **old == new).unwrap_or_else(|| Arc::new(new)));
    before.extend(old.map(|old| (old.key().clone(), old)));
    after.extend(new.clone().map(|new| (new.key().clone(), new)));
    members.extend(new.map(|new| (name, new)));
}
