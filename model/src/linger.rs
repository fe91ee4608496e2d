//! Whether a worker that has run out of work looks for more for a moment, or sleeps at once. Waking a thread on an
//! idle core costs more than carrying a message does, but looking in vain only burns that core.

use std::time::{Duration, Instant};

/// What a wait in vain takes from a score. Each short wait adds one, so about one in so many may be in vain.
const MISS: u8 = 8;
const BEST_SCORE: u8 = 3 * MISS;
/// While every thread on the way sleeps, a wait is up to this many times as long as it would be.
const SLEEP_STRETCHES: u32 = 3;
/// A turn this many times the limit shows that messages share their wake-ups, or that others want the core.
const CROWDED: u32 = 4;
/// It then does not linger for this many times as long.
const RESTRAINT: u32 = 32;
const MOST_RESTRAINT: Duration = Duration::from_secs(2);
/// Losing the core again this soon shows that a neighbour is using all it can get.
const SOON: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, Default)]
pub struct Linger {
    limit: Duration,
    /// Whether each of the last two waits was short. A reply often follows a request soon, and the next request late.
    history: usize,
    /// For each history.
    scores: [u8; 4],
    restrained_until: Option<Instant>,
    /// What the last loss of the core counted for.
    loss: Duration,
}

impl Linger {
    pub fn new(limit: Duration) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn is_worth_it(&self, now: Instant) -> bool {
        self.scores[self.history] >= MISS && self.restrained_until.is_none_or(|until| now >= until)
    }

    /// From the end of one turn to the start of the next.
    pub fn waited(&mut self, time: Duration, lingered: bool) {
        let is_near = time < self.limit * SLEEP_STRETCHES;
        let (is_short, score) =
            (if lingered { time < self.limit } else { is_near }, &mut self.scores[self.history]);
        *score = if is_short { (*score + 1).min(BEST_SCORE) } else { score.saturating_sub(MISS) };
        self.history = (self.history << 1 | usize::from(is_near)) % self.scores.len();
    }

    /// A thread that has yielded is not woken by a message as a sleeping one is, so the message waits as long.
    pub fn yielded(&mut self, time: Duration, now: Instant) {
        if time > self.limit * CROWDED {
            let is_repeat = self.restrained_until.is_some_and(|until| now < until + time + SOON);
            self.loss = if is_repeat { (2 * self.loss).min(MOST_RESTRAINT).max(time) } else { time };
            self.restrain(self.loss, now);
        }
    }

    pub fn worked(&mut self, time: Duration, now: Instant) {
        if time > self.limit * CROWDED {
            self.restrain(time, now);
        }
    }

    /// Nobody is waiting for its next packet.
    pub fn carried_bulk(&mut self, now: Instant) {
        self.restrain(self.limit * CROWDED, now);
    }

    fn restrain(&mut self, cause: Duration, now: Instant) {
        let until = now + cause.saturating_mul(RESTRAINT).min(MOST_RESTRAINT);
        self.restrained_until = self.restrained_until.max(Some(until));
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    const LIMIT: Duration = Duration::from_micros(50);

    /// Of 1,000 waits, each of so many microseconds: how many it lingered through, and how many in vain.
    fn outcomes(mut waits: impl FnMut(usize) -> u64) -> (usize, usize) {
        let (mut linger, now, mut counts) = (Linger::new(LIMIT), Instant::now(), (0, 0));
        for wait in (0..1000).map(|turn| Duration::from_micros(waits(turn))) {
            let lingers = linger.is_worth_it(now);
            linger.waited(wait, lingers);
            *(if wait < LIMIT { &mut counts.0 } else { &mut counts.1 }) += usize::from(lingers);
        }
        counts
    }

    #[test]
    fn it_lingers_only_where_work_has_been_coming_soon() {
        assert_matches!(outcomes(|_| 20), (980.., 0));
        assert_matches!(outcomes(|turn| [20, 500][turn % 2]), (480.., 0));
        assert_eq!(outcomes(|_| 500), (0, 0));
        assert_matches!(outcomes(|_| 70), (0, ..120));
        let mut random = fastrand::Rng::with_seed(1);
        assert_matches!(outcomes(|_| random.u64(..300)), (_, ..20));
    }

    #[test]
    fn it_stops_for_a_while_after_a_long_turn() {
        let (mut linger, now) = (Linger::new(LIMIT), Instant::now());
        (0..20).for_each(|_| linger.waited(Duration::ZERO, false));
        linger.worked(LIMIT, now);
        assert!(linger.is_worth_it(now));
        linger.worked(Duration::from_millis(3), now);
        assert_eq!([50, 100].map(|ms| linger.is_worth_it(now + Duration::from_millis(ms))), [false, true]);
    }

    #[test]
    fn beside_a_neighbour_that_keeps_the_core_it_seldom_yields() {
        let (mut linger, mut now, mut losses) = (Linger::new(LIMIT), Instant::now(), 0);
        for _ in 0..10_000 {
            now += Duration::from_millis(1);
            linger.waited(Duration::ZERO, false);
            if linger.is_worth_it(now) {
                linger.yielded(Duration::from_millis(3), now);
                losses += 1;
            }
        }
        assert!((2..12).contains(&losses), "{losses}");
    }

    #[test]
    fn with_no_limit_it_never_does() {
        let mut linger = Linger::new(Duration::ZERO);
        (0..100).for_each(|_| linger.waited(Duration::ZERO, false));
        assert!(!linger.is_worth_it(Instant::now()));
    }
}
