//! The changes that wait to be compiled, and those that have failed to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use causeway_model::Namespace;
use serde_json::{Value, json};

use super::{FAILED, OVER_A_CAP, Problem};
use crate::custom;
use crate::objects::{Key, Kind};

/// A crash or a hang may have been the machine's doing, so it is tried again: after this, and then twice as long each time.
const FIRST_RETRY: Duration = Duration::from_secs(30);

/// Each has its own queue in each namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Access,
    Traffic,
    Route,
}

/// An object as it was written.
#[derive(Debug, Clone, PartialEq)]
pub struct Draft {
    pub key: Key,
    pub object: custom::Object,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Held {
    pub draft: Draft,
    pub problem: Problem,
    failures: u32,
    retry_at: Option<Instant>,
}

/// A namespace's changes are taken up together, so that replacing one policy with another leaves no gap.
pub struct Batch {
    pub namespace: Namespace,
    pub class: Class,
    /// `None` is a deletion.
    pub changes: Vec<(Key, Option<Draft>)>,
    /// The manifests that these would be compiled beside.
    pub context: BTreeMap<Key, Value>,
}

#[derive(Default)]
pub struct Quarantine {
    queues: BTreeMap<(Namespace, Class), Queue>,
    first_round: Option<BTreeSet<(Namespace, Class)>>,
    pub held: BTreeMap<Namespace, BTreeMap<Key, Held>>,
}

#[derive(Default)]
struct Queue {
    waiting: BTreeMap<Key, Option<Draft>>,
    is_running: bool,
}

impl Class {
    /// No pod may get ahead of these.
    pub const POLICIES: [Self; 2] = [Self::Access, Self::Traffic];
    pub const ALL: [Self; 3] = [Self::Access, Self::Traffic, Self::Route];

    pub fn of(kind: Kind) -> Option<Self> {
        match kind {
            Kind::NetworkPolicy | Kind::AccessPolicy => Some(Self::Access),
            Kind::TrafficPolicy => Some(Self::Traffic),
            Kind::HttpRoute | Kind::GrpcRoute => Some(Self::Route),
            _ => None,
        }
    }
}

impl Draft {
    pub fn manifest(&self) -> Value {
        let (Key { kind, namespace, name }, spec) = (&self.key, &self.object.spec);
        json!({"apiVersion": kind.type_names().0, "kind": kind.type_names().1, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
    }
}

impl Quarantine {
    /// `admitted` is the version in use. Gives back a change that needs no compiling.
    pub fn offer(
        &mut self,
        class: Class,
        key: &Key,
        draft: Option<Draft>,
        admitted: Option<&custom::Object>,
    ) -> Option<Option<Draft>> {
        let (spec, queue) = (draft.as_ref().map(|draft| &draft.object.spec), (key.namespace.clone(), class));
        if !self.queues.get(&queue).is_some_and(|queue| queue.waiting.contains_key(key)) {
            let held = self.held.get_mut(&key.namespace).and_then(|held| held.get_mut(key));
            match (held, &draft) {
                (Some(held), Some(draft)) if held.draft.object.spec == draft.object.spec => {
                    held.draft = draft.clone();
                    return None;
                }
                (None, _) if spec == admitted.map(|object| &object.spec) => return Some(draft),
                _ => {}
            }
        }
        self.queues.entry(queue).or_default().waiting.insert(key.clone(), draft);
        None
    }

    pub fn is_waiting(&self, namespace: &Namespace, classes: &[Class]) -> bool {
        classes.iter().any(|class| self.queues.contains_key(&(namespace.clone(), *class)))
    }

    /// Whether all that was waiting when this was first asked has been compiled.
    pub fn is_past_first_round(&mut self) -> bool {
        self.first_round.get_or_insert_with(|| self.queues.keys().cloned().collect()).is_empty()
    }

    /// Their contexts are for the caller to fill in.
    pub fn take_batches(&mut self, now: Instant) -> Vec<Batch> {
        for held in self.held.values_mut().flat_map(BTreeMap::values_mut) {
            if let Some((_, class)) =
                held.retry_at.take_if(|at| *at <= now).zip(Class::of(held.draft.key.kind))
            {
                let queue = self.queues.entry((held.draft.key.namespace.clone(), class)).or_default();
                queue.waiting.entry(held.draft.key.clone()).or_insert(Some(held.draft.clone()));
            }
        }
        let idle = self.queues.iter_mut().filter_map(|(key, queue)| {
            (!std::mem::replace(&mut queue.is_running, true)).then_some((key, queue))
        });
        idle.map(|((namespace, class), queue)| Batch {
            namespace: namespace.clone(),
            class: *class,
            changes: queue.waiting.clone().into_iter().collect(),
            context: BTreeMap::new(),
        })
        .collect()
    }

    /// Returns the changes that may be taken up.
    pub fn finish(
        &mut self,
        batch: Batch,
        problems: Vec<Option<Problem>>,
        now: Instant,
    ) -> Vec<(Key, Option<Draft>)> {
        let (place, mut passed) = ((batch.namespace.clone(), batch.class), Vec::new());
        let (mut waiting, mut held) = (
            self.queues.remove(&place).unwrap_or_default().waiting,
            self.held.remove(&batch.namespace).unwrap_or_default(),
        );
        self.first_round.iter_mut().for_each(|pending| _ = pending.remove(&place));
        let spec = |draft: &Option<Draft>| draft.as_ref().map(|draft| draft.object.spec.clone());
        for ((key, tried), problem) in batch.changes.into_iter().zip(problems) {
            // Its status may have changed meanwhile.
            let is_current = waiting.get(&key).is_some_and(|latest| spec(latest) == spec(&tried));
            let (draft, before) =
                (if is_current { waiting.remove(&key).flatten() } else { tried }, held.remove(&key));
            match (problem, draft) {
                (Some(problem), Some(draft)) => {
                    let failures = before
                        .filter(|before| before.draft.object.spec == draft.object.spec)
                        .map_or(0, |before| before.failures)
                        + 1;
                    let retry_at = (problem.0 == FAILED && !problem.1.starts_with(OVER_A_CAP))
                        .then(|| now + FIRST_RETRY * (1 << (failures - 1).min(7)));
                    held.insert(key, Held { draft, problem, failures, retry_at });
                }
                (_, draft) => passed.push((key, draft)),
            }
        }
        self.queues.extend((!waiting.is_empty()).then_some((place, Queue { waiting, is_running: false })));
        self.held.extend((!held.is_empty()).then_some((batch.namespace, held)));
        passed
    }
}
