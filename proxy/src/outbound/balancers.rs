//! The node's [`Balancer`] for each route, shared by all workers so that they learn and count together.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant, SystemTime};

use causeway_model::balance::{
    Balancer, Ejection, Network, Now, Pick, Purpose, Sample, Search, Ticket, TierOutlook, Usage,
};
use causeway_model::{Mesh, Place as Region, Route, ServiceName, Target};
use causeway_wire::admin::NoticeReason;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::connect::Failure;
use crate::node::Node;

const QUEUE_PATIENCE: Duration = Duration::from_secs(3);
/// Room also comes unannounced, as when an ejection ends.
const QUEUE_RECHECK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Balancers(RwLock<HashMap<u64, Arc<Shared>>>);

struct Shared {
    node: &'static Node,
    service: ServiceName,
    balancer: Mutex<Balancer>,
    room: Notify,
}

/// A connection's or a request's place on a host, given back when dropped.
pub struct Place {
    shared: Arc<Shared>,
    ticket: Ticket,
    /// When its request was sent, until that is answered.
    sent: Option<Instant>,
    /// If it is dropped unanswered after this, the host has hung.
    pub overdue: Option<Instant>,
    /// How long a drill has held it up.
    pub handicap: Duration,
}

/// Leaves the queue however the wait ends.
struct Waiter<'a>(&'a Shared, &'a mut Search);

impl Balancers {
    /// The next host to try, if there is one. It waits while they are all full.
    pub async fn next<'a>(
        &self,
        node: &'static Node,
        route: &'a Route,
        search: &mut Search,
        network: &impl Network,
    ) -> Result<Option<(Target<'a>, Place)>, Failure> {
        let (shared, started) = (self.of(node, route), Instant::now());
        let at_limit = |limit, failure| {
            node.metrics.limit_reached(limit);
            Err(failure)
        };
        let (waiter, mut room) = (Waiter(&shared, search), pin!(shared.room.notified()));
        loop {
            let now = Now { instant: Instant::now(), wall: SystemTime::now() };
            let was_queued = waiter.1.is_queued();
            let pick = shared.with(|balancer| balancer.pick(route, waiter.1, network, now));
            if was_queued && !waiter.1.is_queued() {
                // There may be room for the next in line too.
                shared.room.notify_one();
            }
            match pick {
                Pick::Host(target, ticket) => {
                    return Ok(Some((
                        target,
                        Place {
                            shared: shared.clone(),
                            ticket,
                            sent: None,
                            overdue: None,
                            handicap: Duration::ZERO,
                        },
                    )));
                }
                Pick::Nothing => return Ok(None),
                Pick::OutOfRetries => return at_limit("RetryBudget", Failure::OutOfRetries),
                Pick::Wait if now.instant < started + QUEUE_PATIENCE => {}
                Pick::Wait | Pick::QueueFull => return at_limit("CircuitBreaker", Failure::HostsFull),
            }
            // It keeps its place in line across rechecks.
            if timeout(QUEUE_RECHECK, room.as_mut()).await.is_ok() {
                room.set(shared.room.notified());
            }
        }
    }

    pub fn outlook<'a>(
        &self,
        node: &'static Node,
        route: &'a Route,
        search: &Search,
        network: &impl Network,
    ) -> Vec<TierOutlook<'a>> {
        let now = Now { instant: Instant::now(), wall: SystemTime::now() };
        self.of(node, route).lock().outlook(route, search, network, now)
    }

    /// A Service's ports are listed apart.
    pub fn usage(&self) -> Vec<(ServiceName, Region, Usage)> {
        let of = |shared: Arc<Shared>| {
            Vec::from_iter(
                shared
                    .lock()
                    .usage(Instant::now())
                    .map(|(region, usage)| (shared.service.clone(), region, usage)),
            )
        };
        self.all().into_iter().flat_map(of).collect()
    }

    pub fn failed_over(&self) -> BTreeMap<ServiceName, (Region, u32)> {
        let away = |shared: Arc<Shared>| {
            shared.lock().failed_over(Instant::now()).map(|away| (shared.service.clone(), away))
        };
        self.all().into_iter().filter_map(away).collect()
    }

    /// One that is merely no longer called is not.
    pub fn is_back(&self, service: &ServiceName) -> bool {
        let homes: Vec<_> = self
            .all()
            .iter()
            .filter(|shared| shared.service == *service)
            .map(|shared| shared.lock().is_home())
            .collect();
        !homes.is_empty() && !homes.contains(&false)
    }

    /// A Service's balancers go together, or the sums of their counts would fall.
    pub fn tidy(&self, mesh: &Mesh) {
        let (now, mut live, mut spent) = (Instant::now(), HashSet::new(), HashSet::new());
        for shared in self.0.read().unwrap_or_else(PoisonError::into_inner).values() {
            let is_live = Arc::strong_count(shared) > 1
                || (mesh.knows_service(&shared.service) && !shared.lock().health.is_stale(now));
            if is_live { &mut live } else { &mut spent }.insert(shared.service.clone());
        }
        if !spent.is_subset(&live) {
            let is_kept = |shared: &Arc<Shared>| {
                Arc::strong_count(shared) > 1
                    || live.contains(&shared.service)
                    || !spent.contains(&shared.service)
            };
            self.0.write().unwrap_or_else(PoisonError::into_inner).retain(|_, shared| is_kept(shared));
        }
    }

    fn all(&self) -> Vec<Arc<Shared>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    fn of(&self, node: &'static Node, route: &Route) -> Arc<Shared> {
        if let Some(shared) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&route.id) {
            return shared.clone();
        }
        let mut all = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let new = || Shared {
            node,
            service: route.service().clone(),
            balancer: Mutex::default(),
            room: Notify::new(),
        };
        all.entry(route.id).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Balancer> {
        self.balancer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, change: impl FnOnce(&mut Balancer) -> T) -> T {
        let (outcome, news) = {
            let mut balancer = self.lock();
            (change(&mut balancer), balancer.health.take_news())
        };
        for Ejection { mut host, pod, why, time } in news {
            // Only this cluster's pods are known by name.
            host.extend(
                pod.and_then(|uid| {
                    self.node.mesh.load().workload(&uid).map(|pod| format!(" ({})", pod.name))
                }),
            );
            self.node.metrics.host_ejected(&self.service);
            self.node
                .notices
                .add(&self.service, NoticeReason::Ejected, || format!("ejected {host} for {time:?}: {why}"));
            self.node.changes.warn(format_args!("ejected {host} from {} for {time:?}: {why}", self.service));
        }
        outcome
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.1.is_queued() {
            self.0.lock().leave_queue(self.1);
        }
    }
}

impl Place {
    pub fn purpose(&self) -> Purpose {
        self.ticket.purpose()
    }

    pub fn host(&self) -> u64 {
        self.ticket.host
    }

    pub fn region(&self) -> &str {
        &self.ticket.region
    }

    pub fn start_clock(&mut self, now: Instant) {
        self.sent = Some(now);
    }

    pub fn stop_clock(&mut self) -> Duration {
        self.sent.take().map(|at| at.elapsed()).unwrap_or_default()
    }

    pub fn answered_in(&mut self, time: Duration) {
        self.ticket.latency = Some(Sample::Took(time + self.handicap));
    }

    pub fn connected(&self) {
        if self.purpose() == Purpose::Trial {
            self.shared.lock().health.connected(&self.ticket, Instant::now());
        }
    }

    /// Only the first outcome counts. Returns whether a retry is to be paid for.
    pub fn record(&mut self, success: bool) -> bool {
        self.purpose() != Purpose::Settled
            && self.shared.with(|balancer| balancer.health.record(&mut self.ticket, success, Instant::now()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let now = Instant::now();
        // A trial that said nothing would be made again with the very next request.
        if self.sent.is_some()
            && (self.purpose() == Purpose::Trial || self.overdue.is_some_and(|at| now >= at))
        {
            self.record(false);
        }
        let mut balancer = self.shared.lock();
        self.ticket.latency = self.sent.map(|at| Sample::AtLeast(now - at)).or(self.ticket.latency);
        balancer.health.release(&self.ticket, now);
        if balancer.has_queue() {
            self.shared.room.notify_one();
        }
    }
}
