//! Bringing a [`Mesh`] up to date, and with it the routes that depend on what changed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use super::Mesh;
use crate::indexed::{list, listed, unlist};
use crate::route::{Routes, Site};
use crate::tenants::{Page, Table};
use crate::trial::Trial;
use crate::{Delta, Import, Service, ServiceName, SliceKey, clusterset};

impl Mesh {
    /// A controller that lags must not undo a freeze that this node has confirmed to another. So a page that its
    /// snapshot lacks is emptied, and keeps its revision.
    pub fn keep_newer_tenants(&self, delta: &mut Delta) {
        let (is_snapshot, pages) = (delta.replaces.contains(&self.cluster), &mut delta.tenants);
        for page in &mut pages.put {
            if let Some(held) = self.tenant_page(page.index).filter(|held| held.revision > page.revision) {
                *page = held.clone();
            }
        }
        for &Page { index, revision, .. } in self.tenant_pages().map(Arc::as_ref) {
            if is_snapshot && pages.put.iter().all(|page| page.index != index) {
                pages.put.push(Arc::new(Page { index, revision, ..Page::default() }));
            }
        }
    }

    pub fn set_trials(&mut self, trials: Arc<[Arc<Trial>]>) {
        let earlier = std::mem::replace(&mut self.trials, trials.clone());
        for (name, ..) in earlier.iter().chain(&*trials).flat_map(|trial| &trial.traffic) {
            self.rebuild(name.clone());
        }
    }

    /// Swaps what has not changed for the copy that is held, so that a snapshot leaves no second model in memory.
    pub fn reuse_in(&self, delta: &mut Delta) {
        if delta.replaces.is_empty() {
            return;
        }
        self.workloads.reuse_in(&mut delta.workloads);
        self.services.reuse_in(&mut delta.services);
        for slice in &mut delta.slices.put {
            if let Some(held) = listed(&self.slices, &slice.key.service).iter().find(|held| *held == slice) {
                *slice = held.clone();
            }
        }
    }

    pub fn apply(&mut self, delta: &Delta) {
        let (peers, place) = (self.settings.peers.clone(), self.place());
        let mut stale: BTreeSet<_> = delta.services.keys().chain(delta.imports.keys()).cloned().collect();
        let is_snapshot = delta.replaces.contains(&self.cluster);
        if is_snapshot {
            stale.extend(self.routes.keys().cloned());
            (self.is_partial, self.tenants) = (false, Table::default());
        }
        if let Some(settings) = &delta.settings {
            self.settings = settings.clone();
        }
        self.namespaces.apply(&delta.namespaces, is_snapshot);
        self.nodes.apply(&delta.nodes, is_snapshot);
        self.workloads.apply(&delta.workloads, is_snapshot);
        self.services.apply(&delta.services, is_snapshot);
        self.imports.apply(&delta.imports, is_snapshot);
        self.tenants.apply(&delta.tenants);

        let outlook_changed = peers != self.settings.peers || place != self.place();
        if is_snapshot || delta.nodes.keys().next().is_some() {
            let own = self.nodes.by_key.get(&self.node);
            self.lacks_ipv4 = own.is_some_and(|node| !node.addresses.iter().any(IpAddr::is_ipv4));
            let here = self.place();
            let alike =
                self.nodes.by_key.values().filter(|node| (&node.region, &node.zone) == (&here.0, &here.1));
            self.zone_share = alike.count().max(1) as f32 / self.nodes.by_key.size().max(1) as f32;
        }
        if outlook_changed {
            stale.extend(self.routes.keys().cloned());
        }
        let mut gone: BTreeSet<SliceKey> = delta.slices.keys().cloned().collect();
        if outlook_changed || !delta.replaces.is_empty() {
            let held = self.slices.values().flatten().map(|slice| &slice.key);
            gone.extend(
                held.filter(|key| delta.replaces.contains(&key.cluster) || !self.trusts(&key.cluster))
                    .cloned(),
            );
        }
        for service in gone.iter().map(|key| &key.service).collect::<BTreeSet<_>>() {
            unlist(&mut self.slices, service, |held| gone.contains(&held.key));
            stale.insert(service.clone());
        }
        delta.slices.put.iter().for_each(|slice| list(&mut self.slices, &slice.key.service, slice));
        stale.into_iter().for_each(|name| self.rebuild(name));
    }

    pub(super) fn build_routes(&self, name: &ServiceName) -> Routes {
        let (service, import, (_, zone)) = (self.service(name), self.imports.by_key.get(name), self.place());
        let site = Site {
            cluster: &self.cluster,
            node: &self.node,
            region: self.region(),
            zone: zone.as_ref(),
            peers: &self.settings.peers,
        };
        let tried = |imported| {
            let mut changes = self.trial(&name.namespace)?.traffic.iter();
            changes.find(|change| change.0 == *name && change.1 == imported).map(|change| change.2.clone())
        };
        let (tried_service, tried_import) = (
            service
                .zip(tried(false))
                .map(|(service, traffic)| Service { traffic, ..Service::clone(service) }),
            import.zip(tried(true)).map(|(import, traffic)| Import { traffic, ..Import::clone(import) }),
        );
        Routes::build(
            tried_service.as_ref().or(service.map(Arc::as_ref)),
            tried_import.as_ref().or(import.map(Arc::as_ref)),
            listed(&self.slices, name),
            &site,
        )
    }

    fn rebuild(&mut self, name: ServiceName) {
        let (import, slices) = (self.imports.by_key.get(&name), listed(&self.slices, &name));
        if !self.knows_service(&name) && slices.is_empty() {
            self.routes.remove_mut(&name);
        } else {
            let in_use = self.routes.get(&name).and_then(OnceLock::get);
            let routes = in_use.map(|_| Box::new(self.build_routes(&name)).into()).unwrap_or_default();
            self.routes.insert_mut(name.clone(), routes);
        }
        for alias in listed(&self.members, &name).iter().filter_map(|member| member.alias) {
            self.aliases.remove_mut(&alias);
        }
        self.members.remove_mut(&name);
        for member in import.into_iter().flat_map(|import| clusterset::members(import, slices, &self.cluster))
        {
            let member = Arc::new(member.with_alias(&self.cluster, |ip| self.aliases.contains_key(ip)));
            member.alias.into_iter().for_each(|alias| self.aliases.insert_mut(alias, member.clone()));
            list(&mut self.members, &name, &member);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{mesh, snapshot};

    #[test]
    fn a_snapshot_that_lacks_a_page_does_not_let_an_older_copy_in() {
        let mut mesh = mesh(Vec::new());
        let mut hear = |mut delta: Delta, revision: Option<u64>| {
            delta.tenants.put.extend(revision.map(|revision| Arc::new(Page { revision, ..Page::default() })));
            mesh.keep_newer_tenants(&mut delta);
            mesh.apply(&delta);
            mesh.tenant_page(0).map(|page| page.revision)
        };
        hear(Delta::default(), Some(5));
        hear(snapshot(Vec::new()), None);
        assert_eq!([4, 6].map(|revision| hear(Delta::default(), Some(revision))), [Some(5), Some(6)]);
    }
}
