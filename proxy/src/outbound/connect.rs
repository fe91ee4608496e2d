//! Finding someone to answer a connection: resolve, pick, and on to the next endpoint if that is safe.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::PoisonError;
use std::time::Duration;

use causeway_model::balance::{Purpose, Search};
use causeway_model::{Affinities, Destination, Mesh, Refusal, Route, Target, Workload, spread};
use tokio::time::{Instant, sleep};

use super::Place;
use super::dialler::{Dialler, Upstream, dial_plain};
use crate::node::LocalPod;
use crate::relay::Client;
use crate::worker::Worker;

/// How long a connection waits for news that may be on its way: a new pod's address, or a certificate.
const HOLD: Duration = Duration::from_secs(3);

/// No further endpoint is tried after this long. It allows for two that time out.
const SEARCH_PATIENCE: Duration = Duration::from_secs(12);

#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    #[error("the address is not a known pod or Service")]
    Unknown,
    #[error("the Service has no such port, or no ready endpoint")]
    NoEndpoint,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("a policy of the caller's forbids it")]
    Denied,
    /// Through no fault of the endpoint's.
    #[error("{0}")]
    NotNow(Rc<str>),
    #[error("{0}")]
    Unreachable(Rc<str>),
    #[error("every healthy endpoint is at its circuit breaker's limit")]
    HostsFull,
    #[error("too many connections are being retried")]
    OutOfRetries,
    /// After this and the next, no other endpoint may be tried.
    #[error("the tunnel failed after the first bytes were sent")]
    MaybeDelivered,
    /// With this and the next, the request has been sent and its outcome recorded.
    #[error("the request cannot be sent again")]
    Settled,
    #[error("the endpoint failed the request")]
    Repeatable,
    #[error("it is for each request to find an endpoint")]
    IsHttp,
}

/// What is done with each endpoint that is picked, until one will do.
pub trait Reach {
    type Reached;

    async fn reach(
        &mut self,
        dialler: &mut Dialler<'_>,
        route: &Route,
        target: Target<'_>,
        place: &mut Place,
    ) -> Result<Self::Reached, Failure>;
}

struct Connect;

impl Reach for Connect {
    type Reached = Upstream;

    async fn reach(
        &mut self,
        dialler: &mut Dialler<'_>,
        route: &Route,
        target: Target<'_>,
        place: &mut Place,
    ) -> Result<Upstream, Failure> {
        dialler.reach(target, Some(route.service()), place.purpose()).await
    }
}

pub struct Patience {
    started: Instant,
    pause: Duration,
}

impl Patience {
    pub fn new() -> Self {
        Self { started: Instant::now(), pause: Duration::from_millis(5) }
    }

    /// Returns false at once if there is nothing to wait for, or no time left.
    pub async fn wait_after(&mut self, failure: &Failure) -> bool {
        let worth_it = failure.may_pass() && self.started.elapsed() + self.pause < HOLD;
        if worth_it {
            sleep(self.pause).await;
            self.pause = (self.pause * 2).min(Duration::from_millis(200));
        }
        worth_it
    }
}

impl Failure {
    fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Unknown
                | Self::NotNow(_)
                | Self::Unreachable(_)
                | Self::Refused(Refusal::Unavailable | Refusal::TooEarly)
        )
    }

    fn is_the_hosts(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_)
                | Self::MaybeDelivered
                | Self::Refused(Refusal::Closed | Refusal::Unavailable)
        )
    }
}

/// `None` means that `to` is no business of the mesh's. With a `client`, its first bytes may ride along.
pub async fn connect(
    worker: &'static Worker,
    pod: &LocalPod,
    to: SocketAddr,
    mut client: Option<&mut Client>,
) -> Result<Option<Upstream>, Failure> {
    let (mut patience, mut search) = (Patience::new(), None);
    loop {
        let mesh = worker.node.mesh.load_full();
        match resolve(worker, &mesh, pod, to, client.as_deref_mut(), &mut search).await {
            Err(failure) if patience.wait_after(&failure).await => {}
            Err(failure @ (Failure::Denied | Failure::Refused(Refusal::Denied) | Failure::IsHttp)) => {
                return Err(failure);
            }
            Err(failure) => {
                if let Destination::Service(route) = mesh.resolve(to) {
                    worker.meter(route, &pod.shard).count(true);
                }
                return Err(failure);
            }
            connected => return connected,
        }
    }
}

async fn resolve(
    worker: &'static Worker,
    mesh: &Mesh,
    pod: &LocalPod,
    to: SocketAddr,
    client: Option<&mut Client>,
    search: &mut Option<Search>,
) -> Result<Option<Upstream>, Failure> {
    let workload = mesh
        .workload(&pod.uid)
        .ok_or_else(|| Failure::NotNow("the calling pod is no longer in the mesh".into()))?;
    let mut dialler = Dialler { worker, mesh, pod, workload, client, denied: false, drill: None };
    match mesh.resolve(to) {
        Destination::Service(route) if route.protocol.is_some() => Err(Failure::IsHttp),
        Destination::Service(route) => {
            let search = search.get_or_insert_with(|| start_search(mesh, workload));
            let (upstream, place) = pick(&mut dialler, route, search, &mut Connect).await?;
            worker.meter(route, &pod.shard).count(false);
            Ok(Some(Upstream { place: Some(place), ..upstream }))
        }
        Destination::Pod(target, service) => {
            dialler.reach(target, service, Purpose::LastResort).await.map(Some)
        }
        // A node's own DNS cache is no part of the mesh, but knows nothing of `clusterset.local`.
        Destination::Unknown if mesh.is_name_server(to) => dial_plain(pod, to).await.map(Some),
        Destination::Outside => Ok(None),
        Destination::Closed => Err(Failure::NoEndpoint),
        Destination::Unknown => Err(Failure::Unknown),
    }
}

pub fn start_search(mesh: &Mesh, Workload { pod, .. }: &Workload) -> Search {
    Search::new(spread((&pod.identity, &pod.node.name)), mesh.zone_share(), fastrand::u64(..))
}

pub async fn pick<R: Reach>(
    dialler: &mut Dialler<'_>,
    route: &Route,
    search: &mut Search,
    how: &mut R,
) -> Result<(R::Reached, Place), Failure> {
    let (node, mesh, pod, mut failure) =
        (dialler.worker.node, dialler.mesh, dialler.pod, Failure::NoEndpoint);
    let (started, first_pass) = (Instant::now(), search.start_over());
    dialler.drill = node.drills.affecting(route.service());
    search.prefers =
        with_affinities(pod, route, |affinities| affinities.recall(route, Instant::now().into())).flatten();
    loop {
        let (target, mut place) = match node.balancers.next(node, route, search, dialler).await {
            Ok(Some(next)) => next,
            // A connection that is waiting for news goes on waiting.
            Err(limit) if !failure.may_pass() => return Err(limit),
            Ok(None) | Err(_) => return Err(failure),
        };
        with_affinities(pod, route, |affinities| affinities.remember(route, target, Instant::now().into()));
        let Some(target) = mesh.secure(target) else {
            failure = Failure::Unknown;
            continue;
        };
        let rehearsed = match &dialler.drill {
            Some(running) => Box::pin(running.interfere(dialler, route, target, &mut place)).await,
            None => Ok(()),
        };
        let outcome = match rehearsed {
            Ok(()) => how.reach(dialler, route, target, &mut place).await,
            Err(failure) => Err(failure),
        };
        let latest = match outcome {
            Ok(reached) => {
                place.connected();
                return Ok((reached, place));
            }
            Err(latest) => latest,
        };
        // A path's trouble is the path's to answer for, and to recover from.
        let (last_resort, reachable) =
            (place.purpose() == Purpose::LastResort, dialler.path(target, |path| path.is_good()));
        let counts = first_pass && latest.is_the_hosts() && reachable.unwrap_or(true);
        search.owes_a_retry = if counts { place.record(false) } else { last_resort && latest.is_the_hosts() };
        // Waiting for news is no retry. A pod that is too busy to accept takes longer than this to be unavailable.
        search.owes_a_retry &=
            !matches!(latest, Failure::Refused(Refusal::Unavailable)) || started.elapsed() > HOLD;
        search.owes_a_retry |= matches!(latest, Failure::Repeatable);
        let at_home = !matches!(target, Target::Pod { cluster, .. } if cluster != mesh.cluster());
        search.denied_at_home |=
            at_home && matches!(latest, Failure::Denied | Failure::Refused(Refusal::Denied));
        if at_home && matches!(latest, Failure::Refused(Refusal::TooEarly)) {
            search.came_too_early(Instant::now().into());
        }
        match latest {
            Failure::MaybeDelivered | Failure::Settled => return Err(latest),
            _ if started.elapsed() > if last_resort { HOLD } else { SEARCH_PATIENCE } => return Err(latest),
            _ if latest.may_pass() || !failure.may_pass() => failure = latest,
            _ => {}
        }
    }
}

fn with_affinities<T>(pod: &LocalPod, route: &Route, work: impl FnOnce(&mut Affinities) -> T) -> Option<T> {
    route.has_affinity().then(|| work(&mut pod.affinities.lock().unwrap_or_else(PoisonError::into_inner)))
}
