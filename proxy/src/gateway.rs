//! For peers that cannot reach this cluster's nodes. It reads the node's name from the start of a connection
//! and passes all of it on. It holds no key, so it can neither read a tunnel nor pose as either end.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use causeway_model::carriage::Way;
use causeway_model::{NodeInfo, NodeName};
use causeway_wire::TUNNEL_PORT;
use causeway_wire::control::{FromController, GATEWAY_ALPN};
use causeway_wire::dial::Redial;
use causeway_wire::gate::{Gate, Turn};
use causeway_wire::probe::{self, Probe};
use causeway_wire::sni::{Digest, TunnelName};
use causeway_wire::throttle::Throttle;
use rustls::server::Acceptor;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_buf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::controller::{self, Access};
use crate::handover::DRAIN;
use crate::paths::Passage;
use crate::trust::Anchors;
use crate::tunnel::{HANDSHAKE_PATIENCE, tcp};

const HANDSHAKES: usize = 1024;
const LONGEST_HELLO: usize = 16 << 10;
const NODE_PATIENCE: Duration = Duration::from_millis(1500);
const BUFFER: usize = 64 << 10;
const DIRECT: Passage = Passage { way: Way::Tcp, gateway: None, mtu: None, epoch: 0 };
/// Load balancers go on sending connections for a moment after a pod is told to stop.
const LAST_CALL: Duration = Duration::from_secs(3);
const RETUNE: Duration = Duration::from_secs(1);
/// Well inside the four minutes after which Azure's load balancer drops an idle flow.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

static LOG: Throttle = Throttle::new();

type Nodes = HashMap<Digest, Arc<NodeInfo>>;

pub async fn run(access: Access, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    crate::raise_descriptor_limit()?;
    let (roots, mut stop) = (Anchors::read(access.roots.clone())?, pin!(stop));
    let (known, mut nodes) = watch::channel(Nodes::new());
    tokio::spawn(async move {
        let mut redial = Redial::default();
        loop {
            redial
                .after(
                    format!("the controller at {}", access.controller),
                    follow(&access, &roots, &known).await,
                )
                .await;
        }
    });
    // The port is the readiness probe.
    tokio::select! {
        known = nodes.changed() => known?,
        () = &mut stop => return Ok(()),
    }
    let listener =
        tcp::listen(TUNNEL_PORT).with_context(|| format!("cannot listen on port {TUNNEL_PORT}"))?;
    let (listener, gate) =
        (TcpListener::from_std(listener.into())?, Gate::new(HANDSHAKES, HANDSHAKE_PATIENCE));
    tracing::info!("gateway ready");
    let (draining, _) = watch::channel(false);
    let drain = async {
        stop.await;
        tracing::info!("stopping; asking the tunnels to move");
        draining.send_replace(true);
        sleep(LAST_CALL).await;
    };
    tokio::select! {
        never = accept(listener, &gate, &nodes, &draining) => match never {},
        () = drain => {}
    }
    if timeout(DRAIN - LAST_CALL, draining.closed()).await.is_err() {
        tracing::warn!("{} tunnels did not move in {DRAIN:?}, and are cut", draining.receiver_count());
    }
    Ok(())
}

async fn accept(
    listener: TcpListener,
    gate: &Gate,
    nodes: &watch::Receiver<Nodes>,
    draining: &watch::Sender<bool>,
) -> ! {
    loop {
        match listener.accept().await {
            Ok((socket, from)) => {
                let (turn, nodes, draining) = (gate.enter(from.ip()), nodes.clone(), draining.subscribe());
                tokio::spawn(async move {
                    if let Err(error) = async { forward(socket, turn?, &nodes, &draining).await }.await {
                        LOG.warn(format_args!("cannot forward a connection from {from}: {error}"));
                    }
                });
                // A flood must not run ahead of the tasks that close its sockets.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                LOG.warn(format_args!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

async fn follow(access: &Access, roots: &Anchors, known: &watch::Sender<Nodes>) -> anyhow::Result<!> {
    let mut channel =
        controller::connect(access, roots, GATEWAY_ALPN, &"gateway".parse::<NodeName>()?).await?;
    loop {
        let FromController { trust, update, rejected, .. } = channel.receive().await?;
        if let Some(reason) = rejected {
            bail!("it refused this gateway: {reason}");
        }
        trust.map(|trust| roots.take_up(trust)).transpose()?;
        let Some(delta) = update else { continue };
        known.send_modify(|nodes| {
            if !delta.replaces.is_empty() {
                nodes.clear();
            }
            delta.nodes.remove.iter().for_each(|name| drop(nodes.remove(&Digest::of(name))));
            nodes.extend(delta.nodes.put.iter().map(|node| (Digest::of(&node.name), node.clone())));
        });
    }
}

/// Once both sides are joined, how the connection ends is their business.
async fn forward(
    mut outer: TcpStream,
    turn: Turn,
    nodes: &watch::Receiver<Nodes>,
    draining: &watch::Receiver<bool>,
) -> io::Result<()> {
    let mut hello = Vec::new();
    let joined = turn.run(async {
        let Some(wanted) = read_destination(&mut outer, &mut hello).await? else { return Ok(None) };
        let node = nodes
            .borrow()
            .get(&wanted)
            .cloned()
            .ok_or_else(|| io::Error::other("it asked for a node that is not in this cluster"))?;
        let mut failure = io::Error::other("it has no address");
        for address in &node.addresses {
            match timeout(NODE_PATIENCE, tcp::dial(*address, &DIRECT, None)).await {
                Ok(Ok(inner)) => return Ok(Some(inner)),
                other => {
                    failure = other.map_or_else(io::Error::from, |refused| refused.err().unwrap_or(failure))
                }
            }
        }
        Err(io::Error::other(format!("node {}: {failure}", node.name)))
    });
    let Some(mut inner) = joined.await?? else { return Ok(()) };
    inner.write_all(&std::mem::take(&mut hello)).await?;
    SockRef::from(&inner).set_linger(None)?;
    [&outer, &inner]
        .into_iter()
        .try_for_each(|socket| SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE))?;

    let (tuned, mut tuner) = (SockRef::from(&outer).try_clone()?, tcp::Tuner::default());
    let node = inner.peer_addr()?.ip();
    let tune = async {
        loop {
            // It cannot speak inside the tunnel, so the node must.
            if tuner.check(&tuned).stuck || *draining.borrow() {
                let _ = timeout(NODE_PATIENCE, announce_departure(node)).await;
            }
            sleep(RETUNE).await;
        }
    };
    let ((from_outer, mut to_outer), (from_inner, mut to_inner)) = (outer.split(), inner.split());
    let [mut from_outer, mut from_inner] =
        [from_outer, from_inner].map(|half| BufReader::with_capacity(BUFFER, half));
    let inward = async { copy_buf(&mut from_outer, &mut to_inner).await.and(to_inner.shutdown().await) };
    tokio::select! {
        // The node has the last word, or a caller that it has refused could stay for ever.
        _ = copy_buf(&mut from_inner, &mut to_outer) => Ok(()),
        Err(_) = inward => Ok(()),
        never = tune => never,
    }
}

async fn announce_departure(node: IpAddr) -> io::Result<()> {
    let mut socket = tcp::dial(node, &DIRECT, None).await?;
    socket.write_all(&[probe::LEAVE]).await?;
    socket.read(&mut [0]).await.map(drop)
}

/// `None` if the caller leaves without a word, as a load balancer's probe does.
async fn read_destination(socket: &mut TcpStream, hello: &mut Vec<u8>) -> io::Result<Option<Digest>> {
    let (mut acceptor, invalid) =
        (Acceptor::default(), |what: &str| io::Error::new(ErrorKind::InvalidData, what));
    while hello.len() < LONGEST_HELLO {
        let known = hello.len();
        if socket.read_buf(hello).await.unwrap_or(0) == 0 {
            return Ok(None);
        }
        if hello[0] == probe::MAGIC {
            if hello.len() < probe::HEADER {
                continue;
            }
            return Probe::parse(hello)
                .map(|probe| Some(probe.node))
                .ok_or_else(|| invalid("its probe is malformed"));
        }
        let mut fresh = &hello[known..];
        while !fresh.is_empty() {
            acceptor.read_tls(&mut fresh)?;
            if let Some(accepted) = acceptor.accept().map_err(|_| invalid("it does not speak TLS"))? {
                let name = accepted.client_hello().server_name().unwrap_or_default().parse::<TunnelName>();
                return name.map(|name| Some(name.node)).map_err(io::Error::other);
            }
        }
    }
    Err(invalid("its first message is too long"))
}
