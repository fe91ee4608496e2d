//! Connections into a pod that serves a Service with `tenantRouting`. This node reads their requests, lets a write
//! through only if its tenant is at home here, and counts it until it is answered.
//!
//! The relay is given one end of a loopback connection in place of the pod's, so that it can move and be handed
//! over like any other.

use std::cell::Cell;
use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use causeway_model::Refusal;
use causeway_model::http::tenancy::take_epoch;
use causeway_model::http::{is_idempotent, status_of};
use causeway_model::tenants::Tenant;
use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, Response};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;

use super::attempt::{Fault, MOST_CONNECTIONS, Reuse, Version};
use super::body::{Download, Exchange};
use super::caller::{Caller, Host};
use super::reply::Reply;
use super::upstream::Upstream;
use crate::metrics::HttpSeries;
use crate::node::{LocalPod, Node};
use crate::outbound::{self, Way};
use crate::quota::{Account, Purpose};
use crate::readiness::Watched;
use crate::relay::{App, Client};
use crate::worker::Worker;
use crate::{fair, inbound};

/// How long an application is taken to go on with a write whose answer nobody has seen.
pub const AFTERMATH: Duration = Duration::from_secs(15);

pub struct Fence {
    /// The address that the application sees.
    source: IpAddr,
    to: SocketAddr,
    host: Rc<Host>,
    /// It showed that the port is open.
    first: Cell<Option<App>>,
}

/// For each tenant, its writes in flight and when the last was abandoned.
#[derive(Default)]
pub struct Writes(Mutex<HashMap<Tenant, (usize, Option<Instant>)>>);

/// In flight until it is dropped.
pub struct Write {
    writes: &'static Writes,
    tenant: Tenant,
    pub is_over: bool,
}

/// Takes a connection to the pod, and returns what stands in for it.
pub async fn interpose(
    worker: &'static Worker,
    pod: &Arc<LocalPod>,
    first: App,
    (source, to): (IpAddr, SocketAddr),
    account: &Arc<Account>,
) -> Result<App, Refusal> {
    let share = account.share(Purpose::Connection).ok_or(Refusal::Full)?;
    let (near, far) = loopback().await.map_err(|error| {
        worker.warn(format_args!("cannot read the requests to pod {}: {error}", pod.uid));
        Refusal::Full
    })?;
    // It counts nothing: the caller's node does.
    let fence =
        Fence { source, to, host: Host::new(None, HttpSeries::default()), first: Cell::new(Some(first)) };
    let caller = Caller::new(worker, pod, account.clone(), Some(Box::new(fence)));
    fair::spawn(async move {
        let drain = async {
            worker.node.succession.superseded().await;
            caller.drain();
            pending().await
        };
        tokio::select! {
            () = super::serve_as(caller.clone(), far, to, share) => {}
            never = drain => never,
        }
    });
    Ok(near)
}

/// TCP, because a Unix socket cannot be reset.
async fn loopback() -> io::Result<(App, Client)> {
    let socket = || {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        causeway_cni::prefer_cubic(&socket);
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        io::Result::Ok((socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?, socket))
    };
    let ((address, listener), (own, near)) = (socket()?, socket()?);
    listener.listen(8)?;
    let (listener, near) = (
        Watched::new(listener, Interest::READABLE)?,
        App::dial(Ok(near), address).await.map_err(io::Error::other)?,
    );
    loop {
        // Anything else on the node could have dialled it.
        if let (far, from) = listener.accept().await?
            && from == own
        {
            return Ok((near, Client::new(far)?));
        }
    }
}

impl Fence {
    pub(super) async fn answer<V: Version>(
        &self,
        caller: &Caller,
        mut head: Parts,
        version: &mut V,
    ) -> Result<Response<Download<V::Download>>, Reply> {
        let (worker, mut exchange) = (caller.worker, Exchange::default());
        // A server that ignores the method would accept it, and then serve requests that nothing has seen.
        if head.method == Method::CONNECT {
            return Err(Reply::UNSEEN);
        }
        exchange.write = worker.node.writes.admit(worker.node, caller, self.to.port(), &mut head)?;
        if exchange.write.is_some() {
            // It would go on writing after its answer.
            head.headers.remove(UPGRADE);
        }
        let may_repeat = is_idempotent(&head.method);
        let mut reuse = if may_repeat && version.body_has_arrived() { Reuse::Any } else { Reuse::Safe };
        for _ in 0..MOST_CONNECTIONS {
            let dial = async || {
                let (share, pod) = (
                    caller.account.share(Purpose::Connection).ok_or(Refusal::Full)?,
                    caller.pod.upgrade().ok_or(Refusal::Closed)?,
                );
                let app = match self.first.take() {
                    Some(first) => first,
                    None => inbound::dial(&pod, self.source, self.to, false).await?,
                };
                Ok(Upstream::new(
                    worker,
                    outbound::Upstream { way: Way::Socket(app), permission: Default::default(), place: None },
                    share,
                ))
            };
            let Ok(link) = version.link(&self.host, reuse, dial).await else {
                caller.drain();
                return Err(Reply::UNREACHABLE);
            };
            exchange.write.iter_mut().for_each(|write| write.is_over = false);
            match version.send(link, head.clone()).await {
                Ok(response) => {
                    exchange.status = status_of(response.status(), response.headers());
                    return Ok(response.map(|body| Download::new(body, exchange)));
                }
                Err(Fault::Closing | Fault::Refused) if version.body_is_whole() => reuse = Reuse::None,
                Err(Fault::Stale(_)) if may_repeat && version.body_is_whole() => reuse = Reuse::None,
                Err(Fault::Overloaded) => return Err(Reply::OVERLOADED),
                Err(Fault::TheCallers) => return Err(Reply::BAD_REQUEST),
                Err(_) => break,
            }
        }
        Err(Reply::BROKEN)
    }
}

impl Writes {
    /// It looks at the table under the lock, so a write is either counted by [`Self::has_any`] or sees the freeze.
    fn admit(
        &'static self,
        node: &Node,
        caller: &Caller,
        port: u16,
        head: &mut Parts,
    ) -> Result<Option<Write>, Reply> {
        let (mut writes, mesh) = (self.lock(), node.mesh.load());
        let workload = mesh.workload(&caller.uid).ok_or(Reply::UNREACHABLE)?;
        let Some(routing) = workload.fence(port) else {
            take_epoch(&mut head.headers);
            caller.drain();
            return Ok(None);
        };
        let Some(tenant) = mesh.fence(routing, &workload.pod.identity.namespace, head)? else {
            return Ok(None);
        };
        writes.entry(tenant.clone()).or_default().0 += 1;
        Ok(Some(Write { writes: self, tenant, is_over: true }))
    }

    pub fn has_any(&self, tenant: &Tenant) -> bool {
        self.lock().contains_key(tenant)
    }

    /// Forgets abandoned writes that have had their time.
    pub fn tidy(&self, now: Instant) {
        self.lock()
            .retain(|_, (count, abandoned)| *count > 0 || abandoned.is_some_and(|at| now < at + AFTERMATH));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Tenant, (usize, Option<Instant>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        let mut writes = self.writes.lock();
        if let Some((count, abandoned)) = writes.get_mut(&self.tenant) {
            *count -= 1;
            *abandoned = (!self.is_over).then(Instant::now).or(*abandoned);
            // At once, so that the table is as small for many tenants as for few.
            if *count == 0 && abandoned.is_none() {
                writes.remove(&self.tenant);
            }
        }
    }
}
