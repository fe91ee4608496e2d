//! The tunnel port of every simulated node. It answers probes, and each stream with [`ANSWER`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use causeway_ca::tls::{Expect, Hello};
use causeway_ca::{ClusterCa, ClusterSecret, PendingKey};
use causeway_lab::{Host, path};
use causeway_model::Identity;
use causeway_wire::frame::Frame;
use causeway_wire::sni::{Digest, TunnelName};
use causeway_wire::{TUNNEL_PORT, open, probe};
use tokio::net::TcpStream;

use crate::world::{self, CLUSTERS, NODE_RANGE};

pub const ANSWER: &str = "ok";

struct FarEnds {
    authorities: Vec<ClusterCa>,
    identities: HashMap<Digest, Identity>,
}

/// Call it on a runtime. Only these Services can be called.
pub fn start(services: impl Iterator<Item = usize>) -> anyhow::Result<()> {
    let authority =
        |name| anyhow::Ok(ClusterCa::new(&ClusterSecret::read(&path(name).join("ca"))?, SystemTime::now())?);
    let identity = |service| {
        let pod = &world::pods(0, service)[0];
        Identity::new(&pod.namespace, &pod.app).map(|identity| (Digest::of(&identity), identity))
    };
    let ends = Arc::new(FarEnds {
        authorities: CLUSTERS.into_iter().map(authority).collect::<Result<_, _>>()?,
        identities: services.map(identity).collect::<Result<_, _>>()?,
    });
    Host::router().ip(&format!("route add local {NODE_RANGE} dev lo"))?;
    let listener = causeway_wire::dial::listen_on_all(TUNNEL_PORT)?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(ends.clone().serve(socket));
        }
    });
    Ok(())
}

impl FarEnds {
    async fn serve(self: Arc<Self>, socket: TcpStream) -> anyhow::Result<()> {
        let IpAddr::V4(address) = socket.local_addr()?.ip().to_canonical() else { bail!("it is not IPv4") };
        let ((cluster, node), mut first) = (world::node_at(address), [0]);
        let (ca, node) = (&self.authorities[cluster], world::node_name(node));
        socket.set_nodelay(true)?;
        socket.peek(&mut first).await?;
        if first == [probe::MAGIC] {
            return Ok(probe::Probe::answer(socket, &CLUSTERS[cluster].parse()?, &node.parse()?).await?);
        }
        let hello = Hello::read(socket).await?;
        let name: TunnelName = hello.server_name().unwrap_or_default().parse()?;
        let Identity { namespace, account } =
            self.identities.get(&name.identity).context("an unknown identity")?;
        let (id, key, now) = (
            ca.trust_domain().workload(namespace.as_str(), account.as_str())?,
            PendingKey::generate()?,
            SystemTime::now(),
        );
        let chain = ca.sign(&key.csr()?, &id, Some(&node), now, Duration::from_secs(3600))?;
        let (own, expect) = (key.complete(&chain, ca.roots(), now)?, Expect::new(ca.roots(), |_| true));
        let mut connection =
            h2::server::Builder::new().handshake(hello.accept(open::ALPN, &own, expect).await?.0).await?;
        while let Some((request, mut respond)) = connection.accept().await.transpose()? {
            let mut stream = respond.send_response(open::to_response(Ok(())), false)?;
            stream.send_data(Frame::Data { bytes: ANSWER.into(), starved: false }.encode(), false)?;
            stream.send_data(Frame::Fin.encode(), false)?;
            tokio::spawn(async move {
                let mut body = request.into_body();
                while let Some(Ok(chunk)) = body.data().await {
                    let _ = body.flow_control().release_capacity(chunk.len());
                }
                stream.send_data(Default::default(), true)
            });
        }
        Ok(())
    }
}
