//! What has changed in the store, as a change of the model.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use causeway_model::trial::Trial;
use causeway_model::{Delta, Inventory, Namespace};

use super::ranges::strays;
use super::{Store, Translated, staging};
use crate::compile::Class;
use crate::custom::{Event, Notes};
use crate::ledger;
use crate::objects::Key;
use crate::policy::evacuation;
use crate::rollout::Plan;
use crate::translate::{self, Scope, Site, Stale, Surroundings};

impl Store {
    /// What has changed in the model since the last call.
    pub fn delta(&mut self) -> Delta {
        let mut delta = Delta::default();
        if take(&mut self.all_changed) {
            self.changed.extend(self.namespaces.keys().cloned());
            self.ranges = self.known_ranges();
            self.orders = self
                .evacuations
                .values()
                .flat_map(evacuation::checked)
                .filter(|order| !order.dry_run)
                .collect();
            (self.nodes_changed, self.settings_changed) = (true, true);
            self.changed_nodes.clear();
        } else if !self.changed_nodes.is_empty() {
            self.follow_nodes();
        }
        for index in take(&mut self.changed_pages) {
            match self.book.page(index) {
                Some(page) => delta.tenants.put.push(page.clone()),
                None => delta.tenants.remove.push(index),
            }
        }
        if take(&mut self.nodes_changed) {
            let nodes = self
                .nodes
                .values()
                .map(|node| translate::node(node, &self.book.roll))
                .map(|node| (node.name.clone(), Arc::new(node)));
            let output = Inventory { nodes: nodes.collect(), ..Inventory::default() };
            self.node_output.diff(&output, &mut delta);
            self.node_output = output;
        }
        if !self.changed_services.is_empty() {
            let changed = take(&mut self.changed_services);
            let dependent =
                self.namespaces.iter().filter(|(_, entry)| !entry.notes.consulted.is_disjoint(&changed));
            self.changed.extend(dependent.map(|(name, _)| name.clone()));
        }
        // A pod must not get ahead of a policy that came before it.
        let (released, quarantine) = (take(&mut self.released), &self.quarantine);
        let is_clear = |name: &Namespace| {
            Class::POLICIES.iter().all(|class| {
                released.contains(&(name.clone(), *class)) || !quarantine.is_waiting(name, &[*class])
            })
        };
        let reframed: BTreeSet<_> = self.changed.extract_if(.., is_clear).collect();
        let due: BTreeSet<_> = self.churned.extract_if(.., is_clear).chain(reframed.clone()).collect();
        for namespace in due {
            let is_reframed = reframed.contains(&namespace);
            if is_reframed {
                self.translate_frame(&namespace, &mut delta);
            }
            self.translate_members(&namespace, is_reframed, &mut delta);
        }
        for (namespace, class) in released {
            if class == Class::Access && self.changed.contains(&namespace) {
                self.translate_access(&namespace, &mut delta);
            }
        }
        if take(&mut self.settings_changed) {
            let settings = Some(Arc::new(self.current_settings()));
            if settings != self.settings {
                delta.settings.clone_from(&settings);
                self.settings = settings;
            }
        }
        delta
    }

    /// A node concerns only the namespaces with something on it, so a cluster can grow without translating them all.
    fn follow_nodes(&mut self) {
        let (nodes, ranges) = (take(&mut self.changed_nodes), self.known_ranges());
        for (name, entry) in &mut self.namespaces {
            // Which of an Evacuation's regions are in this cluster follows from the nodes.
            if !self.orders.is_empty() || entry.input.nodes().any(|node| nodes.contains(&node)) {
                self.changed.insert(name.clone());
            }
            if ranges != self.ranges {
                entry.strays = strays(entry.members.workloads.values(), &entry.frame.inventory, &ranges);
            }
        }
        (self.ranges, self.nodes_changed, self.settings_changed) = (ranges, true, true);
    }

    fn translate_frame(&mut self, namespace: &Namespace, delta: &mut Delta) {
        let Some(Translated { input, .. }) = self.namespaces.get(namespace) else { return };
        let (held, stored) =
            (self.quarantine.held.get(namespace), self.book.rollout(namespace).map(Arc::as_ref));
        let has_ledger = self.book.get(ledger::CLUSTER).is_some()
            && !self.book.is_damaged(&ledger::routing_name(namespace));
        let staged = has_ledger && input.namespace.is_some() && !self.canary_time.is_zero();
        let (mut plan, mut notes) = (Plan::new(namespace, input, held, stored, staged), Notes::default());
        for ((kind, name), finding) in plan.findings() {
            let (key, (.., reason, message)) =
                (Key { kind, namespace: namespace.clone(), name: name.clone() }, &finding);
            if *reason == "RolledBack" {
                notes.warnings.push(format!("the change of {key} was rolled back: {message}"));
                let uid = input.custom.get(&(kind, name)).and_then(|object| object.metadata.uid.clone());
                notes.events.push(Event::about(&key, uid, reason, message.clone()));
            }
            notes.rollout.insert(key, finding);
        }
        let surroundings = Surroundings {
            cluster: &self.cluster,
            scope_of: &|name| self.namespaces.get(name).map(|entry| &entry.input),
            nodes: &self.nodes,
            foreign: &self.foreign,
            on_cilium: self.on_cilium,
            orders: &self.orders,
            plan: &plan,
        };
        let (frame, trial) = match is_early(input, self.own_namespace.as_ref()) {
            true => Default::default(),
            false => translate::frame(&surroundings, input, notes),
        };

        let Some(entry) = self.namespaces.get_mut(namespace) else { return };
        entry.frame.inventory.diff(&frame.inventory, delta);
        plan.watched = trial.as_ref().map(|trial| trial.watched.clone()).unwrap_or_default();
        entry.trial = trial
            .zip(plan.trial())
            .map(|(trial, (id, duration, canaries))| (Arc::new(Trial { id, duration, ..trial }), canaries));
        (entry.frame, entry.plan) = (frame, plan);
    }

    /// All of them if the frame is new, and otherwise those that a change concerns.
    fn translate_members(&mut self, namespace: &Namespace, is_reframed: bool, delta: &mut Delta) {
        let Some(Translated { input, frame, members, strays: outside, notes, .. }) =
            self.namespaces.get_mut(namespace)
        else {
            return;
        };
        let (pods, slices, nothing) =
            (input.pods.take_touched(), input.slices.take_touched(), Scope::default());
        let scope = if is_early(input, self.own_namespace.as_ref()) { &nothing } else { &*input };
        let stale =
            if is_reframed { Stale::all(scope, members) } else { Stale::after(pods, slices, scope, frame) };
        let site = Site {
            cluster: &self.cluster,
            nodes: &self.nodes,
            failing: &self.failing,
            has_pod_conditions: self.own_namespace.is_some(),
        };
        let revision = members.revise(stale, &site, scope, frame);
        revision.add_to(delta);

        let strays_of = |some: &Inventory| strays(some.workloads.values(), some, &self.ranges);
        if is_reframed || strays_of(&revision.before) != strays_of(&revision.after) {
            let all = strays(members.workloads.values(), &frame.inventory, &self.ranges);
            self.settings_changed |= all != *outside;
            *outside = all;
        }
        let held = self.quarantine.held.get(namespace);
        if is_reframed || revision.alters_notes {
            let earlier = std::mem::replace(notes, frame.notes.clone());
            members.report(scope, frame, notes);
            held.into_iter().flat_map(BTreeMap::values).for_each(|held| staging::report_held(held, notes));
            let told: BTreeSet<_> = earlier.warnings.iter().collect();
            for warning in notes.warnings.iter().filter(|warning| !told.contains(warning)) {
                tracing::warn!(%namespace, "{warning}");
            }
            self.is_stirred = true;
        }
        if input.is_empty() && held.is_none() && self.book.rollout(namespace).is_none() {
            self.namespaces.remove(namespace);
        }
    }
}

/// Kinds are watched apart, so a pod can be heard of before the Namespace that enrols it.
fn is_early(scope: &Scope, own_namespace: Option<&Namespace>) -> bool {
    own_namespace.is_some() && scope.namespace.is_none()
}
