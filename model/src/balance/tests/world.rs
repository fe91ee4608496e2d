//! One balancer among three clusters, with a clock that the test moves.

use super::*;

/// 200 connections a second.
pub const GAP: Duration = Duration::from_millis(5);

/// A pod's name starts with its cluster's first letter.
#[derive(Default)]
pub struct Wires {
    pub suspect: BTreeSet<char>,
    pub milliseconds: BTreeMap<char, u64>,
    pub warmed: std::cell::RefCell<BTreeSet<char>>,
}

fn initial(target: Target<'_>) -> char {
    label(target).chars().next().unwrap()
}

impl Network for Wires {
    fn is_suspect(&self, target: Target<'_>) -> bool {
        self.suspect.contains(&initial(target))
    }
    fn round_trip(&self, target: Target<'_>) -> Option<Duration> {
        self.milliseconds.get(&initial(target)).copied().map(Duration::from_millis)
    }
    fn is_warm(&self, _: Target<'_>) -> bool {
        true
    }
    fn warm(&self, target: Target<'_>) {
        self.warmed.borrow_mut().insert(initial(target));
    }
}

pub struct World {
    pub mesh: Mesh,
    pub balancer: Balancer,
    pub wires: Wires,
    pub now: Now,
    pub seed: u64,
}

pub fn pods(cluster: &str, ready: usize, listed: usize) -> Slice {
    let names: Vec<_> = (0..listed).map(|n| format!("{}{n}", &cluster[..1])).collect();
    let states: Vec<(&str, Readiness)> = names
        .iter()
        .enumerate()
        .map(|(n, name)| (&**name, if n < ready { Ready } else { Unready }))
        .collect();
    slice(cluster, &states)
}

impl World {
    pub fn new(traffic: Traffic, slices: Vec<Slice>) -> Self {
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH };
        let mut world =
            Self { mesh: mesh(slices), balancer: Balancer::default(), wires: Wires::default(), now, seed: 0 };
        world.set_traffic(traffic);
        world
    }

    /// `each` pods in each of the three clusters.
    pub fn even(traffic: Traffic, each: usize) -> Self {
        Self::new(traffic, ["home", "east", "west"].map(|cluster| pods(cluster, each, each)).into())
    }

    pub fn set_traffic(&mut self, traffic: Traffic) {
        let mut delta = Delta::default();
        delta.services.put.push(Arc::new(Service { traffic: Some(Arc::new(traffic)), ..service() }));
        self.mesh.apply(&delta);
    }

    pub fn put(&mut self, slice: Slice) {
        let mut delta = Delta::default();
        delta.slices.put.push(Arc::new(slice));
        self.mesh.apply(&delta);
    }

    pub fn pass(&mut self, time: Duration) {
        self.now = Now { instant: self.now.instant + time, wall: self.now.wall + time };
    }

    pub fn search(&mut self) -> Search {
        self.seed += 1;
        Search::new(7, 0.5, self.seed)
    }

    pub fn pick(&mut self, search: &mut Search) -> Result<(String, Ticket), String> {
        match self.balancer.pick(route(&self.mesh), search, &self.wires, self.now) {
            Pick::Host(target, ticket) => Ok((label(target), ticket)),
            other => Err(format!("{other:?}")),
        }
    }

    /// One connection, retried as the proxy would. Returns the pod that served it.
    pub fn call(&mut self, serves: &mut impl FnMut(&str) -> bool) -> Result<String, String> {
        self.pass(GAP);
        let mut search = self.search();
        loop {
            let (pod, mut ticket) = self.pick(&mut search)?;
            let served = serves(&pod);
            search.owes_a_retry = self.balancer.health.record(&mut ticket, served, self.now.instant);
            self.balancer.health.release(&ticket, self.now.instant);
            if served {
                return Ok(pod);
            }
        }
    }

    /// The percentages that home, east and west serve.
    pub fn run(&mut self, seconds: u32, mut serves: impl FnMut(&str) -> bool) -> [u32; 3] {
        let served: Vec<_> = (0..200 * seconds).flat_map(|_| self.call(&mut serves)).collect();
        ['h', 'e', 'w'].map(|cluster| {
            (served.iter().filter(|pod| pod.starts_with(cluster)).count() as f32 / 2.0 / seconds as f32)
                .round() as u32
        })
    }

    #[track_caller]
    pub fn expect(&mut self, seconds: u32, shares: [u32; 3]) {
        let found = self.run(seconds, |_| true);
        let close = |(found, wanted): (&u32, &u32)| {
            found.abs_diff(*wanted) <= if [0, 100].contains(wanted) { 0 } else { 3 }
        };
        assert!(found.iter().zip(&shares).all(close), "{found:?}, not {shares:?}");
    }
}
