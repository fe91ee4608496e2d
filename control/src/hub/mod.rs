//! The current model, and the changes to it, for every session to follow.

mod pace;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use causeway_model::{
    ClusterName, Delta, Export, Inventory, Mesh, Name, NodeName, PodUid, Settings, Workload,
};
use causeway_wire::channel::Encoded;
use causeway_wire::control::FromController;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{Notify, broadcast, watch};

use crate::store::Trials;

/// A session that falls further behind than this starts again from a snapshot.
const BACKLOG: usize = 16_384;

pub struct Hub {
    cluster: ClusterName,
    state: Mutex<State>,
    updates: broadcast::Sender<Arc<Update>>,
    /// The latest. All who ask while one is being made share the next.
    snapshot: watch::Sender<Option<Arc<Update>>>,
    snapshot_wanted: Notify,
    round_wanted: Notify,
}

#[derive(Default)]
struct State {
    /// How many updates there have been.
    version: u64,
    settings: Option<Arc<Settings>>,
    trials: Arc<Trials>,
    /// The peers whose news is current.
    connected: BTreeSet<ClusterName>,
    /// This cluster, and each peer that has been heard from.
    clusters: BTreeMap<ClusterName, Inventory>,
    /// Each wakes one node's followers.
    bells: HashMap<NodeName, watch::Sender<()>>,
}

pub struct Update {
    version: u64,
    pub delta: Arc<Delta>,
    /// Encoded once for all proxies.
    pub encoded: Encoded,
    /// All that there are, once the delta is applied.
    pub trials: Arc<Trials>,
}

fn encode(delta: &Arc<Delta>) -> Encoded {
    Encoded::new(&FromController::update(delta.clone())).expect("the model has only string keys")
}

pub fn mesh_of(cluster: &ClusterName, snapshot: &Delta) -> Mesh {
    let node =
        snapshot.nodes.put.first().map_or_else(|| Name::default_account().into(), |node| node.name.clone());
    let mut mesh = Mesh::new(cluster.clone(), node);
    mesh.apply(snapshot);
    mesh
}

impl Hub {
    pub fn new(cluster: ClusterName) -> Self {
        let (state, snapshot, snapshot_wanted, round_wanted) = Default::default();
        Self {
            cluster,
            state,
            updates: broadcast::Sender::new(BACKLOG),
            snapshot,
            snapshot_wanted,
            round_wanted,
        }
    }

    pub fn publish_local(&self, delta: Delta, trials: Trials) {
        self.publish(&self.cluster, delta, Some(trials));
    }

    pub fn publish(&self, cluster: &ClusterName, delta: Delta, trials: Option<Trials>) {
        let trials = trials.filter(|trials| *trials != *self.lock().trials).map(Arc::new);
        if delta.is_empty() && trials.is_none() {
            return;
        }
        let (has_trials, delta) = (trials.is_some(), Arc::new(delta));
        let encoded = encode(&delta);
        // Sent under the lock, so that a new follower's snapshot and its updates neither overlap nor leave a gap.
        let mut state = self.lock();
        state.trials = trials.unwrap_or(state.trials.clone());
        state.version += 1;
        let update =
            Arc::new(Update { version: state.version, delta, encoded, trials: state.trials.clone() });
        state.settings = update.delta.settings.clone().or(state.settings.take());
        let held = state.clusters.entry(cluster.clone()).or_default();
        let some = pace::cannot_wait(&update.delta, held, *cluster == self.cluster).filter(|_| !has_trials);
        held.apply(&update.delta);
        state.connected.insert(cluster.clone());
        let _ = self.updates.send(update.clone());
        let Some(nodes) = some else { return state.ring_all() };
        nodes.iter().filter_map(|node| state.bells.get(node)).for_each(|bell| bell.send_replace(()));
        self.round_wanted.notify_one();
    }

    pub fn workload(&self, uid: &PodUid) -> Option<Arc<Workload>> {
        self.lock().clusters.get(&self.cluster)?.workloads.get(uid).cloned()
    }

    pub fn disconnected(&self, peer: &ClusterName) {
        self.lock().connected.remove(peer);
    }

    /// The exports of this cluster, and of each peer whose news is current.
    pub fn exports(&self) -> BTreeMap<ClusterName, Vec<Arc<Export>>> {
        let state = self.lock();
        let current = state.clusters.iter().filter(|(cluster, _)| state.connected.contains(cluster));
        current
            .map(|(cluster, inventory)| (cluster.clone(), inventory.exports.values().cloned().collect()))
            .collect()
    }

    /// As one of this cluster's nodes sees it. It costs as much as the mesh is large.
    pub fn mesh(&self) -> Mesh {
        mesh_of(&self.cluster, &self.model())
    }

    pub fn model(&self) -> Delta {
        self.lock().model()
    }

    pub fn follow(&self) -> Follower<'_> {
        Follower { hub: self, updates: self.updates.subscribe(), progress: Progress::Lost, bell: None }
    }

    /// The same, but the coming and going of pods may wait for the next round.
    pub fn follow_for(&self, node: &NodeName) -> Follower<'_> {
        let bell = Some(self.lock().bells.entry(node.clone()).or_default().subscribe());
        Follower { bell, ..self.follow() }
    }

    /// The first change after a rest starts one at once.
    pub async fn make_rounds(self: Arc<Self>) {
        loop {
            self.round_wanted.notified().await;
            let nodes = {
                let mut state = self.lock();
                state.ring_all();
                state.bells.len()
            };
            tokio::time::sleep(pace::rest_after_round(nodes)).await;
        }
    }

    /// Followers get nothing until this runs.
    pub async fn make_snapshots(self: Arc<Self>) {
        loop {
            self.snapshot_wanted.notified().await;
            let hub = self.clone();
            let _ = tokio::task::spawn_blocking(move || hub.refresh_snapshot()).await;
        }
    }

    fn refresh_snapshot(&self) {
        let state = self.lock();
        if self.snapshot.borrow().as_ref().is_none_or(|latest| latest.version < state.version) {
            let (version, delta, trials) = (state.version, Arc::new(state.model()), state.trials.clone());
            drop(state);
            self.snapshot.send_replace(Some(Arc::new(Update {
                version,
                encoded: encode(&delta),
                delta,
                trials,
            })));
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn ring_all(&mut self) {
        self.bells.retain(|_, bell| bell.send(()).is_ok());
    }

    fn model(&self) -> Delta {
        let replaces = self.clusters.keys().cloned().collect();
        let mut model = Delta { replaces, settings: self.settings.clone(), ..Delta::default() };
        self.clusters.values().for_each(|inventory| Inventory::default().diff(inventory, &mut model));
        model
    }
}

pub struct Follower<'a> {
    hub: &'a Hub,
    updates: broadcast::Receiver<Arc<Update>>,
    progress: Progress,
    bell: Option<watch::Receiver<()>>,
}

/// Each with a version.
#[derive(Clone, Copy)]
enum Progress {
    Lost,
    /// An older snapshot could undo what its node has already been told.
    Awaits(u64),
    Has(u64),
}

impl Follower<'_> {
    /// A snapshot first, then each change. Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Arc<Update> {
        loop {
            let update = match self.progress {
                Progress::Lost => {
                    let state = self.hub.lock();
                    (self.updates, self.progress) =
                        (self.hub.updates.subscribe(), Progress::Awaits(state.version));
                    self.hub.snapshot_wanted.notify_one();
                    continue;
                }
                Progress::Awaits(version) => {
                    let mut snapshots = self.hub.snapshot.subscribe();
                    let fresh = snapshots
                        .wait_for(|latest| latest.as_ref().is_some_and(|one| one.version >= version));
                    fresh.await.ok().and_then(|latest| latest.clone())
                }
                Progress::Has(version) => match self.receive().await {
                    Some(update) if update.version <= version => continue,
                    received => received,
                },
            };
            self.progress = update.as_ref().map_or(Progress::Lost, |update| Progress::Has(update.version));
            if let Some(update) = update {
                return update;
            }
        }
    }

    /// `None` if it has fallen behind.
    async fn receive(&mut self) -> Option<Arc<Update>> {
        let Some(bell) = &mut self.bell else { return self.updates.recv().await.ok() };
        loop {
            match self.updates.try_recv() {
                Err(TryRecvError::Empty) => bell.changed().await.ok()?,
                received => return received.ok(),
            }
        }
    }
}
