//! A seeded simulation of three clusters. Controllers and nodes act on copies of any age, peers' pages are
//! replayed and reordered, links break, everything restarts, and no two clocks agree.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::{Delta, Mesh};

const NAMES: [&str; 3] = ["uksouth", "eastus2", "westus"];

fn name(cluster: usize) -> ClusterName {
    NAMES[cluster].parse().unwrap()
}

fn acme() -> Tenant {
    Tenant::new(&"shop".parse().unwrap(), b"Acme").unwrap()
}

/// A cluster's storage at one moment.
#[derive(Clone, Default)]
struct Stored {
    page: Page,
    roll: Roll,
}

struct Node {
    mesh: Mesh,
    on_roll: bool,
    /// What it would restart from.
    saved: (Mesh, bool),
    /// The epoch of each write in flight.
    writes: Vec<u64>,
}

struct Cluster {
    history: Vec<Stored>,
    /// How far each controller replica has read.
    replicas: [usize; 2],
    heard: [Option<Page>; 3],
    /// Each version of its TenantHome.
    asked: Vec<ClusterName>,
    nodes: Vec<Node>,
    clock: u64,
}

struct World {
    clusters: Vec<Cluster>,
    cut: BTreeSet<(usize, usize)>,
    random: Rng,
    /// Where each epoch's writes were taken.
    taken: BTreeMap<u64, usize>,
}

impl Cluster {
    fn stored(&self) -> &Stored {
        self.history.last().unwrap()
    }

    fn home(&self) -> Option<&Home> {
        self.stored().page.homes.get(&acme())
    }

    /// As the command does.
    fn edit(&mut self, change: impl FnOnce(&mut Home, u64)) {
        let mut page = self.stored().page.next(self.clock);
        let revision = page.revision;
        if let Some(home) = page.homes.get_mut(&acme()) {
            change(home, revision);
        }
        self.history.push(Stored { page, roll: self.stored().roll.clone() });
    }
}

impl World {
    fn new(seed: u64, asked: [Option<usize>; 3]) -> Self {
        let cluster = |index| {
            let mesh = Mesh::new(name(index), "node".parse().unwrap());
            let node = |_| Node {
                mesh: mesh.clone(),
                on_roll: false,
                saved: (mesh.clone(), false),
                writes: Vec::new(),
            };
            Cluster {
                history: vec![Stored {
                    page: Page { index: acme().page(), ..Page::default() },
                    ..Stored::default()
                }],
                replicas: [0; 2],
                heard: Default::default(),
                asked: asked[index].map(name).into_iter().collect(),
                nodes: (0..2).map(node).collect(),
                clock: 0,
            }
        };
        Self {
            clusters: (0..3).map(cluster).collect(),
            cut: BTreeSet::new(),
            random: Rng::with_seed(seed),
            taken: BTreeMap::new(),
        }
    }

    fn step(&mut self, troubled: bool) {
        let random = &mut self.random;
        let (here, other, replica, number) =
            (random.usize(..3), random.usize(..3), random.usize(..2), random.usize(..2));
        let history = &self.clusters[other].history;
        let shown = history
            [if troubled && random.u8(..4) == 0 { random.usize(..history.len()) } else { history.len() - 1 }]
        .page
        .clone();
        let (cluster, node_name) =
            (&mut self.clusters[here], format!("node-{number}").parse::<NodeName>().unwrap());
        let (seen, latest) = (cluster.history[cluster.replicas[replica]].clone(), cluster.history.len() - 1);
        let node = &mut cluster.nodes[number];
        match random.u8(..if troubled { 100 } else { 90 }) {
            0..15 => cluster.heard[other] = (!self.cut.contains(&(here, other))).then_some(shown),
            15..30 => {
                cluster.replicas[replica] = random
                    .usize(cluster.replicas[replica]..=latest)
                    .max(latest.saturating_sub(random.usize(..9)))
            }
            30..45 => {
                let (names, tenant, mut page) = ([0, 1, 2].map(name), acme(), seen.page.next(cluster.clock));
                let peers = (0..3)
                    .filter(|peer| *peer != here)
                    .map(|peer| (&names[peer], cluster.heard[peer].as_ref()));
                // A replica may lag behind the TenantHome too.
                let version =
                    cluster.asked.len().saturating_sub(1 + usize::from(troubled && random.u8(..4) == 0));
                let asked = cluster
                    .asked
                    .get(version)
                    .map(|asked| (&tenant, (asked, version as u64)))
                    .into_iter()
                    .collect();
                let overdue = seen.page.homes.values().filter_map(|home| {
                    if let Phase::Moving { since, .. } = home.phase { Some(since) } else { None }
                });
                let overdue = overdue.filter(|_| troubled && random.u8(..100) == 0).collect();
                page.advance(&Counsel {
                    cluster: &names[here],
                    peers: peers.collect(),
                    asked,
                    roll: &seen.roll,
                    overdue,
                });
                // Storage refuses a write that is based on an old copy of that page.
                if page.homes != seen.page.homes && seen.page == cluster.stored().page {
                    cluster.history.push(Stored { page, roll: cluster.stored().roll.clone() });
                }
            }
            45..55 => {
                let mut delta = Delta::default();
                delta.tenants.put.push(Arc::new(seen.page));
                node.mesh.keep_newer_tenants(&mut delta);
                node.mesh.apply(&delta);
                node.on_roll = seen.roll.contains_key(&node_name);
            }
            55..62 => node.saved = (node.mesh.clone(), node.on_roll),
            62..72 => {
                let page = node.saved.0.tenant_page(acme().page());
                let said =
                    page.and_then(|page| Some((page.index, page.drained(|_| !node.writes.is_empty())?)));
                let mut stored = cluster.stored().clone();
                merge(stored.roll.entry(node_name).or_default(), &said.into_iter().collect());
                if stored.roll != cluster.stored().roll {
                    cluster.history.push(stored);
                }
            }
            72..80 => {
                if let Some(home) = node
                    .mesh
                    .home_of(&acme())
                    .filter(|home| node.on_roll && home.takes_writes_in(&name(here)))
                {
                    node.writes.push(home.epoch);
                    self.taken.insert(home.epoch, here);
                }
            }
            80..87 => node.writes.clear(),
            87..90 => cluster.edit(|home, _| {
                if let Phase::Moving { since, .. } = home.phase {
                    let _ = home.release(since);
                }
            }),
            90 => cluster
                .edit(|home, revision| drop(home.freeze(&name(here), &name(other), number == 0, revision))),
            91 if !seen.page.homes.is_empty() => cluster.asked.push(name(other)),
            92 => drop(self.cut.insert((here, other))),
            93..96 => self.cut.retain(|link| link.0 != here),
            96 => cluster.heard = Default::default(),
            97 => (node.mesh, node.on_roll, node.writes) = (node.saved.0.clone(), node.saved.1, Vec::new()),
            _ => cluster.clock = random.u64(..1 << 41),
        }
    }

    /// The clusters that have a write in flight, or would take one.
    fn writers(&self) -> Vec<usize> {
        let writes = |here: &usize| {
            let takes = |node: &Node| {
                node.on_roll
                    && node.mesh.home_of(&acme()).is_some_and(|home| home.takes_writes_in(&name(*here)))
            };
            self.clusters[*here].nodes.iter().any(|node| takes(node) || !node.writes.is_empty())
        };
        (0..3).filter(writes).collect()
    }

    fn run_safely(&mut self, steps: usize, troubled: bool) {
        for step in 0..steps {
            let (seed, newest) = (self.random.get_seed(), self.taken.keys().max().copied());
            self.step(troubled);
            assert!(self.writers().len() <= 1, "{:?} write at step {step} ({seed})", self.writers());
            let in_flight =
                self.clusters.iter().flat_map(|cluster| &cluster.nodes).flat_map(|node| &node.writes);
            assert!(
                in_flight.min().is_none_or(|epoch| Some(*epoch) >= newest),
                "an old epoch writes after a newer one"
            );
        }
    }

    fn heal(&mut self) {
        self.cut.clear();
        (0..3000).for_each(|_| self.step(false));
    }

    fn states(&self) -> BTreeSet<(&'static str, u64)> {
        self.clusters
            .iter()
            .map(|cluster| cluster.home().map(|home| (home.describe().0, home.epoch)).unwrap())
            .collect()
    }
}

#[test]
fn no_two_clusters_ever_take_a_tenants_writes() {
    let mut moves = 0;
    for seed in 0..40 {
        let mut world = World::new(seed, [Some(0), (seed % 2 == 0).then_some(0), None]);
        world.run_safely(8000, true);
        world.cut.clear();
        world.run_safely(3000, false);
        assert_eq!((world.writers().len(), world.states().len()), (1, 1), "seed {seed} did not settle");
        moves += world.taken.len() - 1;
    }
    assert!(moves > 100, "only {moves} moves were made");
}

#[test]
fn two_first_claims_take_no_write_until_an_operator_settles_them() {
    for seed in 0..20 {
        let mut world = World::new(seed, [Some(0), Some(1), None]);
        world.run_safely(2000, true);
        world.heal();
        assert_eq!((world.states(), world.taken.len()), ([("Contested", 0)].into(), 0));
        world.clusters[1].edit(|home, _| home.take_over(&name(1)));
        world.heal();
        assert_eq!((world.states(), world.writers()), ([("Serving", 1000)].into(), vec![1]));
    }
}

#[test]
fn a_takeover_wins_once_it_is_heard_and_two_at_once_stop_writes() {
    for (takers, state, writers) in [(&[1][..], "Serving", vec![1]), (&[1, 2], "Contested", vec![])] {
        let mut world = World::new(7, [Some(0), None, None]);
        world.heal();
        assert_eq!(world.writers(), [0]);
        takers.iter().for_each(|taker| world.clusters[*taker].edit(|home, _| home.take_over(&name(*taker))));
        world.heal();
        assert_eq!((world.states(), world.writers()), ([(state, 1000)].into(), writers));
    }
}

#[test]
fn a_tenant_that_is_deleted_and_declared_again_keeps_its_home_and_epoch() {
    let mut world = World::new(3, [Some(0), None, None]);
    world.heal();
    world.clusters[0].edit(|home, revision| home.freeze(&name(0), &name(2), true, revision).unwrap());
    world.heal();
    world.clusters[0].asked.clear();
    world.heal();
    assert!(world.writers().is_empty());
    // A new cluster, or one that has lost its records, comes with an old manifest.
    world.clusters[0] = World::new(0, [Some(0); 3]).clusters.remove(0);
    world.run_safely(3000, false);
    assert_eq!((world.states(), world.writers()), ([("Serving", 2)].into(), vec![2]));
}

#[test]
fn names_ignore_case_and_spread_over_the_pages() {
    let tenant = |name: &str| Tenant::new(&"shop".parse().unwrap(), name.as_bytes());
    assert_eq!(tenant("ACME"), Some(acme()));
    assert!(["", "a b", "é", &"a".repeat(129)].into_iter().all(|name| tenant(name).is_none()));
    // Stored tables depend on it.
    assert_eq!(acme().digest(), 14_665_640_980_938_127_845);
    let mut sizes = [0; 256];
    (0..100_000).for_each(|number| sizes[usize::from(tenant(&format!("t{number}")).unwrap().page())] += 1);
    assert!(sizes.iter().all(|size| (300..500).contains(size)), "{sizes:?}");
}
