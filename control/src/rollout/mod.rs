//! A change of routing goes to canary nodes first, and to the rest only if those stay healthy.

mod canaries;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use causeway_model::trial::Calls;
use causeway_model::{Name, Namespace, NodeName, fingerprint};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::canaries::Underway;
pub use self::canaries::{Circumstances, Timers};
use crate::compile::{Class, Draft, Held};
use crate::custom::{self, Finding, Objects};
use crate::objects::{Key, Kind};
use crate::policy::traffic;
use crate::routes;
use crate::translate::Scope;

/// In bytes. The ledger has to hold it.
const LARGEST: usize = 900 << 10;

/// What the ledger has of one namespace. Objects go by `Kind/name`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    pub namespace: Namespace,
    /// The last good routes and TrafficPolicies.
    good: BTreeMap<String, Version>,
    /// The fingerprint of each change that was rolled back, and why.
    refused: BTreeMap<String, (u64, String)>,
    /// For each access policy that has failed to compile, the fingerprint of that spec, and what stays in force.
    kept: BTreeMap<String, (u64, Option<Version>)>,
    trial: Option<Underway>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Version {
    spec: Value,
    created: Option<String>,
    /// The annotation `causeway.mesh/rollout`.
    note: Option<String>,
}

/// A namespace's objects, set against its last good ones.
#[derive(Debug, Default)]
pub struct Plan {
    /// With every change that needs no trial.
    base: Rollout,
    /// The rest, each with its fingerprint. `None` is a deletion.
    changes: BTreeMap<String, (u64, Option<Version>)>,
    /// Whether every node is to follow the objects as they are.
    pub is_current: bool,
    pub is_stored: bool,
    /// The Services whose calls the changes would alter.
    pub watched: BTreeSet<Calls>,
}

fn label(kind: Kind, name: &Name) -> String {
    format!("{}/{name}", kind.type_names().1)
}

fn unlabel(label: &str) -> Option<(Kind, Name)> {
    let (kind, name) = label.split_once('/')?;
    let (kind, ..) =
        Kind::ALL.into_iter().find(|(each, _, text)| *text == kind && Class::of(*each).is_some())?;
    Some((kind, name.parse().ok()?))
}

impl Version {
    fn of(object: &custom::Object) -> Self {
        let metadata = &object.metadata;
        Self {
            spec: object.spec.clone(),
            created: metadata.creation_timestamp.clone(),
            note: metadata.annotations.rollout.clone(),
        }
    }

    fn object(&self, namespace: &Namespace, name: &Name) -> Option<custom::Object> {
        let metadata = json!({"name": name, "namespace": namespace, "creationTimestamp": self.created, "annotations": {"causeway.mesh/rollout": self.note}});
        serde_json::from_value(json!({"metadata": metadata, "spec": self.spec})).ok()
    }

    fn is_immediate(&self) -> bool {
        self.note.as_deref() == Some("immediate")
    }
}

impl Rollout {
    /// For an object that fails to compile after a restart. The outer `None` is that nothing is known.
    pub fn last_good(&self, Key { kind, namespace, name }: &Key) -> Option<Option<custom::Object>> {
        let label = label(*kind, name);
        let version =
            self.good.get(&label).map(Some).or(self.kept.get(&label).map(|(_, version)| version.as_ref()))?;
        Some(version.and_then(|version| version.object(namespace, name)))
    }

    fn objects(&self) -> Objects {
        let object = |(label, version): (&String, &Version)| {
            let (kind, name) = unlabel(label)?;
            version.object(&self.namespace, &name).map(|object| ((kind, name), object))
        };
        self.good.iter().filter_map(object).collect()
    }

    fn take_up(&mut self, label: &str, version: Option<Version>) {
        self.good.remove(label);
        self.good.extend(version.map(|version| (label.into(), version)));
    }

    fn is_too_large(&self) -> bool {
        json!(self).to_string().len() > LARGEST
    }

    fn unless_empty(self) -> Option<Self> {
        Some(self).filter(|it| {
            !it.good.is_empty() || !it.refused.is_empty() || !it.kept.is_empty() || it.trial.is_some()
        })
    }
}

impl Plan {
    /// Unless changes are `staged`, they all apply at once.
    pub fn new(
        namespace: &Namespace,
        scope: &Scope,
        held: Option<&BTreeMap<Key, Held>>,
        stored: Option<&Rollout>,
        staged: bool,
    ) -> Self {
        let mut base = Rollout { namespace: namespace.clone(), ..stored.cloned().unwrap_or_default() };
        let held: BTreeMap<_, _> =
            held.into_iter().flatten().map(|(key, held)| (label(key.kind, &key.name), &held.draft)).collect();
        let print_of = |object: &custom::Object| fingerprint(object.spec.to_string().as_bytes());
        // Another replica may have failed where this one did not.
        base.kept.retain(|label, (print, _)| {
            let latest =
                held.get(label).map(|draft| &draft.object).or_else(|| scope.custom.get(&unlabel(label)?));
            latest.is_some_and(|object| print_of(object) == *print)
        });
        for (label, Draft { key, object }) in held.iter().filter(|(_, draft)| draft.key.kind.is_access()) {
            let in_force = scope.custom.get(&(key.kind, key.name.clone())).map(Version::of);
            base.kept.entry(label.clone()).or_insert((print_of(object), in_force));
        }

        let concerns_us = |((kind, _), object): &(&(Kind, Name), &custom::Object)| {
            *kind == Kind::TrafficPolicy || (kind.is_route() && routes::parents(object).next().is_some())
        };
        let latest: BTreeMap<_, _> = scope
            .custom
            .iter()
            .filter(concerns_us)
            .map(|((kind, name), object)| (label(*kind, name), (*kind, object)))
            .collect();
        // What the ledger cannot hold has no last good version to go back to.
        let fits = || {
            json!(Vec::from_iter(latest.values().map(|(_, object)| &object.spec))).to_string().len()
                <= LARGEST
        };
        let staged = staged && (stored.is_some() || fits());
        let (mut refused, mut changes, mut is_current) =
            (std::mem::take(&mut base.refused), BTreeMap::new(), true);
        for label in latest.keys().chain(base.good.keys()).cloned().collect::<BTreeSet<_>>() {
            let (version, good) =
                (latest.get(&label).map(|(_, object)| Version::of(object)), base.good.get(&label));
            if version.as_ref() == good {
                continue;
            }
            // A deletion that was rolled back is tried again when the namespace's Services change.
            let print = fingerprint(
                version
                    .as_ref()
                    .map_or_else(|| json!(Vec::from_iter(scope.services.keys())), |version| json!(version))
                    .to_string()
                    .as_bytes(),
            );
            if (staged && held.contains_key(&label))
                || good.is_some()
                    && latest.get(&label).is_some_and(|(kind, object)| {
                        *kind == Kind::TrafficPolicy && traffic::read(object).1.is_some()
                    })
            {
                is_current = false;
            } else if !staged || version.as_ref().or(good).is_some_and(Version::is_immediate) {
                base.take_up(&label, version);
            } else if let Some(refusal) = refused.remove(&label).filter(|(refused, _)| *refused == print) {
                base.refused.insert(label, refusal);
            } else {
                changes.insert(label, (print, version));
            }
        }
        // Another replica may be trying a version that this one could not compile.
        if changes.is_empty() && held.is_empty() {
            base.trial = None;
        }
        let is_stored = base.clone().unless_empty().as_ref() == stored || base.is_too_large();
        Self {
            is_current: is_current && changes.is_empty() && base.refused.is_empty(),
            is_stored,
            base,
            changes,
            watched: BTreeSet::new(),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.is_stored && self.changes.is_empty()
    }

    /// What every node follows.
    pub fn stable(&self) -> Objects {
        self.base.objects()
    }

    /// What the canaries follow, if there is anything to try.
    pub fn candidate(&self) -> Option<Objects> {
        (!self.changes.is_empty()).then(|| self.promoted().objects())
    }

    fn promoted(&self) -> Rollout {
        let mut rollout = Rollout { trial: None, ..self.base.clone() };
        self.changes.iter().for_each(|(label, (_, version))| rollout.take_up(label, version.clone()));
        rollout
    }

    fn id(&self) -> u64 {
        let prints: Vec<_> = self.changes.iter().map(|(label, (print, _))| (label, print)).collect();
        fingerprint(json!([self.base.namespace, prints]).to_string().as_bytes())
    }

    fn underway(&self) -> Option<&Underway> {
        self.base.trial.as_ref().filter(|trial| trial.id == self.id())
    }

    /// The trial's id, its time and its canaries, once it has any.
    pub fn trial(&self) -> Option<(u64, Duration, Vec<NodeName>)> {
        self.underway().map(|trial| (trial.id, trial.duration, trial.canaries.keys().cloned().collect()))
    }

    /// The condition `RolledOut` of each object for which it does not hold.
    pub fn findings(&self) -> impl Iterator<Item = ((Kind, Name), Finding)> {
        let canaries = self
            .underway()
            .map(|trial| trial.canaries.keys().take(5).map(NodeName::as_str).collect::<Vec<_>>().join(", "));
        let trying = canaries
            .map_or("it waits for a canary node".into(), |names| format!("it is on trial at {names}"));
        let trying = self.changes.keys().map(move |label| (label, "Canary", trying.clone()));
        let refused = self.base.refused.iter().map(|(label, (_, why))| {
            (label, "RolledBack", format!("{why}; its last good version stays in use"))
        });
        trying.chain(refused).filter_map(|(label, reason, message)| {
            Some((unlabel(label)?, ("RolledOut", false, reason, message)))
        })
    }

    /// What the ledger should now say.
    pub fn step(&self, timers: &mut Timers, at: &Circumstances<'_>) -> Option<Rollout> {
        let (mut rollout, id) = (self.base.clone(), self.id());
        if self.changes.is_empty() {
            return rollout.unless_empty();
        }
        let promoted = self.promoted();
        let verdict = match self.underway().cloned() {
            _ if promoted.is_too_large() => {
                Err(format!("the namespace's routes and TrafficPolicies would be over {} KiB", LARGEST >> 10))
            }
            _ if self.watched.is_empty() => Ok(()),
            None => {
                let waited = timers.since(&rollout.namespace, (id, 0, false), at.now);
                rollout.trial = Underway::start(id, &self.watched, waited, at);
                return rollout.unless_empty();
            }
            Some(mut trial) => match trial.judge(&rollout.namespace, &self.watched, timers, at) {
                Some(verdict) => verdict,
                None => {
                    rollout.trial = Some(trial).filter(|trial| !trial.canaries.is_empty());
                    return rollout.unless_empty();
                }
            },
        };
        let Err(why) = verdict else { return promoted.unless_empty() };
        rollout
            .refused
            .extend(self.changes.iter().map(|(label, (print, _))| (label.clone(), (*print, why.clone()))));
        Some(Rollout { trial: None, ..rollout })
    }
}
