//! Tunnels: mutual TLS between two nodes, over TCP or QUIC, each for one pair of workload identities.

mod client;
mod departures;
mod driver;
mod pedigree;
mod pool;
mod pulse;
mod queue;
pub mod quic;
mod server;
mod stream;
pub mod tcp;

use std::time::{Duration, Instant, SystemTime};

use causeway_ca::tls::Expect;
use causeway_ca::{Svid, TrustDomain, Verified};
use causeway_model::upkeep::Lifetime;
use causeway_model::{Identity, Party, credit};

pub use self::client::{Key, Tunnel, open_for_move};
pub use self::departures::Departures;
pub use self::pool::Pool;
pub use self::queue::{Queue, Queued};
pub use self::server::{Ends, Knock, Offer, accept, serve};
pub use self::stream::{Opening, Pipe, Receiver, Sender};
use crate::node::Node;

pub const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);
const STREAM_WINDOW: u32 = 4 * credit::CEILING;

/// The workload and node that a verified certificate stands for.
pub fn holder(certificate: &Verified) -> Option<Party> {
    let (namespace, account) = certificate.id.workload()?;
    Some(Party {
        cluster: certificate.cluster.parse().ok()?,
        node: certificate.node.as_ref()?.parse().ok()?,
        identity: Identity::new(namespace, account).ok()?,
    })
}

fn expect(node: &Node, wanted: impl Fn(&TrustDomain, &Party) -> bool + Send + Sync + 'static) -> Expect {
    Expect::new(&node.trust.roots(), move |peer| {
        holder(peer).is_some_and(|party| wanted(peer.id.trust_domain(), &party))
    })
}

fn lifetime(own: &Svid, peer: &Verified) -> Lifetime {
    Lifetime::new(
        Instant::now(),
        own.holder.expires.min(peer.expires).duration_since(SystemTime::now()).unwrap_or_default(),
    )
}
