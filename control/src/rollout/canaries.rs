//! Which nodes try a change of routing, and what their word amounts to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant, SystemTime};

use causeway_model::trial::{Calls, Verdict};
use causeway_model::{Namespace, NodeName, spread};
use causeway_wire::control::Testimony;
use serde::{Deserialize, Serialize};

use crate::ledger::Testimonies;

/// One in so many of the nodes that call a Service is a canary.
const CANARY_SHARE: usize = 10;
/// A replica with no such node leaves the choice to another for this long. A change that nobody is calling is then
/// only shown to load.
const BRIEF: Duration = Duration::from_secs(1);
/// Beyond twice the trial's time, so that a canary may reconnect and start again.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Underway {
    pub id: u64,
    pub duration: Duration,
    pub canaries: BTreeMap<NodeName, Option<Verdict>>,
    /// Each canary's [`Testimony::started`] when it was chosen.
    #[serde(default)]
    starts: BTreeMap<NodeName, SystemTime>,
    /// What some canary has called and passed.
    #[serde(default)]
    tried: BTreeSet<Calls>,
}

/// A trial's id, how many canaries it has, and whether all have passed it.
type Stage = (u64, usize, bool);

/// When each node's newest proxy started.
type Starts<'a> = BTreeMap<&'a NodeName, Option<SystemTime>>;

/// When this replica first saw each namespace's trial at its present stage.
#[derive(Default)]
pub struct Timers(HashMap<Namespace, (Stage, Instant)>);

pub struct Circumstances<'a> {
    pub duration: Duration,
    pub testimonies: &'a Testimonies,
    pub node_exists: &'a dyn Fn(&NodeName) -> bool,
    pub now: Instant,
    /// At first, the nodes that call may not have connected yet.
    pub uptime: Duration,
}

impl Circumstances<'_> {
    /// A node that is being upgraded has two.
    fn witnesses(&self) -> impl Iterator<Item = (&NodeName, &Testimony)> {
        self.testimonies
            .values()
            .filter(|(node, _)| (self.node_exists)(node))
            .map(|(node, said)| (node, &**said))
    }

    fn starts(&self) -> Starts<'_> {
        let mut starts = Starts::new();
        for (node, said) in self.witnesses() {
            let latest = starts.entry(node).or_default();
            *latest = said.started.max(*latest);
        }
        starts
    }
}

impl Underway {
    pub fn start(
        id: u64,
        watched: &BTreeSet<Calls>,
        waited: Duration,
        at: &Circumstances<'_>,
    ) -> Option<Self> {
        let (canaries, starts, tried) = Default::default();
        let mut trial = Self { id, duration: at.duration, canaries, starts, tried };
        if !trial.widen(watched, at) && waited >= BRIEF && at.uptime >= GRACE {
            trial.duration = at.duration.min(BRIEF);
            let starts = at.starts();
            trial.draw(starts.keys().copied().collect(), 1, &starts);
        }
        Some(trial).filter(|trial| !trial.canaries.is_empty())
    }

    /// Notes what this replica's nodes have said. The others' verdicts come through the ledger.
    pub fn judge(
        &mut self,
        namespace: &Namespace,
        watched: &BTreeSet<Calls>,
        timers: &mut Timers,
        at: &Circumstances<'_>,
    ) -> Option<Verdict> {
        self.canaries.retain(|node, _| (at.node_exists)(node));
        at.witnesses().for_each(|(node, said)| self.hear(node, said, watched));
        let all_passed = !self.canaries.is_empty() && self.canaries.values().all(Option::is_some);
        let elapsed = timers.since(namespace, (self.id, self.canaries.len(), all_passed), at.now);
        let failure = self.canaries.iter().find_map(|(node, verdict)| match verdict {
            Some(Err(why)) => Some(format!(
                "on canary node {node}, {}",
                why.chars().filter(|c| !c.is_control()).take(500).collect::<String>()
            )),
            None if elapsed > 2 * self.duration + GRACE => {
                Some(format!("canary node {node} did not confirm it"))
            }
            _ => None,
        });
        if failure.is_some() || !all_passed {
            return failure.map(Err);
        }
        let untried = watched - &self.tried;
        if self.widen(&untried, at) {
            self.duration = at.duration;
            return None;
        }
        // Another replica may know of a node that calls them.
        (untried.is_empty() || elapsed >= BRIEF).then_some(Ok(()))
    }

    fn hear(&mut self, node: &NodeName, said: &Testimony, watched: &BTreeSet<Calls>) {
        let Some(known @ (None | Some(Ok(())))) = self.canaries.get_mut(node) else { return };
        if said.is_cold && said.started.is_some_and(|at| at > *self.starts.entry(node.clone()).or_insert(at))
        {
            *known = Some(Err("the proxy restarted".into()));
        } else if let Some(verdict) = said.verdicts.get(&self.id) {
            *known = Some(verdict.clone());
            let is_tried =
                |calls: &&Calls| !said.untried.get(&self.id).is_some_and(|all| all.contains(calls));
            self.tried.extend(watched.iter().filter(is_tried).cloned());
        }
    }

    /// Adds a share of each Service's callers, up to that share of all nodes. Returns whether there were any left.
    fn widen(&mut self, services: &BTreeSet<Calls>, at: &Circumstances<'_>) -> bool {
        let starts = at.starts();
        let free: BTreeSet<_> = starts.keys().filter(|node| !self.canaries.contains_key(node)).collect();
        let earlier = self.canaries.len();
        let most = earlier + starts.len().div_ceil(CANARY_SHARE);
        for service in services {
            let calling = at.witnesses().filter(|(_, said)| said.calls.contains(service));
            let callers: BTreeSet<_> = calling.map(|(node, _)| node).collect();
            let count = callers.len().div_ceil(CANARY_SHARE).min(most - self.canaries.len());
            self.draw(callers.into_iter().filter(|node| free.contains(node)).collect(), count, &starts);
        }
        self.canaries.len() > earlier
    }

    /// Every Service draws in the same order, so that they share canaries where they can.
    fn draw(&mut self, mut nodes: Vec<&NodeName>, count: usize, starts: &Starts<'_>) {
        nodes.sort_by_cached_key(|node| spread((self.id, node)));
        for node in nodes.into_iter().take(count) {
            self.starts.extend(starts.get(node).copied().flatten().map(|at| (node.clone(), at)));
            self.canaries.insert(node.clone(), None);
        }
    }
}

impl Timers {
    pub(super) fn since(&mut self, namespace: &Namespace, stage: Stage, now: Instant) -> Duration {
        let started =
            self.0.get(namespace).filter(|(known, _)| *known == stage).map_or(now, |(_, started)| *started);
        self.0.insert(namespace.clone(), (stage, started));
        now - started
    }

    pub fn retain(&mut self, is_unsettled: impl Fn(&Namespace) -> bool) {
        self.0.retain(|namespace, _| is_unsettled(namespace));
    }
}
