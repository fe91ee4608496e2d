//! When a tunnel is pinged, replaced or closed.

use std::time::{Duration, Instant};

pub const PING_AFTER: Duration = Duration::from_secs(4);
/// Longer than [`PING_AFTER`] by more than any round trip, so a tunnel pinged that often always counts as heard.
const HEARD_LATELY: Duration = Duration::from_secs(5);
/// Long enough for TCP to ride out a short outage with every stream intact.
pub const DEAD_AFTER: Duration = Duration::from_secs(120);
const IDLE_AFTER: Duration = Duration::from_secs(300);

/// How often a tunnel is checked while it is in use, or was within the next.
pub const BUSY_TICK: Duration = Duration::from_millis(100);
const BUSY_FOR: Duration = Duration::from_millis(300);
/// How long a tunnel whose segments have proved too large is given to get its last ones through.
const DRAIN_PATIENCE: Duration = Duration::from_secs(8);
const OPEN_PATIENCE: Duration = Duration::from_secs(30);

/// How long a quiet tunnel goes unpinged. Up to 3,000 of them together cost 100 pings a second.
pub fn ping_interval(tunnels: usize) -> Duration {
    Duration::from_millis(10 * tunnels as u64).clamp(PING_AFTER, DEAD_AFTER / 4)
}

pub fn is_busy(active: Instant, now: Instant) -> bool {
    now < active + BUSY_FOR
}

pub fn is_silent(heard: Instant, now: Instant, ping_after: Duration) -> bool {
    now >= heard + ping_after + (HEARD_LATELY - PING_AFTER)
}

/// Whether even a ping has gone unanswered.
pub fn is_overdue(heard: Instant, spoke: Instant, now: Instant, ping_after: Duration) -> bool {
    is_silent(heard, now, ping_after)
        || (spoke > heard + Duration::from_secs(2) && now > spoke + Duration::from_secs(1))
}

pub fn is_beyond_draining(
    too_large_since: Option<Instant>,
    stalled_since: Option<Instant>,
    now: Instant,
) -> bool {
    too_large_since.zip(stalled_since).is_some_and(|(one, other)| now >= one.max(other) + DRAIN_PATIENCE)
}

/// When to stop waiting for the answer to an open. A tunnel that is merely congested gets much longer.
pub fn open_deadline(opened: Instant, heard: Instant) -> Instant {
    (opened.max(heard) + HEARD_LATELY).min(opened + OPEN_PATIENCE)
}

/// Whether first bytes may ride with an open. They cannot be retried elsewhere if the path is dead.
pub fn heard_lately(heard: Instant, now: Instant) -> bool {
    now.saturating_duration_since(heard) < HEARD_LATELY
}

/// Whether new streams are better off on a fresh tunnel. After an outage TCP goes on backing off for as long
/// again, and a firewall that has lost a flow never lets it through, though the path itself is fine.
pub fn is_stuck(
    heard: Instant,
    spoke: Instant,
    asked: Option<Instant>,
    path_recovered: Option<Instant>,
    now: Instant,
) -> bool {
    let unanswered = asked.filter(|at| *at > heard);
    let through_an_outage =
        path_recovered.is_some_and(|at| (heard..at).contains(&unanswered.unwrap_or(spoke)));
    through_an_outage || unanswered.is_some_and(|at| now >= at + HEARD_LATELY)
}

/// A bulk flow that has not shown itself as one for this long no longer is.
pub const BULK_MEMORY: Duration = Duration::from_secs(3);

/// A stream is a bulk flow while it carries a megabyte a second, counted from the end of its first.
#[derive(Debug, Default)]
pub struct BulkGauge {
    bytes: usize,
    since: Option<Instant>,
}

impl BulkGauge {
    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// It reads the clock only once a megabyte.
    pub fn is_bulk(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.bytes < 1 << 20 {
            return false;
        }
        let now = now();
        self.bytes -= 1 << 20;
        self.since.replace(now).is_some_and(|since| now < since + Duration::from_secs(1))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    retires: Instant,
    expires: Instant,
}

#[derive(Debug, PartialEq)]
pub enum Upkeep {
    /// Break it, with whatever it still carries.
    Close(&'static str),
    Keep {
        ping: bool,
        /// Take no new streams, and move the open ones to a fresh tunnel.
        retire: bool,
        check_at: Instant,
    },
}

impl Lifetime {
    /// `valid_for` is the time left on the first certificate to expire. Both ends renew at half life, so
    /// with a quarter of it left, a new tunnel gets fresh ones.
    pub fn new(now: Instant, valid_for: Duration) -> Self {
        Self { retires: now + (valid_for / 4 * 3).max(Duration::from_millis(500)), expires: now + valid_for }
    }

    /// `spoke` is when this end last sent anything: the peer, too, takes silence for death. `used` is when the tunnel last carried a stream or was wanted as a standby.
    pub fn upkeep(
        &self,
        now: Instant,
        heard: Instant,
        spoke: Instant,
        used: Instant,
        ping_after: Duration,
    ) -> Upkeep {
        if now >= self.expires {
            return Upkeep::Close("its certificates expired");
        }
        if now >= heard + DEAD_AFTER {
            return Upkeep::Close("the peer went silent");
        }
        let ping_at = heard.min(spoke) + ping_after;
        let deadlines = [ping_at, self.retires, self.expires];
        Upkeep::Keep {
            ping: now >= ping_at,
            retire: now >= self.retires || now >= used + IDLE_AFTER,
            check_at: deadlines.into_iter().filter(|at| *at > now).fold(now + ping_after, Instant::min),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tunnel_is_pinged_retired_and_closed_on_time() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let lifetime = Lifetime::new(start, Duration::from_secs(4000));
        let upkeep = |now, heard, used| lifetime.upkeep(at(now), at(heard), at(heard), at(used), PING_AFTER);
        let keep = |ping, retire, check| Upkeep::Keep { ping, retire, check_at: at(check) };

        assert_eq!(upkeep(1, 0, 0), keep(false, false, 4));
        assert_eq!(upkeep(4, 0, 0), keep(true, false, 8));
        assert_eq!(upkeep(300, 300, 0), keep(false, true, 304));
        assert_eq!(upkeep(2999, 2999, 2999), keep(false, false, 3000));
        assert_eq!(upkeep(3000, 3000, 3000), keep(false, true, 3004));
        assert_eq!(upkeep(120, 0, 120), Upkeep::Close("the peer went silent"));
        assert_eq!(upkeep(4000, 4000, 4000), Upkeep::Close("its certificates expired"));
        assert_eq!(
            lifetime.upkeep(at(4), at(4), at(0), at(4), PING_AFTER),
            keep(true, false, 8),
            "while only listening"
        );
        assert_eq!([1, 2000, 100_000].map(|tunnels| ping_interval(tunnels).as_secs()), [4, 20, 30]);
        assert_eq!(lifetime.upkeep(at(9), at(0), at(0), at(0), ping_interval(3000)), keep(false, false, 30));
        assert_eq!(
            [30, 31].map(|now| is_overdue(at(0), at(30), at(now), ping_interval(3000))),
            [false, true]
        );
        assert!(heard_lately(at(0), at(4)) && !heard_lately(at(0), at(5)));
    }
}
