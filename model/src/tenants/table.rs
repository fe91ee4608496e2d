//! A proxy's copy of the table. Finding a tenant touches one cache line that others do not share, so a large table
//! is as quick as a small one.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use super::{Page, Phase, Tenant};
use crate::{Changes, ClusterName};

/// A slot holds a tenant's mark above these bits, and in them the number of its standing.
const STANDING: u128 = 0xffff_ffff;
const EMPTY: u128 = 0;

#[derive(Debug, Clone, Default)]
pub(crate) struct Table(Arc<Vec<Option<Shelf>>>);

#[derive(Debug, Clone)]
struct Shelf {
    page: Arc<Page>,
    /// Open addressing, with a third of the slots empty.
    slots: Arc<[u128]>,
    standings: Arc<[Standing]>,
}

/// What a request needs to know of a tenant whose home is beyond dispute.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    pub epoch: u64,
    pub cluster: ClusterName,
    is_frozen: bool,
}

impl Standing {
    pub fn takes_writes_in(&self, cluster: &ClusterName) -> bool {
        !self.is_frozen && self.cluster == *cluster
    }
}

impl Table {
    pub fn apply(&mut self, changes: &Changes<Page>) {
        let removed = changes.remove.iter().map(|index| (*index, None));
        let put = changes.put.iter().map(|page| (page.index, Some(Shelf::new(page))));
        for (index, shelf) in removed.chain(put) {
            let shelves = Arc::make_mut(&mut self.0);
            shelves.resize(usize::from(u8::MAX) + 1, None);
            shelves[usize::from(index)] = shelf;
        }
    }

    pub fn page(&self, index: u8) -> Option<&Arc<Page>> {
        Some(&self.shelf(index)?.page)
    }

    pub fn pages(&self) -> impl Iterator<Item = &Arc<Page>> {
        self.0.iter().flatten().map(|shelf| &shelf.page)
    }

    pub fn standing_of(&self, tenant: &Tenant) -> Option<&Standing> {
        let Shelf { slots, standings, .. } = self.shelf(tenant.page())?;
        let slot = slots[find(slots, mark(tenant))];
        standings.get((slot & STANDING) as usize).filter(|_| slot != EMPTY)
    }

    fn shelf(&self, index: u8) -> Option<&Shelf> {
        self.0.get(usize::from(index))?.as_ref()
    }
}

impl Shelf {
    fn new(page: &Arc<Page>) -> Self {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (tenant, home) in page.homes.iter().filter(|(_, home)| home.is_agreed()) {
            let (epoch, cluster) = (home.epoch, home.cluster.clone());
            let standing = Standing { epoch, cluster, is_frozen: home.phase != Phase::Settled };
            alike.entry(standing).or_default().push(mark(tenant));
        }
        let mut slots = vec![EMPTY; page.homes.len() * 3 / 2 + 1];
        for (number, marks) in (0..).zip(alike.values()) {
            for mark in marks {
                let place = find(&slots, *mark);
                slots[place] = mark | number;
            }
        }
        Self { page: page.clone(), slots: slots.into(), standings: alike.into_keys().collect() }
    }
}

/// 95 bits that stand for the name. Their keys are secret, so nobody can look for two names that share them.
fn mark(tenant: &Tenant) -> u128 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let [high, low] = [true, false].map(|half| u128::from(KEYS.hash_one((half, tenant))));
    (high << 64 | low | 1 << 127) & !STANDING
}

/// The slot that has this mark, or else the empty one where it belongs.
fn find(slots: &[u128], mark: u128) -> usize {
    let mut place = (mark >> 64) as usize % slots.len();
    while ![EMPTY, mark].contains(&(slots[place] & !STANDING)) {
        place = (place + 1) % slots.len();
    }
    place
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tenants::Home;

    #[test]
    fn it_finds_each_agreed_tenant_and_no_other() {
        let tenant =
            |number: u64| Tenant::new(&"shop".parse().unwrap(), number.to_string().as_bytes()).unwrap();
        let mut pages = BTreeMap::<u8, Page>::new();
        for number in 0..20_000 {
            let home = Home {
                epoch: number % 1000,
                cluster: "east".parse().unwrap(),
                phase: if number % 7 == 0 { Phase::Unconfirmed } else { Phase::Settled },
                asked: None,
                asked_in: 0,
                listed: true,
            };
            let index = tenant(number).page();
            let page = pages.entry(index).or_insert_with(|| Page { index, ..Page::default() });
            page.homes.insert(tenant(number), home);
        }
        let mut table = Table::default();
        table.apply(&Changes { put: pages.into_values().map(Arc::new).collect(), remove: Vec::new() });
        let earlier = table.clone();
        table.apply(&Changes { put: Vec::new(), remove: vec![tenant(1).page()] });
        for number in 0..40_000 {
            let epoch = |table: &Table| table.standing_of(&tenant(number)).map(|standing| standing.epoch);
            let expected = (number < 20_000 && number % 7 != 0).then_some(number % 1000);
            assert_eq!(epoch(&earlier), expected);
            assert_eq!(epoch(&table), expected.filter(|_| tenant(number).page() != tenant(1).page()));
        }
    }
}
