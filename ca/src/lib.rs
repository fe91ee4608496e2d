//! SPIFFE identities: an offline root, one intermediate per cluster, short-lived leaves whose keys never
//! leave their node, and the TLS that proves them.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::panic)]

mod cluster;
mod error;
mod files;
mod id;
mod leaf;
mod profile;
mod renewal;
mod revoked;
mod root;
mod rotation;
mod secret;
mod signatures;
mod signer;
pub mod tls;
mod verify;

#[cfg(test)]
mod tests;

pub use cluster::ClusterCa;
pub use error::Error;
pub use id::{InvalidId, SpiffeId, TrustDomain};
pub use leaf::{PendingKey, Svid};
pub use renewal::Renewal;
pub use revoked::{Revoked, Serial};
pub use root::{RootCa, request_intermediate};
pub use rotation::{Phase, Rotation};
pub use secret::{ClusterSecret, Intermediate};
pub use verify::{Lineage, Rejection, Roots, Verified};
