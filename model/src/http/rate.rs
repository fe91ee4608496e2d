//! Token buckets, and a node's part in a budget that it shares with others.
//!
//! No request waits for the shared bucket. A node spends on credit, up to its share, and pays afterwards; for
//! demand beyond its share it leases tokens ahead. So if the shared bucket cannot be reached, the share is what is left.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// For one Service on one node. Further keys share one bucket.
pub const MOST_KEYS: usize = 65_536;
/// A node counts as sharing a budget for this long after it last used it.
pub const PRESENCE: Duration = Duration::from_secs(30);
/// The longest pause between two settlements.
pub const SETTLING: Duration = Duration::from_millis(100);
const LEASE: Duration = Duration::from_secs(2);
const TIDY_PAUSE: Duration = Duration::from_secs(1);
const OVERFLOW: Key = 0;

/// A digest of an identity, or of a header's value.
pub type Key = u128;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    pub per_second: f64,
    pub burst: u32,
    pub key_header: Option<String>,
    pub scope: Scope,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    PerNode,
    PerCluster,
    #[serde(other)]
    Global,
}

impl RateLimit {
    /// The rate and the burst of one of so many nodes.
    fn share(&self, nodes: u32) -> (f64, f64) {
        let nodes = f64::from(nodes.max(1));
        (self.per_second / nodes, (f64::from(self.burst) / nodes).max(1.0))
    }

    /// What the shared bucket holds. Spending is reported late, and must find the tokens earned meanwhile.
    pub fn shared_capacity(&self) -> f64 {
        f64::from(self.burst) + (2.0 * SETTLING.as_secs_f64() * self.per_second).floor()
    }
}

#[derive(Debug)]
pub struct Limiter {
    pub limit: RateLimit,
    buckets: HashMap<Key, Bucket>,
    /// The keys with something to settle.
    unsettled: Vec<Key>,
    /// How many nodes a key is taken to be shared by, until the shared bucket has said.
    assumed_nodes: u32,
    most_nodes: Option<u32>,
    used: Instant,
    tidied: Instant,
}

#[derive(Debug)]
struct Bucket {
    credit: f64,
    at: Instant,
    used: Instant,
    /// How many are using this key.
    nodes: Option<u32>,
    leased: u32,
    /// Since the last claim: requests let through on credit, and those that the credit did not cover.
    owed: u32,
    beyond: u32,
    is_unsettled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Claim {
    pub key: Key,
    /// To be taken from the shared bucket whatever it holds. Below zero, it is a lease given back.
    pub owed: i64,
    pub wanted: u32,
}

impl Limiter {
    pub fn new(limit: RateLimit, now: Instant) -> Self {
        Self {
            limit,
            buckets: HashMap::new(),
            unsettled: Vec::new(),
            assumed_nodes: 1,
            most_nodes: None,
            used: now,
            tidied: now,
        }
    }

    /// The error is how long to wait. `alone_among` is how many nodes are in the limit's scope, if the shared
    /// bucket is out of reach.
    pub fn take(&mut self, mut key: Key, alone_among: Option<u32>, now: Instant) -> Result<(), Duration> {
        self.most_nodes = self.most_nodes.filter(|_| now < self.used + PRESENCE);
        (self.used, self.assumed_nodes) =
            (now, alone_among.map_or(1, |possible| self.most_nodes.unwrap_or(possible)));
        // Forgetting a bucket that is in use would refill it.
        if self.buckets.len() >= MOST_KEYS && !self.buckets.contains_key(&key) && self.tidy(now) >= MOST_KEYS
        {
            key = OVERFLOW;
        }
        let new = Bucket {
            credit: f64::MAX,
            at: now,
            used: now,
            nodes: None,
            leased: 0,
            owed: 0,
            beyond: 0,
            is_unsettled: false,
        };
        let bucket = self.buckets.entry(key).or_insert(new);
        bucket.nodes = bucket.nodes.filter(|_| now < bucket.used + PRESENCE);
        let (rate, capacity) = self.limit.share(bucket.nodes.unwrap_or(self.assumed_nodes));
        (bucket.credit, bucket.at, bucket.used) = (bucket.credit_at(now, rate).min(capacity), now, now);
        if self.limit.scope != Scope::PerNode && !std::mem::replace(&mut bucket.is_unsettled, true) {
            self.unsettled.push(key);
        }
        if bucket.credit >= 1.0 {
            (bucket.credit, bucket.owed) = (bucket.credit - 1.0, bucket.owed.saturating_add(1));
            return Ok(());
        }
        bucket.beyond = bucket.beyond.saturating_add(1);
        let wait = || Duration::try_from_secs_f64((1.0 - bucket.credit) / rate).unwrap_or(Duration::MAX);
        bucket.leased = bucket.leased.checked_sub(1).ok_or_else(wait)?;
        Ok(())
    }

    pub fn has_claims(&self) -> bool {
        !self.unsettled.is_empty()
    }

    pub fn claims(&mut self, now: Instant) -> Vec<Claim> {
        let mut claims = Vec::new();
        self.unsettled.retain(|key| {
            let Some(bucket) = self.buckets.get_mut(key) else { return false };
            let returned = if now >= bucket.used + LEASE { std::mem::take(&mut bucket.leased) } else { 0 };
            let (owed, beyond) = (std::mem::take(&mut bucket.owed), std::mem::take(&mut bucket.beyond));
            let claim = Claim {
                key: *key,
                owed: i64::from(owed) - i64::from(returned),
                wanted: beyond.saturating_sub(bucket.leased),
            };
            claims.extend((claim.owed != 0 || beyond > 0).then_some(claim));
            bucket.is_unsettled = bucket.leased > 0 || claim.wanted > 0;
            bucket.is_unsettled
        });
        claims
    }

    /// `level` is what the shared bucket held after the claim, and `nodes` how many are using that key.
    pub fn settle(&mut self, key: Key, granted: u32, level: f64, nodes: u32, now: Instant) {
        self.most_nodes = self.most_nodes.max(Some(nodes));
        let (share, (_, capacity)) = (level / f64::from(nodes.max(1)), self.limit.share(nodes));
        let Some(bucket) = self.buckets.get_mut(&key) else { return };
        let credit = if level >= 1.0 { share.clamp(1.0, capacity) } else { share };
        (bucket.credit, bucket.at, bucket.nodes) = (credit - f64::from(bucket.owed), now, Some(nodes));
        bucket.leased = bucket.leased.saturating_add(granted);
    }

    /// Forgets the buckets that are as good as new. Returns how many are left.
    pub fn tidy(&mut self, now: Instant) -> usize {
        if now >= self.tidied + TIDY_PAUSE {
            self.buckets.retain(|_, bucket| {
                let (rate, capacity) = self.limit.share(bucket.nodes.unwrap_or(self.assumed_nodes));
                let has_company = bucket.nodes > Some(1) && now < bucket.used + PRESENCE;
                bucket.is_unsettled || has_company || bucket.credit_at(now, rate) < capacity
            });
            self.tidied = now;
        }
        self.buckets.len()
    }

    pub fn is_forgettable(&mut self, now: Instant) -> bool {
        self.tidy(now) == 0 && now >= self.used + PRESENCE
    }
}

impl Bucket {
    fn credit_at(&self, now: Instant, rate: f64) -> f64 {
        self.credit + rate * now.saturating_duration_since(self.at).as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(per_second: f64, burst: u32, scope: Scope) -> RateLimit {
        RateLimit { per_second, burst, key_header: None, scope }
    }

    /// What each node lets through in 20 s, at these rates of demand. The shared bucket is lost at `outage` ms.
    fn simulate(limit: &RateLimit, demand: [u64; 3], outage: u64) -> [u32; 3] {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        let mut nodes = demand.map(|_| (Limiter::new(limit.clone(), start), 0, 0));
        let (mut level, mut at, active) =
            (f64::from(limit.burst), 0, demand.iter().filter(|rate| **rate > 0).count());
        for time in 0..20_000 {
            let now = start + Duration::from_millis(time);
            for ((limiter, passed, due), rate) in nodes.iter_mut().zip(demand) {
                for _ in rate * time / 1000..rate * (time + 1) / 1000 {
                    *passed += u32::from(limiter.take(1, (time >= outage).then_some(10), now).is_ok());
                }
                if time < *due {
                    continue;
                }
                *due = time + random.u64(50..100);
                for Claim { key, owed, wanted } in limiter.claims(now).into_iter().filter(|_| time < outage) {
                    level = limit
                        .shared_capacity()
                        .min(level + (time - at) as f64 / 1000.0 * limit.per_second - owed as f64);
                    let granted = level.floor().clamp(0.0, wanted.into());
                    (level, at) = (level - granted, time);
                    limiter.settle(key, granted as u32, level, active as u32, now);
                }
            }
        }
        nodes.map(|(_, passed, _)| passed)
    }

    #[test]
    fn a_shared_budget_holds_however_the_demand_is_spread() {
        for (rate, burst) in [(5.0, 1), (100.0, 100), (2000.0, 10)] {
            let (limit, due) = (limit(rate, burst, Scope::Global), 20.0 * rate + f64::from(burst));
            for demand in [[5000, 5000, 5000], [5000, 0, 0], [5000, 20, 1]] {
                let total = f64::from(simulate(&limit, demand, u64::MAX).iter().sum::<u32>());
                assert!((total / due - 1.0).abs() < 0.05, "{total} of {due} at {demand:?}");
            }
        }
    }

    #[test]
    fn a_busy_node_leaves_a_quiet_one_its_share_and_uneven_demand_within_the_limit_passes() {
        let limit = limit(300.0, 300, Scope::Global);
        assert!(simulate(&limit, [5000, 20, 0], u64::MAX)[1] > 20 * 20 * 8 / 10);
        assert_eq!(simulate(&limit, [250, 10, 10], u64::MAX), [5000, 200, 200]);
    }

    #[test]
    fn without_the_shared_bucket_each_node_keeps_to_its_share() {
        let limit = limit(300.0, 30, Scope::Global);
        assert!(simulate(&limit, [5000; 3], 1000).iter().all(|passed| (1900..2100).contains(passed)));
        assert_eq!(
            simulate(&limit, [5000; 3], 0).map(|passed| passed / 10),
            [60; 3],
            "a tenth each, as ten could call"
        );
    }

    #[test]
    fn a_key_that_one_node_uses_has_its_whole_burst_however_many_use_others() {
        let now = Instant::now();
        let mut limiter = Limiter::new(limit(100.0, 100, Scope::Global), now);
        limiter.take(1, None, now).unwrap();
        limiter.settle(1, 0, 100.0, 50, now);
        let passed = [1, 2].map(|key| (0..200).filter(|_| limiter.take(key, None, now).is_ok()).count());
        assert_eq!(passed, [1, 100]);
    }

    #[test]
    fn a_flood_of_keys_is_bounded_and_refills_nothing() {
        let now = Instant::now();
        let mut limiter = Limiter::new(limit(0.1, 1, Scope::PerNode), now);
        let passed = (1..=3 * MOST_KEYS as Key).filter(|key| limiter.take(*key, None, now).is_ok()).count();
        assert_eq!((passed, limiter.tidy(now)), (MOST_KEYS + 1, MOST_KEYS + 1));
        assert_eq!(limiter.take(1, None, now + Duration::from_secs(2)), Err(Duration::from_secs(8)));
        assert!(limiter.is_forgettable(now + Duration::from_secs(60)));
    }
}
