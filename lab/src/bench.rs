//! What the benchmarks have in common.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::{Cluster, ENROLLED, put, recent_logs, require, sandbox};

/// Runs `benchmark` in a sandbox. Each of `programs` comes with its Debian package.
pub fn main(programs: &[(&str, &str)], benchmark: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    if !sandbox::is_inside() {
        require(programs)?;
        std::process::exit(sandbox::rerun()?);
    }
    sandbox::settle_in()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    benchmark().inspect_err(|_| eprint!("{}", recent_logs()))
}

pub fn setting(name: &str, default: usize) -> anyhow::Result<usize> {
    std::env::var(name)
        .map_or(Ok(default), |text| text.parse().with_context(|| format!("{name} must be a number")))
}

/// The binary that `CAUSEWAY` names.
pub fn binary(default: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(std::env::var_os("CAUSEWAY").unwrap_or(default.into()))
}

/// Every call through Causeway must then pass a NetworkPolicy and an AccessPolicy.
pub fn enforce_policies(cluster: &Cluster, ports: &[u16]) -> anyhow::Result<()> {
    let callers = json!([{"cluster": "uksouth", "namespace": ENROLLED, "serviceAccount": "*"}]);
    put(
        cluster,
        "NetworkPolicy",
        "bench",
        json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]}),
    )?;
    put(
        cluster,
        "AccessPolicy",
        "bench",
        json!({"podSelector": {}, "allow": [{"from": callers, "ports": ports}]}),
    )
}

pub fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[sorted.len() * percent / 100]
}

#[derive(Debug, Clone, Copy)]
pub struct Summary {
    pub median: f64,
    /// Half the range, as a percentage of the median. One sample has none.
    pub spread: Option<f64>,
}

impl Summary {
    pub fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let median = (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0;
        let spread = (sorted[sorted.len() - 1] - sorted[0]) * 50.0 / median.abs();
        Self { median, spread: (sorted.len() > 1 && median != 0.0).then_some(spread) }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, spread } = self;
        write!(f, "{median:.*}", usize::from(*median != 0.0 && median.abs() < 100.0))?;
        spread.map_or(Ok(()), |spread| write!(f, " ±{spread:.0}%"))
    }
}
