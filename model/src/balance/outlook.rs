//! What a balancer would do now, and what it has done, for operators to read.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::survey::{self, TierView};
use super::{Balancer, Network, Now, Search};
use crate::route::{Nearness, SUBSET};
use crate::{Place, Route, Target, Traffic};

const FAILING: &str = "fails its health check";

/// A service that has not been called for this long is not failed over.
const RECENT: Duration = Duration::from_secs(30);

pub struct TierOutlook<'a> {
    pub cluster: &'a Place,
    pub region: &'a Place,
    /// From 0 to 1.
    pub share: f32,
    /// From 0 to 100.
    pub health: f32,
    pub evacuated: bool,
    pub ready: usize,
    pub listed: usize,
    pub hosts: Vec<HostOutlook<'a>>,
}

pub struct HostOutlook<'a> {
    pub target: Target<'a>,
    pub zone: Option<&'a Place>,
    pub breaker: String,
    /// Why it takes no calls, if that is its own doing.
    pub fault: Option<&'static str>,
    pub in_flight: u32,
}

/// Of one tier. A call that is retried counts once for each endpoint that it tries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub tries: u64,
    pub errors: u64,
    /// How many were answered, and the microseconds that they took in all.
    pub answers: u64,
    pub microseconds: u64,
    /// These two are as things stand.
    pub in_flight: u64,
    pub ejected: u64,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        (self.tries, self.errors) = (self.tries + other.tries, self.errors + other.errors);
        (self.answers, self.microseconds) =
            (self.answers + other.answers, self.microseconds + other.microseconds);
        (self.in_flight, self.ejected) = (self.in_flight + other.in_flight, self.ejected + other.ejected);
    }
}

impl Balancer {
    /// By the same views and shares that [`Self::pick`] draws from.
    pub fn outlook<'a>(
        &mut self,
        route: &'a Route,
        &Search { caller, .. }: &Search,
        network: &impl Network,
        now: Now,
    ) -> Vec<TierOutlook<'a>> {
        let (traffic, tiers) = (&*route.traffic, survey::ranked(route, caller, network));
        let views: Vec<_> =
            tiers.iter().map(|tier| self.health.view(tier, traffic, caller, network, now)).collect();
        let outlook = |(view, share): (&TierView<'a>, f32)| {
            let (tier, hosts) = (view.tier, &self.health.hosts);
            let host = |member: &'a crate::route::Member| {
                let known = hosts.get(&member.rank);
                let (breaker, fault) = match known.map(|host| &host.breaker) {
                    _ if member.is_failing() => (FAILING.into(), Some(FAILING)),
                    Some(breaker) => (
                        breaker.describe(now.instant),
                        (!breaker.is_closed()).then_some("ejected for its errors"),
                    ),
                    None => ("closed".into(), None),
                };
                HostOutlook {
                    target: member.target(),
                    zone: member.zone(),
                    breaker,
                    fault,
                    in_flight: known.map_or(0, |host| host.connections),
                }
            };
            TierOutlook {
                cluster: &tier.cluster,
                region: &tier.region,
                share,
                health: view.damped(),
                evacuated: view.open < 1.0,
                ready: tier.ready(caller).count(),
                listed: tier.groups.iter().map(|group| group.listed).sum(),
                hosts: tier
                    .groups
                    .iter()
                    .flat_map(|group| group.ring(caller).take(SUBSET))
                    .map(host)
                    .collect(),
            }
        };
        views.iter().zip(survey::shares(&views, traffic)).map(outlook).collect()
    }

    /// An endpoint that has gone never gets its trial, so one that is due a trial does not count as ejected.
    pub fn usage(&self, now: Instant) -> impl Iterator<Item = (Place, Usage)> {
        self.health.tiers.iter().filter(|(_, tier)| tier.usage.tries > 0).map(move |(key, tier)| {
            let hosts = self.health.hosts.values().filter(|host| host.tier == *key);
            let (in_flight, ejected) = (
                hosts.clone().map(|host| u64::from(host.connections)).sum(),
                hosts.filter(|host| !host.breaker.is_closed() && !host.breaker.is_due_a_trial(now)).count(),
            );
            (tier.region.clone(), Usage { in_flight, ejected: ejected as u64, ..tier.usage })
        })
    }

    /// Whether its latest call found it where it should be.
    pub fn is_home(&self) -> bool {
        self.away.is_none()
    }

    /// The region that has most of what is away from where it should be, and the percentage that is away.
    pub fn failed_over(&self, now: Instant) -> Option<(Place, u32)> {
        self.away.clone().filter(|_| {
            self.health.reviewed.is_some_and(|at| now < at + self.health.traffic.outliers.interval + RECENT)
        })
    }
}

/// With a `split`, it is the shares of regions that take nothing which are away.
pub(super) fn away(views: &[TierView<'_>], shares: &[f32], traffic: &Traffic) -> Option<(Place, u32)> {
    // A Service that only other clusters offer has no home to be away from.
    views.iter().find(|view| view.tier.nearness == Nearness::Home || !traffic.split.is_empty())?;
    let loaded = || views.iter().zip(shares).filter(|(_, share)| **share > 0.0);
    let is_lost = |region: &Place| loaded().all(|(view, _)| view.tier.region != *region);
    let weight = |only_lost: bool| {
        traffic
            .split
            .iter()
            .filter(|(region, _)| !only_lost || is_lost(region))
            .map(|(_, weight)| *weight as f32)
            .sum::<f32>()
    };
    let hosts =
        loaded().filter(|(view, _)| !traffic.split.is_empty() || view.tier.nearness != Nearness::Home);
    let part = if traffic.split.is_empty() {
        hosts.clone().map(|(_, share)| share).sum()
    } else {
        weight(true) / weight(false)
    };
    let (most, _) = hosts.max_by(|one, other| one.1.total_cmp(other.1)).filter(|_| part >= 0.005)?;
    Some((most.tier.region.clone(), (part * 100.0).round() as u32))
}
