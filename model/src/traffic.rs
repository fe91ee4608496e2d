//! What TrafficPolicy and Evacuation say about one service.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::http::rate::RateLimit;
use crate::http::tenancy::TenantRouting;

/// A region or a zone, as a node's label gives it.
pub type Place = arcstr::ArcStr;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// The other regions that may be used, in order. `None` is all of them, nearest first.
    pub regions: Option<Vec<Place>>,
    /// Only an evacuation moves traffic between regions.
    pub manual: bool,
    pub split: Vec<(Place, u32)>,
    pub failback: Failback,
    pub outliers: Outliers,
    pub max_connections_per_host: Option<u32>,
    pub max_requests_per_host: Option<u32>,
    pub rate_limit: Option<RateLimit>,
    /// How many connections or requests may wait for a host with room.
    pub max_pending: Option<u32>,
    pub evacuations: Vec<Evacuation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Arc<TenantRouting>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Failback {
    pub after: Duration,
    /// From none of the load to all of it.
    pub ramp_up: Duration,
}

impl Default for Failback {
    fn default() -> Self {
        Self { after: Duration::from_secs(10), ramp_up: Duration::from_secs(30) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Outliers {
    pub consecutive_errors: u32,
    /// How often success rates are compared.
    pub interval: Duration,
    pub base_ejection_time: Duration,
}

impl Default for Outliers {
    fn default() -> Self {
        Self {
            consecutive_errors: 3,
            interval: Duration::from_secs(2),
            base_ejection_time: Duration::from_secs(15),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Evacuation {
    /// A region's name, or a cluster's.
    pub target: Place,
    /// By the wall clock, so that a proxy which restarts takes it up where it was.
    pub started: SystemTime,
    pub over: Duration,
}

impl Evacuation {
    /// The share of its usual load that the target may still take.
    pub fn remaining(&self, now: SystemTime) -> f32 {
        1.0 - progress(now.duration_since(self.started).unwrap_or_default(), self.over)
    }
}

/// A pod's own node dials this port of it, and tells everyone else.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HealthCheck {
    pub port: u16,
    #[serde(default)]
    pub ipv6: bool,
    #[serde(default)]
    pub probe: Probe,
    pub interval: Duration,
}

/// The most telling comes first.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(tag = "by")]
pub enum Probe {
    Grpc {
        service: String,
    },
    Http {
        path: String,
        host: Option<String>,
        http2: bool,
    },
    #[default]
    #[serde(other)]
    Tcp,
}

/// No port has this number. Among a pod's failing ports, it says that the pod is only too slow to answer.
pub const TOO_SLOW: u16 = 0;

/// A health check's verdict, which changes only when two results in a row disagree with it.
#[derive(Debug, Default)]
pub struct Checked {
    pub failing: bool,
    disputed: bool,
}

impl Checked {
    pub fn record(&mut self, failed: bool) {
        let disagrees = failed != self.failing;
        self.failing ^= disagrees && self.disputed;
        self.disputed = disagrees && !self.disputed;
    }
}

/// From 0 to 1. What takes no time is done at once.
pub(crate) fn progress(elapsed: Duration, whole: Duration) -> f32 {
    if elapsed >= whole { 1.0 } else { elapsed.div_duration_f32(whole) }
}
