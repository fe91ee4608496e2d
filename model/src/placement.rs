//! Which worker thread takes a connection.

/// Above this share of a core, a caller's own worker passes new connections on.
const BUSY: f32 = 0.75;
/// Long-lived connections often open in a burst, before any load shows. This bounds the imbalance.
const CROWDED: usize = 256;

/// Keeps a caller on its `home` worker, where its tunnels are and its writes batch, until that one is loaded.
/// `connections` has each worker's count, and `cpu` is the share of a core that `home` used lately.
pub fn choose_worker(home: usize, cpu: f32, connections: impl Iterator<Item = usize> + Clone) -> usize {
    let at_home = connections.clone().nth(home).unwrap_or(0);
    match connections.enumerate().min_by_key(|(_, count)| *count) {
        Some((idlest, count)) if count + CROWDED <= at_home || (cpu > BUSY && count < at_home) => idlest,
        _ => home,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_stays_home_until_its_worker_is_busy_or_crowded() {
        assert_eq!(choose_worker(1, 0.5, [0, 200, 9].into_iter()), 1);
        assert_eq!(choose_worker(1, 0.9, [9, 200, 0].into_iter()), 2);
        assert_eq!(choose_worker(1, 0.1, [0, 256, 9].into_iter()), 0);
        assert_eq!(choose_worker(1, 0.9, [5, 5].into_iter()), 1);
        assert_eq!(choose_worker(0, 1.0, [999].into_iter()), 0);
    }
}
