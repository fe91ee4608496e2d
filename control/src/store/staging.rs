//! The way of a policy or a route into the store, and from there to every node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use causeway_model::trial::Trial;
use causeway_model::{Delta, Namespace, NodeName};
use serde_json::json;

use super::{Store, Translated};
use crate::compile::{Batch, Class, Draft, Held};
use crate::custom::{self, Event, Notes, Problem};
use crate::ledger::{Entry, News};
use crate::objects::{Key, Kind};
use crate::rollout::{Circumstances, Rollout, Timers};
use crate::{routes, translate};

/// By canary.
pub type Trials = BTreeMap<NodeName, Vec<Arc<Trial>>>;

impl Store {
    /// `None` is a deletion.
    pub(super) fn offer(&mut self, key: &Key, object: Option<custom::Object>) {
        let draft = object.map(|object| Draft { key: key.clone(), object });
        let admitted = self
            .namespaces
            .get(&key.namespace)
            .and_then(|entry| entry.input.custom.get(&(key.kind, key.name.clone())));
        let passed = match Class::of(key.kind).filter(|_| self.compiles) {
            Some(class) => self.quarantine.offer(class, key, draft, admitted),
            None => Some(draft),
        };
        match passed {
            Some(draft) => self.take_up(key, draft.map(|draft| draft.object)),
            None if self.quarantine.held.contains_key(&key.namespace) => self.touch(key),
            None => {}
        }
    }

    fn take_up(&mut self, key: &Key, object: Option<custom::Object>) {
        let (objects, name) = (&mut self.scope(&key.namespace).custom, (key.kind, key.name.clone()));
        let changed = match object {
            Some(object) => super::put(objects, name, object),
            None => objects.remove(&name).is_some(),
        };
        if changed {
            self.touch(key);
        }
    }

    pub fn take_batches(&mut self, now: Instant) -> Vec<Batch> {
        let mut batches = self.quarantine.take_batches(now);
        for batch in batches.iter_mut().filter(|batch| batch.class == Class::Route) {
            let admitted =
                self.namespaces.get(&batch.namespace).into_iter().flat_map(|entry| &entry.input.custom);
            let drafts = admitted
                .filter(|((kind, _), _)| kind.is_route())
                .map(|((kind, _), object)| Draft { key: object.key(*kind), object: object.clone() });
            batch.context = drafts.map(|draft| (draft.key.clone(), draft.manifest())).collect();
            batch
                .changes
                .iter()
                .filter(|(_, draft)| draft.is_none())
                .for_each(|(key, _)| drop(batch.context.remove(key)));
        }
        batches
    }

    pub fn admit(&mut self, batch: Batch, problems: Vec<Option<Problem>>, now: Instant) {
        let (namespace, class) = (batch.namespace.clone(), batch.class);
        let deletes_access = batch.changes.iter().any(|(key, draft)| key.kind.is_access() && draft.is_none());
        for (key, draft) in self.quarantine.finish(batch, problems, now) {
            self.take_up(&key, draft.map(|draft| draft.object));
        }
        let held: Vec<_> = self
            .quarantine
            .held
            .get(&namespace)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(|held| held.draft.clone())
            .collect();
        for draft in held.into_iter().filter(|draft| Class::of(draft.key.kind) == Some(class)) {
            if !self.scope(&namespace).custom.contains_key(&(draft.key.kind, draft.key.name.clone())) {
                let known = self.book.rollout(&namespace).and_then(|rollout| rollout.last_good(&draft.key));
                // It may have had a version before the start, or be meant to replace the one that is deleted.
                let is_unknown = draft.key.kind.is_access() && (!self.has_started || deletes_access);
                let known = known.filter(|known| known.is_some() || !deletes_access);
                self.take_up(
                    &draft.key,
                    known.unwrap_or_else(|| is_unknown.then(|| allowing_nothing(&draft))),
                );
            }
        }
        self.scope(&namespace);
        self.released.extend(Class::POLICIES.contains(&class).then(|| (namespace.clone(), class)));
        self.changed.insert(namespace);
    }

    /// While the rest of the namespace waits for a TrafficPolicy.
    pub(super) fn translate_access(&mut self, namespace: &Namespace, delta: &mut Delta) {
        if let Some(Translated { input, frame, .. }) = self.namespaces.get_mut(namespace)
            && let Some(info) = frame.inventory.namespaces.get_mut(namespace)
        {
            translate::set_access(Arc::make_mut(info), input, self.on_cilium, &mut Vec::new());
            delta.namespaces.put.push(info.clone());
        }
    }

    pub fn read_ledger(&mut self, news: News) {
        let roll_before = self.book.roll.len();
        let (mut touched, mut nodes) = (self.book.read(news), BTreeMap::<_, usize>::new());
        for entry in touched.drain(..) {
            match entry {
                Entry::Cluster { .. } => self.all_changed = true,
                Entry::Tenants(page) => {
                    self.tenants.review([page.index]);
                    self.changed_pages.insert(page.index);
                }
                Entry::Node { name, drains } => {
                    self.tenants.review(drains.into_keys());
                    *nodes.entry(name).or_default() += 1;
                }
                Entry::Routing(rollout) => {
                    self.scope(&rollout.namespace);
                    self.changed.insert(rollout.namespace.clone());
                }
            }
        }
        // An entry that only changes is listed twice.
        if roll_before != self.book.roll.len() || nodes.values().any(|count| *count == 1) {
            self.nodes_changed = true;
            let is_moving =
                |index: &u8| self.book.page(*index).is_some_and(|page| page.drained(|_| false).is_some());
            self.tenants.review((0..=u8::MAX).filter(is_moving));
        }
    }

    /// What the ledger should say of each namespace that it may be behind on.
    pub fn rollouts(
        &self,
        timers: &mut Timers,
        now: Instant,
    ) -> impl Iterator<Item = (Namespace, Option<Arc<Rollout>>)> {
        timers.retain(|name| self.namespaces.get(name).is_some_and(|entry| !entry.plan.is_settled()));
        let is_due = move |name: &Namespace| {
            !self.changed.contains(name) && !self.quarantine.is_waiting(name, &Class::ALL)
        };
        self.namespaces.iter().filter(move |(name, entry)| !entry.plan.is_settled() && is_due(name)).map(
            move |(name, entry)| {
                let node_exists = &|node: &NodeName| self.nodes.contains_key(&node.clone().into());
                let at = Circumstances {
                    duration: self.canary_time,
                    testimonies: &self.testimonies,
                    node_exists,
                    now,
                    uptime: now.saturating_duration_since(self.born),
                };
                (name.clone(), entry.plan.step(timers, &at).map(Arc::new))
            },
        )
    }

    pub fn is_all_in_ledger(&self) -> bool {
        self.changed.is_empty() && self.namespaces.values().all(|entry| entry.plan.is_stored)
    }

    pub fn trials(&self) -> Trials {
        let mut trials = Trials::new();
        for (trial, canaries) in self.namespaces.values().filter_map(|entry| entry.trial.as_ref()) {
            canaries.iter().for_each(|node| trials.entry(node.clone()).or_default().push(trial.clone()));
        }
        trials
    }
}

/// For a policy whose last good version nobody knows. It could have forbidden anything.
fn allowing_nothing(Draft { key, object }: &Draft) -> custom::Object {
    let (spec, mut stand_in) = (&object.spec, object.clone());
    let selector = Some(&spec["podSelector"])
        .filter(|selector| selector.is_object() && selector.to_string().len() < 4096)
        .cloned()
        .unwrap_or(json!({}));
    stand_in.spec = match key.kind {
        Kind::AccessPolicy => {
            json!({"podSelector": selector, "allow": [], "mode": if spec["mode"] == "Audit" { "Audit" } else { "Enforce" }})
        }
        _ => json!({"podSelector": selector, "policyTypes": ["Ingress", "Egress"]}),
    };
    stand_in
}

/// What the version in use has to say for itself is of no interest beside this.
pub(super) fn report_held(
    Held { draft: Draft { key, object }, problem: (reason, why), .. }: &Held,
    notes: &mut Notes,
) {
    let problem = Some((*reason, format!("{why}; its last good version, if it has one, stays in use")));
    notes.statuses.retain(|(reported, _)| reported != key);
    notes.rollout.insert(key.clone(), ("RolledOut", false, reason, String::new()));
    notes.events.extend(
        problem
            .clone()
            .map(|(reason, message)| Event::about(key, object.metadata.uid.clone(), reason, message)),
    );
    match key.kind {
        Kind::NetworkPolicy => notes.warnings.push(format!("{key} is not taken up: {why}")),
        kind if kind.is_route() => routes::report(
            kind,
            object,
            routes::parents(object).map(|parent| (parent, problem.clone())).collect(),
            None,
            notes,
        ),
        kind => object.report(kind, problem, Vec::new(), notes),
    }
}
