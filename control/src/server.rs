//! The controller's one port, for proxies and peers alike.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use causeway_ca::tls::{Expect, Hello};
use causeway_wire::channel::{Channel, SMALL};
use causeway_wire::control::{NODE_ALPN, PEER_ALPN};
use causeway_wire::dial::PATIENCE;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::{Controller, peering, proxies};

pub async fn serve(controller: Arc<Controller>, listener: TcpListener) {
    loop {
        let (socket, from) = match listener
            .accept()
            .await
            .and_then(|(socket, from)| socket.set_nodelay(true).map(|()| (socket, from)))
        {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let controller = controller.clone();
        tokio::spawn(async move {
            // Load balancers and kubelets probe by connecting and saying nothing.
            let Ok(Ok(hello)) = timeout(PATIENCE, Hello::read(socket)).await else { return };
            let Err(error) = session(&controller, hello).await;
            tracing::info!(%from, "session ended: {error:#}");
        });
    }
}

async fn session(controller: &Controller, hello: Hello<TcpStream>) -> anyhow::Result<Infallible> {
    let own = controller.ca.controller_svid(SystemTime::now())?;
    if !hello.offers(PEER_ALPN) {
        let stream =
            timeout(PATIENCE, hello.accept_anonymous(NODE_ALPN, &own)).await?.context("handshake")?;
        return proxies::serve(controller, Channel::new(stream, SMALL)).await;
    }
    let (id, peers) = (own.holder.id.clone(), controller.config.peers.clone());
    let expect = Expect::new(controller.ca.roots(), move |caller| {
        caller.id == id && peers.iter().any(|config| config.peer.name.as_str() == caller.cluster)
    });
    let (stream, peer) =
        timeout(PATIENCE, hello.accept(PEER_ALPN, &own, expect)).await?.context("handshake with a peer")?;
    peering::export(controller, &peer.cluster.parse()?, Channel::new(stream, SMALL)).await
}
