//! What one node has learned of the hosts behind one port of a service.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::breaker::{Breaker, Tally, WOBBLE, outlier_threshold};
use super::latency::{Latency, Sample};
use super::outlook::Usage;
use super::spill::Damper;
use crate::route::{Member, Tier};
use crate::{Place, PodUid, Target, Traffic};

/// Where most hosts of a tier fail only now and then, the tier is overloaded, and ejecting some would sink
/// the rest. A host then needs this many times the usual run of errors.
const STRAINED_PATIENCE: u32 = 5;
/// An overloaded tier's load is cut to what it served, judged by this many outcomes, no oftener than this.
const SHEDDING: (u32, Duration) = (40, Duration::from_millis(250));
const TOLERATED_SUCCESS_RATE: f32 = 0.95;
const FORGET_AFTER: Duration = Duration::from_secs(900);

#[derive(Debug, Default)]
pub struct Health {
    pub(super) hosts: HashMap<u64, Host>,
    pub(super) tiers: HashMap<u64, TierHealth>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) reviewed: Option<Instant>,
    news: Vec<Ejection>,
}

#[derive(Debug)]
pub(super) struct Host {
    pub breaker: Breaker,
    /// On an HTTP port, requests.
    pub connections: u32,
    pub latency: Option<Latency>,
    name: String,
    pod: Option<PodUid>,
    pub tier: u64,
    used: Instant,
}

#[derive(Debug)]
pub(super) struct TierHealth {
    pub damper: Damper,
    /// The percentage of connections that it was last given.
    pub load: u32,
    pub region: Place,
    pub usage: Usage,
    tally: Tally,
    judged: Instant,
}

#[derive(Debug, PartialEq)]
pub struct Ejection {
    pub host: String,
    pub pod: Option<PodUid>,
    pub why: &'static str,
    pub time: Duration,
}

/// One connection's place on a host. It must be given back to [`Health::release`].
#[derive(Debug)]
pub struct Ticket {
    pub host: u64,
    pub region: Place,
    pub latency: Option<Sample>,
    pub(super) purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Ordinary,
    /// The one connection that a half-open host is given.
    Trial,
    /// Nothing healthy is left.
    LastResort,
    /// Its outcome has been recorded.
    Settled,
}

impl Ticket {
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }
}

impl TierHealth {
    pub fn new(region: Place, level: f32, now: Instant) -> Self {
        Self {
            damper: Damper::new(level, now),
            load: 0,
            region,
            usage: Usage::default(),
            tally: Tally::default(),
            judged: now,
        }
    }
}

impl Health {
    pub(super) fn take(&mut self, member: &Member, tier: &Tier, purpose: Purpose, now: Instant) -> Ticket {
        let new = || Host {
            breaker: Breaker::default(),
            connections: 0,
            latency: None,
            name: member.target().to_string(),
            pod: if let Target::Pod { pod, .. } = member.target() { Some(pod.uid.clone()) } else { None },
            tier: tier.key,
            used: now,
        };
        let host = self.hosts.entry(member.rank).or_insert_with(new);
        (host.connections, host.used, host.tier) = (host.connections + 1, now, tier.key);
        if purpose == Purpose::Trial {
            host.breaker.start_trial();
        }
        self.count(tier.key, |usage| usage.tries += 1);
        Ticket { host: member.rank, region: tier.region.clone(), latency: None, purpose }
    }

    /// The host took the connection. It may yet reset it unanswered.
    pub fn connected(&mut self, ticket: &Ticket, now: Instant) {
        if let Some(host) = self.hosts.get_mut(&ticket.host).filter(|_| ticket.purpose == Purpose::Trial) {
            host.breaker.trial_connected(now);
        }
    }

    /// Returns whether trying again after this error counts against the retry budget. Errors on the way to an
    /// ejection are few by their nature, so those are free.
    pub fn record(&mut self, ticket: &mut Ticket, success: bool, now: Instant) -> bool {
        let (purpose, policy) =
            (std::mem::replace(&mut ticket.purpose, Purpose::Settled), self.traffic.outliers);
        let Some(tier) = self.hosts.get(&ticket.host).map(|host| host.tier) else { return false };
        if !success && purpose != Purpose::Settled {
            self.count(tier, |usage| usage.errors += 1);
        }
        let strained = !success && self.is_strained(tier, now);
        let patient = strained || self.tiers.get(&tier).is_some_and(|tier| tier.damper.is_near_capacity(now));
        let Some(host) = self.hosts.get_mut(&ticket.host) else { return false };
        let mut eject = |host: &mut Host, why| {
            self.news.push(Ejection {
                host: host.name.clone(),
                pod: host.pod.clone(),
                why,
                time: host.breaker.eject(policy, now),
            });
        };
        match (purpose, host.breaker.is_closed()) {
            (Purpose::Settled, _) | (Purpose::Ordinary, false) => {}
            (_, false) if success => host.breaker.readmit(now),
            (Purpose::Trial, false) => eject(host, "it failed its trial"),
            (Purpose::LastResort, false) => {}
            (_, true) => {
                host.breaker.record(success, now);
                if host.breaker.run >= policy.consecutive_errors * if patient { STRAINED_PATIENCE } else { 1 }
                {
                    eject(host, "it failed too many times in a row");
                }
                self.shed(tier, success, now);
            }
        }
        strained || purpose == Purpose::LastResort
    }

    pub fn release(&mut self, ticket: &Ticket, now: Instant) {
        let Some(host) = self.hosts.get_mut(&ticket.host) else { return };
        host.connections -= 1;
        if let Some(sample) = ticket.latency {
            host.latency = Latency::after(host.latency, sample, now);
        }
        if ticket.purpose == Purpose::Trial {
            host.breaker.trial_ended(now);
        }
        if let (tier, Some(Sample::Took(time))) = (host.tier, ticket.latency) {
            self.count(tier, |usage| {
                *usage += Usage { answers: 1, microseconds: time.as_micros() as u64, ..Usage::default() }
            });
        }
    }

    fn count(&mut self, tier: u64, change: impl FnOnce(&mut Usage)) {
        self.tiers.entry(tier).and_modify(|tier| change(&mut tier.usage));
    }

    pub fn take_news(&mut self) -> Vec<Ejection> {
        std::mem::take(&mut self.news)
    }

    /// Whether there is nothing left to remember.
    pub fn is_stale(&self, now: Instant) -> bool {
        self.reviewed.is_none_or(|at| now >= at + FORGET_AFTER)
    }

    /// Compares success rates, once an interval.
    pub(super) fn review(&mut self, now: Instant) {
        let policy = self.traffic.outliers;
        if self.reviewed.is_some_and(|at| now < at + policy.interval) {
            return;
        }
        self.reviewed = Some(now);
        self.hosts.retain(|_, host| host.connections > 0 || now < host.used + FORGET_AFTER);
        let mut by_tier = HashMap::<_, Vec<_>>::new();
        for (rank, host) in &mut self.hosts {
            by_tier.entry(host.tier).or_default().extend(host.breaker.take_rate().map(|rate| (*rank, rate)));
        }
        by_tier.retain(|tier, _| !self.is_strained(*tier, now));
        for rated in by_tier.values() {
            let threshold = outlier_threshold(&rated.iter().map(|(_, rate)| *rate).collect::<Vec<_>>());
            for (rank, _) in rated.iter().filter(|(_, rate)| *rate < threshold) {
                let Some(host) = self.hosts.get_mut(rank) else { continue };
                let (why, time) = ("it succeeds less often than the others", host.breaker.eject(policy, now));
                self.news.push(Ejection { host: host.name.clone(), pod: host.pod.clone(), why, time });
            }
        }
    }

    fn is_strained(&self, tier: u64, now: Instant) -> bool {
        let serving = self
            .hosts
            .values()
            .filter(|host| host.tier == tier && host.breaker.is_closed() && now < host.used + WOBBLE);
        serving.map(|host| if host.breaker.is_wobbling(now) { 1 } else { -1 }).sum::<i64>() > 0
    }

    fn shed(&mut self, key: u64, success: bool, now: Instant) {
        let Some(tier) = self.tiers.get_mut(&key) else { return };
        tier.tally.add(success);
        let Some(rate) =
            (now >= tier.judged + SHEDDING.1).then(|| tier.tally.take_rate(SHEDDING.0)).flatten()
        else {
            return;
        };
        tier.judged = now;
        if rate < TOLERATED_SUCCESS_RATE
            && !self.traffic.manual
            && self.is_strained(key, now)
            && let Some(TierHealth { damper, load, .. }) = self.tiers.get_mut(&key)
        {
            damper.shed(damper.level().min(*load as f32) * rate.max(0.5), self.traffic.failback, now);
        }
    }
}
