//! `sessionAffinity: ClientIP`, for one caller.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{Route, ServiceName, Target};

/// The endpoint that each Service port last chose, and when that is forgotten.
#[derive(Debug, Default)]
pub struct Affinities(HashMap<(ServiceName, u16), (u64, Instant)>);

impl Route {
    pub fn has_affinity(&self) -> bool {
        self.affinity_seconds.is_some()
    }
}

impl Affinities {
    pub fn recall<'a>(&self, route: &'a Route, now: Instant) -> Option<Target<'a>> {
        let (rank, _) =
            self.0.get(&(route.service.clone(), route.port)).filter(|(_, expires)| now < *expires)?;
        route.find(*rank)
    }

    /// Call it when choosing, not on success, so that connections made at once agree.
    pub fn remember(&mut self, route: &Route, target: Target<'_>, now: Instant) {
        let Some(seconds) = route.affinity_seconds else { return };
        let expires = now + Duration::from_secs(seconds.into());
        if self.0.insert((route.service.clone(), route.port), (target.rank(), expires)).is_none() {
            self.0.retain(|_, (_, expires)| now < *expires);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Readiness::{Draining, Ready};
    use crate::fixtures::*;

    #[test]
    fn a_caller_keeps_its_endpoint_until_it_idles_or_the_endpoint_leaves() {
        let sticky = |b| Route {
            affinity_seconds: Some(10),
            ..route(&mesh(vec![slice("home", &[("a", Ready), ("b", b)])])).clone()
        };
        let (route, now, mut affinities) = (sticky(Ready), Instant::now(), Affinities::default());
        let b = route.tiers[0].picks(0, 0).find(|target| label(*target) == "b").unwrap();
        affinities.remember(&route, b, now);
        assert_eq!(affinities.recall(&route, now + Duration::from_secs(9)), Some(b));
        assert_eq!(affinities.recall(&route, now + Duration::from_secs(10)), None);
        assert_eq!(affinities.recall(&sticky(Draining), now), None);
    }
}
