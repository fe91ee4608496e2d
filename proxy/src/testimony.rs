//! What this node tells the controller of tenants' freezes, and of the routing changes that it is a canary for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use causeway_model::Mesh;
use causeway_model::tenants::Page;
use causeway_model::trial::{Judge, Trial};
use causeway_wire::control::Testimony;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::controller::Local;
use crate::http::AFTERMATH;
use crate::meters::Meters;
use crate::node::Node;

const REVIEW: Duration = Duration::from_millis(200);
/// It keeps the message within its limit.
const MOST_CALLS: usize = 500;

#[derive(Default)]
pub struct Witness(Mutex<State>);

#[derive(Default)]
struct State {
    judge: Judge,
    /// The pages with a freeze, once they would survive a restart.
    frozen: BTreeMap<u8, Arc<Page>>,
}

impl Witness {
    /// On the main thread, like every change of the model.
    pub fn follow(&self, node: &Node, trials: &[Arc<Trial>]) {
        let judge = &mut self.lock().judge;
        judge.follow(trials, Instant::now());
        enforce(node, judge);
    }

    /// Without a page, none that it could confirm is stored.
    pub fn stored(&self, index: u8, frozen: Option<Arc<Page>>) {
        let all = &mut self.lock().frozen;
        all.remove(&index);
        all.extend(frozen.map(|page| (index, page)));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn enforce(node: &Node, judge: &Judge) {
    let mut mesh = Mesh::clone(&node.mesh.load());
    mesh.set_trials(judge.in_force().cloned().collect());
    node.mesh.store(Arc::new(mesh));
}

pub async fn keep(node: &'static Node, local: watch::Receiver<Local>, testimony: watch::Sender<Testimony>) {
    // Until this, an earlier proxy's writes may still be going on.
    let mut blind_until = local.borrow().restored.then(|| Instant::now() + AFTERMATH);
    let started = Some(SystemTime::now());
    loop {
        sleep(REVIEW).await;
        let ended: Vec<_> = node.workers.meters().flat_map(Meters::take).collect();
        let of_all_callers = ended
            .iter()
            .filter(|((_, caller), _)| caller.is_none())
            .map(|((service, _), tally)| (service, *tally));
        node.metrics.count_calls(of_all_callers.clone());
        node.drills.review(node, of_all_callers);
        let (State { judge, frozen }, now) = (&mut *node.witness.lock(), Instant::now());
        if judge.review(ended, now) {
            tracing::warn!("a change of routing brought errors, and is undone on this node");
            enforce(node, judge);
        }
        node.writes.tidy(now);
        blind_until = node.succession.has_predecessor().then(|| now + AFTERMATH).or(blind_until);
        let sees_all = blind_until.is_none_or(|until| now > until);
        let drains = frozen
            .values()
            .filter(|_| sees_all)
            .filter_map(|page| Some((page.index, page.drained(|tenant| node.writes.has_any(tenant))?)));
        let fences = local.borrow().workloads.values().any(|pod| !pod.fences.is_empty());
        let latest = match node.succession.is_in_charge() {
            true => Testimony {
                fences,
                drains: drains.collect(),
                calls: judge.called().take(MOST_CALLS).cloned().collect(),
                verdicts: judge.verdicts().collect(),
                untried: judge.untried().collect(),
                started,
                is_cold: !node.succession.took_over.initialized(),
            },
            false => Testimony { fences, started, ..Testimony::default() },
        };
        testimony.send_if_modified(|said| std::mem::replace(said, latest) != *said);
    }
}
