//! A change of routing on trial at a canary node, and how that node judges it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::http::rules::Routing;
use crate::{Namespace, ServiceName, Traffic};

/// A Service's usual errors are those of the last one or two of these.
const MEMORY: Duration = Duration::from_secs(15);

/// A call or two may have begun before the trial did.
const ENOUGH_CALLS: u64 = 3;

/// Those to one Service: from every namespace, or from one other than its own.
pub type Calls = (ServiceName, Option<Namespace>);

/// It is laid over the model, and never saved.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub namespace: Namespace,
    pub id: u64,
    pub duration: Duration,
    /// Those that it changes.
    pub watched: BTreeSet<Calls>,
    /// All of the namespace's.
    pub routes: Vec<Routing>,
    /// Those that differ, each with whether it is an import's.
    pub traffic: Vec<(ServiceName, bool, Option<Arc<Traffic>>)>,
}

/// The error says what went wrong.
pub type Verdict = Result<(), String>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub calls: u64,
    pub failed: u64,
}

/// One node's record of each Service's calls, and of its trials.
#[derive(Debug, Default)]
pub struct Judge {
    usual: [BTreeMap<Calls, Tally>; 2],
    turned: Option<Instant>,
    cases: BTreeMap<u64, Case>,
}

#[derive(Debug)]
struct Case {
    trial: Arc<Trial>,
    opened: Instant,
    /// For each watched Service: before, and since.
    tallies: BTreeMap<Calls, (Tally, Tally)>,
    verdict: Option<Verdict>,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        (self.calls, self.failed) = (self.calls + other.calls, self.failed + other.failed);
    }
}

impl Tally {
    fn rate(self) -> f64 {
        self.failed as f64 / self.calls.max(1) as f64
    }

    /// By five points, and by more than chance. With few calls, it is enough in the end that most failed.
    fn is_worse_than(self, usual: Self, is_final: bool) -> bool {
        let (excess, expected) = (self.rate() - usual.rate(), usual.rate() * self.calls as f64);
        (excess > 0.05 && self.failed as f64 > expected + 4.0 * expected.sqrt() + 4.0)
            || (is_final && excess > 0.5)
    }
}

impl Judge {
    /// These are now all the trials that the node has been given.
    pub fn follow(&mut self, trials: &[Arc<Trial>], now: Instant) {
        self.cases.retain(|id, _| trials.iter().any(|trial| trial.id == *id));
        for trial in trials {
            let case = self.cases.entry(trial.id).or_insert_with(|| Case {
                trial: trial.clone(),
                opened: now,
                tallies: BTreeMap::new(),
                verdict: None,
            });
            case.trial = trial.clone();
            for service in &trial.watched {
                let mut usual = Tally::default();
                self.usual.iter().filter_map(|period| period.get(service)).for_each(|tally| usual += *tally);
                case.tallies.entry(service.clone()).or_insert((usual, Tally::default()));
            }
        }
    }

    /// Takes the calls that have ended since it was last called. Returns whether a trial has just failed.
    pub fn review(&mut self, ended: impl IntoIterator<Item = (Calls, Tally)>, now: Instant) -> bool {
        if now >= *self.turned.get_or_insert(now) + MEMORY {
            (self.usual, self.turned) = ([BTreeMap::new(), std::mem::take(&mut self.usual[0])], Some(now));
        }
        for (service, mut tally) in ended {
            let mut tried =
                self.cases.values_mut().filter_map(|case| case.tallies.get_mut(&service)).peekable();
            // A trial's errors must not become the standard for the next.
            let is_tried = tried.peek().is_some();
            tried.for_each(|(_, since)| *since += tally);
            if is_tried {
                tally = Tally::default();
            }
            *self.usual[0].entry(service).or_default() += tally;
        }
        let mut any_failed = false;
        for case in self.cases.values_mut().filter(|case| !matches!(case.verdict, Some(Err(_)))) {
            let is_final = now >= case.opened + case.trial.duration;
            let worse = case.tallies.iter().find(|(_, (usual, since))| since.is_worse_than(*usual, is_final));
            any_failed |= worse.is_some();
            case.verdict = match worse {
                Some(((service, _), (usual, since))) => Some(Err(format!(
                    "{} of {} calls to {service} failed, against {} of {} before",
                    since.failed, since.calls, usual.failed, usual.calls
                ))),
                None => is_final.then_some(Ok(())),
            };
        }
        any_failed
    }

    /// A node drops a trial that fails without waiting to be told.
    pub fn in_force(&self) -> impl Iterator<Item = &Arc<Trial>> {
        self.cases.values().filter(|case| !matches!(case.verdict, Some(Err(_)))).map(|case| &case.trial)
    }

    pub fn verdicts(&self) -> impl Iterator<Item = (u64, Verdict)> {
        self.cases.iter().filter_map(|(id, case)| Some((*id, case.verdict.clone()?)))
    }

    /// A verdict says nothing of these.
    pub fn untried(&self) -> impl Iterator<Item = (u64, BTreeSet<Calls>)> {
        self.cases.iter().filter(|(_, case)| case.verdict.is_some()).map(|(id, case)| {
            let uncalled = case.tallies.iter().filter(|(_, (_, since))| since.calls < ENOUGH_CALLS);
            (*id, uncalled.map(|(calls, _)| calls.clone()).collect())
        })
    }

    /// The Services that this node's pods have called lately.
    pub fn called(&self) -> impl Iterator<Item = &Calls> {
        self.usual.iter().flat_map(BTreeMap::keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each tally is calls and failures. Returns the verdict after one second, and at the end.
    fn judged(before: (u64, u64), during: (u64, u64)) -> [Option<bool>; 2] {
        let (mut judge, start, cart) =
            (Judge::default(), Instant::now(), "shop/cart".parse::<ServiceName>().unwrap());
        let tally = |(calls, failed)| {
            [
                ((cart.clone(), None), Tally { calls, failed }),
                ((cart.clone(), "other".parse().ok()), Tally { calls: 99, failed: 99 }),
            ]
        };
        judge.review(tally(before), start);
        let (duration, watched) = (Duration::from_secs(10), [(cart.clone(), None)].into());
        judge.follow(
            &[Arc::new(Trial {
                namespace: cart.namespace.clone(),
                id: 1,
                duration,
                watched,
                routes: Vec::new(),
                traffic: Vec::new(),
            })],
            start,
        );
        [(during, 1), ((0, 0), 10)].map(|(calls, seconds)| {
            judge.review(tally(calls), start + Duration::from_secs(seconds));
            let verdict = judge.verdicts().next().map(|(_, verdict)| verdict.is_ok());
            assert_eq!(judge.in_force().count(), usize::from(verdict != Some(false)));
            let untried = judge.untried().next().map(|(_, calls)| calls.len());
            assert_eq!(untried, verdict.map(|_| usize::from(during.0 < 3)));
            verdict
        })
    }

    #[test]
    fn a_trial_fails_only_for_errors_that_the_service_did_not_have() {
        let (passes, fails_early, fails_late) = ([None, Some(true)], [Some(false); 2], [None, Some(false)]);
        assert_eq!(judged((1000, 0), (1000, 100)), fails_early);
        assert_eq!(judged((0, 0), (5, 5)), fails_early);
        assert_eq!(judged((10, 0), (2, 2)), fails_late);
        assert_eq!(judged((1000, 0), (1000, 20)), passes);
        assert_eq!(judged((1000, 300), (100, 40)), passes);
        assert_eq!(judged((1000, 1000), (1000, 1000)), passes);
        assert_eq!(judged((0, 0), (0, 0)), passes);
    }
}
