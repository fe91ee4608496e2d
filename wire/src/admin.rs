//! What an operator's command asks a controller, and through it the proxies. The controller takes these only on its
//! own loopback, so it is Kubernetes' right to forward a port that decides who may ask.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use causeway_model::balance::Usage;
use causeway_model::drill::{Drill, DrillReport};
use causeway_model::trial::Tally;
use causeway_model::{ClusterName, Flow, Name, Namespace, NodeName, Place, PodUid, ServiceName};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One is sent on each connection, and gets one [`Answer`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Inquiry {
    /// For a [`Survey`].
    Survey,
    /// For an [`Inspection`].
    Inspect,
    /// For its UID and its node.
    Pod(Namespace, Name),
    Log(LogOrder),
    /// For an [`Answer`] from each of these nodes, or of all, that is connected to this replica.
    Proxies(Option<BTreeSet<NodeName>>, Question),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "ask", content = "of")]
pub enum Question {
    /// For a [`NodeStatus`].
    Status,
    /// For a [`NodeTraffic`].
    Traffic,
    /// For an [`Explanation`].
    Explain {
        pod: PodUid,
        service: ServiceName,
        port: u16,
        imported: bool,
    },
    /// For a [`Ruling`] on each.
    Admit(Vec<Flow>),
    /// For a [`Reach`] of each.
    Reach(Vec<Site>),
    Log(LogOrder),
    /// For how many endpoints it takes.
    StartDrill {
        drill: Drill,
        dry_run: bool,
    },
    /// That one, or whichever there is. For its [`DrillState`], if there has been one.
    StopDrill(Option<u64>),
}

pub type Answer = Result<Value, String>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogOrder {
    pub level: String,
    pub access_log: bool,
    /// After this the settings that it started with return.
    pub time: Duration,
}

/// Carries out a [`LogOrder`].
pub type Retune = Box<dyn Fn(LogOrder) -> Result<(), String> + Send + Sync>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub address: IpAddr,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Survey {
    pub cluster: ClusterName,
    pub version: String,
    pub time: SystemTime,
    pub root: String,
    /// The fingerprints of all that it trusts.
    pub roots: BTreeSet<String>,
    pub root_expires: SystemTime,
    pub issuer_expires: SystemTime,
    /// Why its CA Secret is not in use, if it is not.
    pub refused_secret: Option<String>,
    pub peers: Vec<PeerSurvey>,
    /// Those that should have a proxy.
    pub nodes: BTreeSet<NodeName>,
    /// Pods of enrolled namespaces that the mesh leaves out, and why.
    pub left_out: BTreeMap<String, String>,
    pub ignores_foreign_policies: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PeerSurvey {
    pub name: ClusterName,
    pub address: String,
    pub has_gateway: bool,
    /// Why there is no session, if there is none.
    pub trouble: Option<String>,
    /// Of what it last said. `None` if it has not been heard since this replica started.
    pub age: Option<Duration>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Inspection {
    pub findings: Vec<Finding>,
    /// Its own nodes, and those of its peers' that it knows of.
    pub sites: BTreeSet<Site>,
    /// Of what should be alike in every cluster, by namespace.
    pub fingerprints: BTreeMap<Namespace, BTreeMap<String, u64>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    /// Its heading in the troubleshooting page.
    pub check: String,
    pub problem: String,
    pub fix: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    #[serde(other)]
    Warning,
}

impl Severity {
    pub fn finding(self, check: &str, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: self, check: check.into(), problem: problem.into(), fix: fix.into() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub time: SystemTime,
    /// Why new pods would not be captured as they start, if they would not.
    pub unready: Option<String>,
    pub captured: usize,
    pub uncaptured: BTreeMap<String, String>,
    /// When the first of its certificates does.
    pub leaf_expires: Option<SystemTime>,
    pub paths: Vec<(ClusterName, PathStatus)>,
    /// The region that has most of what is away from home, and the percentage that is away.
    pub failed_over: BTreeMap<String, (Place, u32)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathStatus {
    pub answers: bool,
    pub transport: String,
    pub round_trip_ms: Option<f64>,
    pub mtu: Option<u16>,
}

/// Its counts only rise, until a Service is forgotten.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeTraffic {
    pub regions: Vec<(ServiceName, Place, Usage)>,
    /// As their callers saw them.
    pub calls: Vec<(ServiceName, Tally)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub per_request: bool,
    /// Whether only an evacuation moves calls between regions.
    pub manual: bool,
    /// What else bears on a call, in sentences.
    pub notes: Vec<String>,
    pub tiers: Vec<TierSheet>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TierSheet {
    pub cluster: Place,
    pub region: Place,
    pub remote: bool,
    pub share_percent: u32,
    pub health_percent: u32,
    pub evacuated: bool,
    pub ready: usize,
    pub listed: usize,
    /// The caller's subset.
    pub endpoints: Vec<EndpointSheet>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSheet {
    /// A pod's name where that is known, or else its UID or address.
    pub name: String,
    pub zone: Option<Place>,
    pub breaker: String,
    /// Why it takes no calls, if that is its own doing.
    pub fault: Option<String>,
    pub in_flight: u32,
    /// `None` within the node, and outside the mesh.
    pub path: Option<PathStatus>,
    /// `None` outside the mesh.
    pub flow: Option<Flow>,
    pub egress: Option<Ruling>,
    /// The command fills it in, from the destination's proxy.
    pub ingress: Option<Ruling>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ruling {
    pub allowed: bool,
    pub why: String,
    /// The destination's name, if it is on the node that was asked.
    pub pod: Option<Name>,
}

/// What gets through to a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reach {
    /// Whether it was that very node that answered.
    pub tcp: Result<bool, String>,
    /// These are `None` where they do not apply.
    pub udp: Option<bool>,
    pub gateway: Option<bool>,
    /// The largest packet that passes, and the largest that should.
    pub mtu: Option<(Option<u16>, u16)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DrillState {
    pub drill: Drill,
    pub report: DrillReport,
}

/// Something that a proxy has seen, for an Event.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Notice {
    pub service: ServiceName,
    pub reason: NoticeReason,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NoticeReason {
    FailedOver,
    FailedBack,
    Ejected,
    #[serde(other)]
    Newer,
}
