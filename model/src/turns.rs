//! How long one namespace may keep a worker that others use too.

use std::time::{Duration, Instant};

/// A few requests' worth. Each round costs a system call.
const QUANTUM: Duration = Duration::from_micros(40);
/// Time in which the thread did not run is charged too, so debt is capped.
const MOST_DEBT: Duration = Duration::from_micros(500);
/// How long a worker counts as shared after its last change of namespace.
const SHARED_FOR: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Default)]
pub struct Contention {
    last_user: u64,
    changed: Option<Instant>,
}

impl Contention {
    /// Returns the time if the worker is shared. While it is not, the clock is not read.
    pub fn note(&mut self, user: u64, now: impl FnOnce() -> Instant) -> Option<Instant> {
        let is_change = ![0, user].contains(&std::mem::replace(&mut self.last_user, user));
        let now = (is_change || self.changed.is_some()).then(now)?;
        self.changed = if is_change { Some(now) } else { self.changed.filter(|at| now < *at + SHARED_FOR) };
        self.changed.and(Some(now))
    }

    /// The only one to have used it lately, or 0.
    pub fn sole_user(&self) -> u64 {
        if self.changed.is_some() { 0 } else { self.last_user }
    }
}

/// One namespace's time on one worker.
#[derive(Debug, Clone, Copy, Default)]
pub struct Credit {
    used: Duration,
    last_ran: Option<Instant>,
}

impl Credit {
    pub fn is_left(self) -> bool {
        self.used < QUANTUM
    }

    pub fn spent(self, started: Instant, now: Instant) -> Self {
        Self {
            used: (self.used + now.saturating_duration_since(started)).min(QUANTUM + MOST_DEBT),
            last_ran: Some(now),
        }
    }

    /// At each round.
    pub fn renewed(self) -> Self {
        Self { used: self.used.saturating_sub(QUANTUM), ..self }
    }

    /// Time in which it wanted nothing pays for as much work, so one that uses under half of the worker never waits.
    pub fn rested(self, now: Instant) -> Self {
        let rest = self.last_ran.map_or(Duration::ZERO, |at| now.saturating_duration_since(at));
        Self { used: self.used.saturating_sub(rest), last_ran: Some(now) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_that_works_more_than_it_rests_runs_out() {
        let lasts = |work, rest| {
            let (mut credit, mut now) = (Credit::default(), Instant::now());
            (0..1000).all(|_| {
                let (rested, started) = (credit.rested(now), now);
                now += Duration::from_micros(work);
                credit = rested.spent(started, now);
                now += Duration::from_micros(rest);
                rested.is_left()
            })
        };
        assert_eq!([lasts(30, 30), lasts(300, 300), lasts(30, 29), lasts(1, 0)], [true, true, false, false]);
    }
}
