//! What controllers say to proxies and to each other. Each message is a set of optional parts, so that a
//! reader passes over a part it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use causeway_model::tenants::Drains;
use causeway_model::trial::{Calls, Trial, Verdict};
use causeway_model::{ClusterName, Delta, Identity, NodeName, PodUid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admin::{Answer, Notice};

/// A proxy sends [`Hello`] and then [`FromProxy`]; the controller sends [`FromController`].
pub const NODE_ALPN: &[u8] = b"causeway-node/1";
/// A gateway sends [`Hello`], and is told of the cluster's nodes and nothing else.
pub const GATEWAY_ALPN: &[u8] = b"causeway-gateway/1";
/// The controller that was dialled sends [`FromController`], with the slices it exports to the dialler.
pub const PEER_ALPN: &[u8] = b"causeway-peer/1";

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub node: NodeName,
    /// Proves that the proxy runs on that node.
    pub token: String,
}

/// The token in a file's text, without what an editor adds around it.
pub fn token(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FromProxy {
    pub sign: Option<SignRequest>,
    pub report: Option<Report>,
    pub confirmation: Option<Confirmation>,
    pub testimony: Option<Testimony>,
    pub answer: Option<(u64, Answer)>,
    #[serde(default)]
    pub notices: Vec<Notice>,
}

/// What tenants' moves and changes of routing wait to hear from a node. It is sent whole whenever it changes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Testimony {
    /// Whether it has pods that could take a tenant's writes.
    pub fences: bool,
    pub drains: Drains,
    /// The Services that its pods have called lately.
    pub calls: BTreeSet<Calls>,
    /// By each trial's `id`.
    pub verdicts: BTreeMap<u64, Verdict>,
    /// For each trial with a verdict, what it changes that the node has hardly called.
    pub untried: BTreeMap<u64, BTreeSet<Calls>>,
    pub started: Option<SystemTime>,
    /// It is in charge, and did not take over from a running proxy.
    pub is_cold: bool,
}

/// The public part of the cluster's CA.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// Of the Secret.
    pub revision: String,
    /// As the Secret has them.
    pub roots: String,
    pub revoked: String,
    /// The serial number of the intermediate that signs, and the fingerprint of its root.
    pub issuer: String,
    pub root: String,
}

/// How far a node has come with the [`Trust`] that it last got.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Confirmation {
    pub revision: String,
    /// Some of its certificates are still from an earlier intermediate.
    pub renewing: bool,
    /// Some of its tunnels have an end under a root other than the one that signs here.
    pub moving: bool,
}

/// What a cluster's controllers publish for `causeway ca`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TrustStatus {
    pub peers: Vec<ClusterName>,
    /// Why the Secret is not in use, if it is not.
    pub refused: Option<String>,
    /// Every node that should have a proxy.
    pub nodes: BTreeMap<NodeName, Option<Confirmation>>,
}

/// The whole state of a node, sent whenever it changes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// New pods will be captured as they start.
    pub ready: bool,
    /// Why they will not, if that is known.
    pub trouble: Option<String>,
    /// Each enrolled pod that has a network, and why it is not captured if it is not.
    pub pods: BTreeMap<PodUid, Result<(), String>>,
    #[serde(default)]
    pub failing: Failing,
}

/// Each pod's ports that fail their health check.
pub type Failing = BTreeMap<PodUid, BTreeSet<u16>>;

impl Report {
    /// Starts the state of a pod that is kept out of the mesh on purpose.
    pub const NOT_ENROLLED: &str = "not enrolled";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SignRequest {
    pub identity: Identity,
    /// A pod on the asking node that has this identity.
    pub pod: PodUid,
    /// PEM. Only its public key is used.
    pub csr: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FromController {
    /// First of all, and whenever it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
    /// A snapshot first, then changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<Arc<Delta>>,
    /// All that this node is a canary for, whenever that changes. They end with the session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trials: Option<Vec<Arc<Trial>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signed: Option<SignResponse>,
    /// A number for the answer to repeat, and a [`crate::admin::Question`] that the proxy may be too old to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<(u64, Value)>,
    /// Why the controller is about to hang up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<String>,
}

impl FromController {
    pub fn update(delta: Arc<Delta>) -> Self {
        Self { update: Some(delta), ..Self::default() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SignResponse {
    pub identity: Identity,
    /// The PEM chain, leaf first, or the reason for refusing.
    pub chain: Result<String, String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_and_fields_from_a_later_version_are_passed_over() {
        let text = r#"{"later": [1], "update": {"replaces": ["east"], "policies": {"put": []}}}"#;
        let message: FromController = serde_json::from_str(text).unwrap();
        assert_eq!(message.update.unwrap().replaces, ["east".parse().unwrap()]);
    }
}
