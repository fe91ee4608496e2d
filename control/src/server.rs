//! The controller's one port, for proxies and peers alike.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use causeway_ca::Lineage;
use causeway_ca::tls::{Expect, Hello, TlsStream};
use causeway_model::{ClusterName, NodeName};
use causeway_wire::channel::{Channel, HELLO, SMALL};
use causeway_wire::control::{GATEWAY_ALPN, NODE_ALPN, PEER_ALPN};
use causeway_wire::dial::PATIENCE;
use causeway_wire::gate::Gate;
use causeway_wire::throttle::Throttle;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::{Controller, peering, proxies};

/// Those that have not yet proved who they are. There is room for every node of a large cluster at once.
const HANDSHAKES: usize = 1024;
/// For the handshake, and again for Kubernetes to review a token.
const HANDSHAKE_PATIENCE: Duration = PATIENCE.saturating_mul(2);
/// For one node or peer. Each session is sent its own copy of the model.
const MOST_SESSIONS: usize = 16;

/// A peer comes with its certificate's lineage.
type Greeted = (Caller, Option<Arc<Lineage>>, Channel<TlsStream<TcpStream>>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Caller {
    Proxy(NodeName),
    Peer(ClusterName),
    /// By address.
    Gateway(IpAddr),
}

/// Each open session holds a reference to its caller's entry.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<Caller, Arc<()>>>);

impl Sessions {
    fn open(&self, caller: &Caller) -> anyhow::Result<Arc<()>> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, entry| Arc::strong_count(entry) > 1);
        let entry = open.entry(caller.clone()).or_default();
        ensure!(Arc::strong_count(entry) <= MOST_SESSIONS, "{caller:?} has too many sessions");
        Ok(entry.clone())
    }
}

pub async fn serve(controller: Arc<Controller>, listener: TcpListener) {
    let (gate, log) = (Gate::new(HANDSHAKES, HANDSHAKE_PATIENCE), Arc::new(Throttle::default()));
    loop {
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                log.warn(format_args!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (controller, log, turn) = (controller.clone(), log.clone(), gate.enter(from.ip()));
        tokio::spawn(async move {
            let greeted = async { turn?.run(greet(&controller, socket)).await? };
            let Err(error) = match greeted.await {
                Ok(Some(greeted)) => session(&controller, greeted).await,
                Ok(None) => return,
                Err(error) => Err(error),
            };
            let from = std::net::SocketAddr::new(from.ip().to_canonical(), from.port());
            log.warn(format_args!("the session from {from} ended: {error:#}"));
        });
        // A flood must not run ahead of the tasks that close its sockets.
        tokio::task::yield_now().await;
    }
}

/// `None` for load balancers and kubelets, which probe by connecting and saying nothing.
async fn greet(controller: &Controller, socket: TcpStream) -> anyhow::Result<Option<Greeted>> {
    socket.set_nodelay(true)?;
    let from = socket.peer_addr()?.ip();
    let Ok(Ok(hello)) = timeout(PATIENCE, Hello::read(socket)).await else { return Ok(None) };
    let authority = controller.authority();
    let own = authority.ca.controller_svid(SystemTime::now())?;
    if !hello.offers(PEER_ALPN) {
        let is_gateway = hello.offers(GATEWAY_ALPN);
        let alpn = if is_gateway { GATEWAY_ALPN } else { NODE_ALPN };
        let mut channel = Channel::new(hello.accept_anonymous(alpn, &own).await.context("handshake")?, HELLO);
        let node = proxies::identify(controller, &mut channel, is_gateway).await?;
        channel.set_receive_limit(SMALL);
        return Ok(Some((
            if is_gateway { Caller::Gateway(from) } else { Caller::Proxy(node) },
            None,
            channel,
        )));
    }
    let (id, peers) = (own.holder.id.clone(), controller.config.peers.clone());
    let expect = Expect::new(authority.ca.roots(), move |caller| {
        caller.id == id && peers.iter().any(|config| config.peer.name.as_str() == caller.cluster)
    });
    let (stream, peer) = hello.accept(PEER_ALPN, &own, expect).await.context("handshake with a peer")?;
    Ok(Some((Caller::Peer(peer.cluster.parse()?), Some(peer.lineage), Channel::new(stream, SMALL))))
}

async fn session(controller: &Arc<Controller>, (caller, lineage, channel): Greeted) -> anyhow::Result<!> {
    let _open = controller.sessions.open(&caller)?;
    match caller {
        Caller::Proxy(node) => proxies::serve(controller, node, channel).await,
        Caller::Gateway(_) => proxies::serve_gateway(controller, channel).await,
        Caller::Peer(cluster) => {
            let lineage = lineage.context("it has no certificate")?;
            tokio::select! {
                ended = peering::export(controller, &cluster, channel) => ended,
                error = controller.distrusts(&lineage) => Err(error),
            }
        }
    }
}
