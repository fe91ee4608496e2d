//! Choosing a host: tiers by their health, a zone within the tier, and the less loaded of two hosts in it.

mod breaker;
mod health;
mod latency;
mod outlook;
mod spill;
mod survey;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant, SystemTime};

pub use self::health::{Ejection, Health, Purpose, Ticket};
pub use self::latency::Sample;
pub use self::outlook::{HostOutlook, TierOutlook, Usage};
use self::survey::{Candidate, TierView};
use crate::route::{Member, Nearness, SUBSET, Tier};
use crate::{ClusterName, Place, Route, Target};

/// How long news of a pod may take to reach every node. One that has not heard by then may have no controller.
const NEWS: Duration = Duration::from_secs(1);
const DEFAULT_PENDING: u32 = 100;
/// Retries that may be made at once, those earned each second, and those earned by each connection.
const RETRY_BUDGET: (f32, f32, f32) = (100.0, 10.0, 0.2);

/// What the proxy knows of the way to each host.
pub trait Network {
    fn is_suspect(&self, target: Target<'_>) -> bool;
    fn round_trip(&self, target: Target<'_>) -> Option<Duration>;
    fn is_warm(&self, target: Target<'_>) -> bool;
    /// Makes a tunnel to it, or keeps the one there is.
    fn warm(&self, target: Target<'_>);
}

#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: SystemTime,
}

/// For one port of one service, on one node.
#[derive(Debug, Default)]
pub struct Balancer {
    pub health: Health,
    /// How much of the retry budget was in use, and when.
    retries: Option<(f32, Instant)>,
    waiting: u32,
    /// As of the latest call: see [`Self::failed_over`].
    away: Option<(Place, u32)>,
}

/// One connection's search for a host.
#[derive(Debug)]
pub struct Search {
    /// Well spread, and the same for all of a caller's connections. It decides the caller's subset.
    caller: u64,
    /// The part of the cluster's nodes that are in the caller's zone.
    zone_share: f32,
    random: fastrand::Rng,
    /// Decides the tier. It stays the same, or retries would be a way out of a Manual split.
    draw: f32,
    tried: Vec<u64>,
    counted: bool,
    queued: bool,
    /// The only other regions to use, whatever the route allows.
    confined_to: Option<Vec<Place>>,
    /// A tenant's home: the only cluster to use, and only if it fences the Service.
    pub bound_to: Option<ClusterName>,
    /// The host of its session affinity.
    pub prefers: Option<u64>,
    /// What its own cluster denies is not an outage, to be got around in another.
    pub denied_at_home: bool,
    /// See [`Self::came_too_early`]: when it first did, and whether it has since it last started over.
    too_early_since: Option<Instant>,
    is_too_early: bool,
    /// See [`Health::record`].
    pub owes_a_retry: bool,
}

#[derive(Debug)]
pub enum Pick<'a> {
    Host(Target<'a>, Ticket),
    /// Every healthy host is full. Ask again when one may not be, or call [`Balancer::leave_queue`].
    Wait,
    QueueFull,
    OutOfRetries,
    Nothing,
}

enum Found<'a> {
    Host(&'a Tier, &'a Member, Purpose),
    Full,
    Nothing,
}

impl Search {
    pub fn new(caller: u64, zone_share: f32, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (draw, tried) = (random.f32(), Vec::new());
        Self {
            caller,
            zone_share,
            random,
            draw,
            tried,
            counted: false,
            queued: false,
            confined_to: None,
            bound_to: None,
            prefers: None,
            denied_at_home: false,
            too_early_since: None,
            is_too_early: false,
            owes_a_retry: false,
        }
    }

    /// Every host may be tried again. Returns true if none has been tried before: one connection that waits for
    /// news must not count as many errors.
    pub fn start_over(&mut self) -> bool {
        self.is_too_early = false;
        self.tried.drain(..).count() == 0
    }

    /// A node of its own cluster has not heard of the caller. That is no outage, so for a while it is better to
    /// start over than to go far, or to a host that is unwell.
    pub fn came_too_early(&mut self, now: Instant) {
        self.too_early_since.get_or_insert(now);
        self.is_too_early = true;
    }

    fn awaits_news(&self, now: Instant) -> bool {
        self.is_too_early && self.too_early_since.is_some_and(|since| now < since + NEWS)
    }

    /// A rule that sends a Service's requests to another must not take them where its own could not go.
    pub fn confine(&mut self, called: &Route, backend: &Route) {
        let stays = called.traffic.manual && !backend.traffic.manual;
        self.confined_to = if stays { Some(Vec::new()) } else { called.traffic.regions.clone() };
    }

    pub fn is_queued(&self) -> bool {
        self.queued
    }

    fn is_new(&self, member: &Member) -> bool {
        !self.tried.contains(&member.rank)
    }
}

impl Balancer {
    pub fn pick<'a>(
        &mut self,
        route: &'a Route,
        search: &mut Search,
        network: &impl Network,
        now: Now,
    ) -> Pick<'a> {
        let traffic = &*route.traffic;
        self.health.traffic = route.traffic.clone();
        self.health.review(now.instant);
        // A region that has no endpoints left must come back as slowly as any other.
        for (_, gone) in self
            .health
            .tiers
            .iter_mut()
            .filter(|(key, _)| !traffic.manual && route.tiers.iter().all(|tier| tier.key != **key))
        {
            gone.damper.follow(0.0, traffic.failback, now.instant);
        }
        if !std::mem::replace(&mut search.counted, true) {
            self.use_retries(-RETRY_BUDGET.2, now.instant);
        }

        let mut tiers = survey::ranked(route, search.caller, network);
        if let Some(regions) = &search.confined_to {
            tiers.retain(|tier| tier.nearness != Nearness::OtherRegion || regions.contains(&tier.region));
        }
        if let Some(home) = &search.bound_to {
            tiers.retain(|tier| tier.fenced && *tier.cluster == *home.as_str());
        }
        let found = match self.find(route, &tiers, search, network, now, false) {
            // Those who are waiting come first.
            _ if self.waiting > 0 && !search.queued && search.tried.is_empty() => Found::Full,
            host @ Found::Host(..) => host,
            _ => self.find(route, &tiers, search, network, now, true),
        };
        let (tier, member, purpose) = match found {
            Found::Host(tier, member, purpose) => (tier, member, purpose),
            Found::Full if search.queued || self.waiting < traffic.max_pending.unwrap_or(DEFAULT_PENDING) => {
                self.waiting += u32::from(!std::mem::replace(&mut search.queued, true));
                return Pick::Wait;
            }
            Found::Full => return Pick::QueueFull,
            Found::Nothing => {
                self.leave_queue(search);
                return Pick::Nothing;
            }
        };
        self.leave_queue(search);
        if search.owes_a_retry && !self.use_retries(1.0, now.instant) {
            return Pick::OutOfRetries;
        }
        search.owes_a_retry = false;
        search.tried.push(member.rank);
        standbys(&tiers, tier, search.caller).for_each(|member| network.warm(member.target()));
        Pick::Host(member.target(), self.health.take(member, tier, purpose, now.instant))
    }

    pub fn leave_queue(&mut self, search: &mut Search) {
        self.waiting -= u32::from(std::mem::take(&mut search.queued));
    }

    pub fn has_queue(&self) -> bool {
        self.waiting > 0
    }

    /// Returns false, and takes nothing, if there is not that much left.
    fn use_retries(&mut self, amount: f32, now: Instant) -> bool {
        let earned = |since: Instant| now.saturating_duration_since(since).as_secs_f32() * RETRY_BUDGET.1;
        let used = self.retries.map_or(0.0, |(used, since)| (used - earned(since)).max(0.0)) + amount;
        if used <= RETRY_BUDGET.0 {
            self.retries = Some((used, now));
        }
        used <= RETRY_BUDGET.0
    }

    /// Unless `thorough`, it looks only at the tiers that are due some load, and only for a healthy host.
    fn find<'a>(
        &mut self,
        route: &'a Route,
        tiers: &[&'a Tier],
        search: &mut Search,
        network: &impl Network,
        now: Now,
        thorough: bool,
    ) -> Found<'a> {
        let (traffic, mut views) = (&*route.traffic, Vec::<TierView<'a>>::new());
        let sees_all = thorough || !traffic.split.is_empty() || search.prefers.is_some();
        for tier in tiers {
            if sees_all || views.iter().map(TierView::damped).sum::<f32>() < 100.0 {
                views.push(self.health.view(tier, traffic, search.caller, network, now));
            }
        }
        let shares = survey::shares(&views, traffic);
        for (view, share) in views.iter().zip(&shares) {
            self.health
                .tiers
                .entry(view.tier.key)
                .and_modify(|tier| tier.load = (share * 100.0).round() as u32);
        }
        if search.bound_to.is_none()
            && search.confined_to.is_none()
            && shares.iter().any(|share| *share > 0.0)
        {
            self.away = outlook::away(&views, &shares, traffic);
        }
        let drawn = weighted(&shares, search.draw);
        let last_loaded = shares.iter().rposition(|share| *share > 0.0).unwrap_or(usize::MAX);

        let mut order: Vec<_> = (0..views.len()).collect();
        let in_split =
            |tier: &Tier| traffic.split.iter().any(|(region, weight)| *region == tier.region && *weight > 0);
        order.sort_by_key(|index| (Some(*index) != drawn, !in_split(views[*index].tier)));
        let awaits_news = search.awaits_news(now.instant);
        let stays_home = search.denied_at_home || awaits_news;
        order.retain(|index| {
            let tier = views[*index].tier;
            // An evacuation never takes away the last endpoints, even in Manual mode.
            let in_region = !traffic.manual
                || views[*index].open < 1.0
                || tier.region == views[drawn.unwrap_or(0)].tier.region;
            in_region && !(tier.remote && stays_home)
        });
        let (open, evacuated): (Vec<_>, Vec<_>) = order.iter().partition(|index| views[**index].open > 0.0);

        for TierView { tier, .. } in open.iter().map(|index: &usize| &views[*index]) {
            let Some(member) = search.prefers.and_then(|rank| tier.find(rank)) else { continue };
            let Candidate { weight, full, .. } = self.health.candidate(member, traffic, now);
            if weight > 0.0 && !full && search.is_new(member) && !network.is_suspect(member.target()) {
                return Found::Host(tier, member, Purpose::Ordinary);
            }
        }
        // A connection takes one trial at most.
        for &index in open.iter().filter(|index| {
            (**index <= last_loaded || in_split(views[**index].tier)) && search.tried.is_empty()
        }) {
            if let Some(member) = views[index].trial {
                return Found::Host(views[index].tier, member, Purpose::Trial);
            }
        }
        for indexes in [open, evacuated].iter().take(if thorough { 2 } else { 1 }) {
            let mut among = indexes.iter().map(|index| &views[*index]);
            if let Some((view, member)) =
                among.clone().find_map(|view| Some((view, healthy_host(view, search, network, now.instant)?)))
            {
                return Found::Host(view.tier, member, Purpose::Ordinary);
            }
            if among.any(|view| {
                view.groups.iter().flat_map(|group| &group.hosts).any(|host| search.is_new(host.member))
            }) {
                return Found::Full;
            }
        }
        order.sort_unstable();
        match thorough && !awaits_news {
            true => self.last_resort(
                route,
                &order.iter().map(|index| views[*index].tier).collect::<Vec<_>>(),
                search,
                network,
                now,
            ),
            false => Found::Nothing,
        }
    }

    /// Pods that are terminating, then ejected ones, then those behind a suspect path: each nearest first.
    fn last_resort<'a>(
        &mut self,
        route: &Route,
        tiers: &[&'a Tier],
        search: &mut Search,
        network: &impl Network,
        now: Now,
    ) -> Found<'a> {
        let mut hosts = Vec::new();
        for (place, tier) in tiers.iter().enumerate() {
            let draining = tier.draining.ring(search.caller).take(SUBSET).map(|member| (member, true));
            for (member, draining) in
                draining.chain(tier.ready(search.caller).take(SUBSET).map(|member| (member, false)))
            {
                let (host, suspect) =
                    (self.health.candidate(member, &route.traffic, now), network.is_suspect(member.target()));
                let serving = draining && host.weight > 0.0 && !suspect;
                let order = (host.full, !serving, suspect, place, search.random.u32(..));
                hosts.extend(search.is_new(member).then_some((order, *tier, member)));
            }
        }
        match hosts.into_iter().min_by_key(|(order, ..)| *order) {
            Some(((true, ..), ..)) => Found::Full,
            Some(((_, false, ..), tier, member)) => Found::Host(tier, member, Purpose::Ordinary),
            Some((_, tier, member)) => Found::Host(tier, member, Purpose::LastResort),
            None => Found::Nothing,
        }
    }
}

fn healthy_host<'a>(
    view: &TierView<'a>,
    search: &mut Search,
    network: &impl Network,
    now: Instant,
) -> Option<&'a Member> {
    let drawn = weighted(&view.group_shares(search.zone_share), search.random.f32());
    let available = |index: usize| -> Vec<_> {
        view.groups[index].hosts.iter().filter(|host| !host.full && search.is_new(host.member)).collect()
    };
    let hosts =
        drawn.into_iter().chain(0..view.groups.len()).map(available).find(|hosts| !hosts.is_empty())?;

    let mut weights: Vec<_> = hosts.iter().map(|host| host.weight).collect();
    let first = weighted(&weights, search.random.f32())?;
    weights[first] = 0.0;
    let (first, second) = (hosts[first], hosts[weighted(&weights, search.random.f32()).unwrap_or(first)]);
    // A host that is starting slowly has few connections for that very reason, so they win it no more.
    let is_slow = |one: &Candidate<'_>, other: &Candidate<'_>| {
        latency::is_far_slower((one.latency, one.connections), (other.latency, other.connections), now)
    };
    let is_better =
        is_slow(first, second) || (second.connections < first.connections && !is_slow(second, first));
    let chosen = if is_better && second.weight >= first.weight { second } else { first };
    if !view.tier.remote || network.is_warm(chosen.member.target()) {
        return Some(chosen.member);
    }
    // Far away a handshake is slow, so a warm tunnel stands in while this one is made.
    network.warm(chosen.member.target());
    Some(hosts.iter().find(|host| network.is_warm(host.member.target())).unwrap_or(&chosen).member)
}

/// The two hosts whose tunnels are kept warm, in different clusters if there are two.
fn standbys<'a>(tiers: &[&'a Tier], serving: &'a Tier, caller: u64) -> impl Iterator<Item = &'a Member> {
    let others = tiers.iter().filter(move |tier| tier.remote && tier.key != serving.key);
    [0, 1]
        .into_iter()
        .flat_map(move |nth| others.clone().filter_map(move |tier| tier.ready(caller).nth(nth)))
        .take(2)
}

/// The index that `draw`, from 0 up to 1, falls on. `None` if all the weights are zero.
fn weighted(weights: &[f32], draw: f32) -> Option<usize> {
    let mut left = draw * weights.iter().sum::<f32>();
    let reached = |weight: &f32| {
        left -= weight;
        left < 0.0
    };
    weights.iter().position(reached).or(weights.iter().rposition(|weight| *weight > 0.0))
}
