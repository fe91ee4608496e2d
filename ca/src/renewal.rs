//! When to ask for a certificate. The holder keeps its old one until a new one has been checked.

use std::time::{Duration, SystemTime};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Renewal {
    due: SystemTime,
    retry: Duration,
}

impl Renewal {
    /// With no certificate yet, one is due at once.
    pub fn new(now: SystemTime) -> Self {
        Self { due: now, retry: FIRST_RETRY }
    }

    pub fn due(&self) -> SystemTime {
        self.due
    }

    /// A request went out. Unless it succeeds, another is due after a growing pause.
    pub fn requested(&mut self, now: SystemTime) {
        self.due = now + self.retry;
        self.retry = (self.retry * 2).min(LAST_RETRY);
    }

    /// The controller is back, so a renewal that was failing need not wait out its pause.
    pub fn reconnected(&mut self, now: SystemTime) {
        if self.retry > FIRST_RETRY {
            *self = Self::new(now);
        }
    }

    /// The next is due at half life, less up to 2% by `jitter` (0 to 1) so that nodes drift apart.
    pub fn succeeded(&mut self, now: SystemTime, expires: SystemTime, jitter: f64) {
        let half_life = expires.duration_since(now).unwrap_or_default() / 2;
        *self = Self::new(now + half_life.mul_f64(1.0 - 0.02 * jitter.clamp(0.0, 1.0)).max(FIRST_RETRY));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn renews_at_half_life_and_backs_off_while_that_fails() {
        let mut renewal = Renewal::new(at(0));
        renewal.requested(at(0));
        renewal.succeeded(at(0), at(48 * 3600), 0.0);
        renewal.reconnected(at(5));
        assert_eq!(renewal.due(), at(24 * 3600));

        let pauses = [(); 8].map(|()| {
            let now = renewal.due();
            renewal.requested(now);
            renewal.due().duration_since(now).unwrap().as_secs()
        });
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 60, 60]);
        renewal.reconnected(at(86_500));
        assert_eq!(renewal.due(), at(86_500));
    }
}
