//! What each pod and each peer holds on this node: the counts behind [`causeway_model::limits`].

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use causeway_model::limits::{self, Pressure};
use causeway_model::{ClusterName, Namespace, NodeName, Party, PodUid};

use crate::Config;

/// What a tunnel counts for, in streams.
const TUNNEL_WEIGHT: usize = 16;
/// Another cluster may hold as much as this many of its nodes. It could make up any number of node names.
const NODES_PER_CLUSTER: usize = 4;

static DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);

/// Counts as one descriptor in use until dropped.
pub struct Descriptor(());

impl Descriptor {
    pub fn count() -> Self {
        DESCRIPTORS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        DESCRIPTORS.fetch_sub(1, Relaxed);
    }
}

pub struct Quotas {
    connections_per_pod: usize,
    streams_per_peer: usize,
    budget: usize,
    descriptors: usize,
    home: ClusterName,
    holders: Mutex<HashMap<Holder, Weak<Account>>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Holder {
    Namespace(Option<Namespace>),
    Cluster(ClusterName),
    Node(ClusterName, NodeName),
    Identity(Party),
}

#[derive(Clone, Copy)]
struct Limits {
    connections: usize,
    bytes: usize,
    /// The whole node's.
    descriptors: usize,
}

pub struct Account {
    /// If it is a pod's.
    pub pod: Option<PodUid>,
    limits: Limits,
    connections: AtomicUsize,
    bytes: AtomicUsize,
    parent: Option<Arc<Account>>,
    /// That of its namespace, unless it is one, or a whole node's or cluster's.
    namespace: Option<Arc<Account>>,
    /// A namespace's part of the node's [`crate::relay::Budget`].
    pub charged: AtomicUsize,
}

/// One connection's part of an account, given back when dropped.
pub struct Share {
    account: Arc<Account>,
    weight: usize,
    unread: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Connection,
    /// The second stream of a connection that is moving.
    Move,
    Tunnel,
    /// A connection that an earlier proxy has let in. It is counted, and never refused.
    Inherited,
}

impl Quotas {
    pub fn new(config: &Config, descriptors: usize) -> Self {
        Self {
            connections_per_pod: config.connections_per_pod,
            streams_per_peer: config.streams_per_peer,
            budget: config.buffer_budget,
            // The rest are for handshakes, the controller, and capturing new pods.
            descriptors: descriptors / 8 * 7,
            home: config.access.cluster.clone(),
            holders: Mutex::default(),
        }
    }

    /// Within its namespace's, so that many pods get no more than a few.
    pub fn for_pod(&self, pod: Option<PodUid>, namespace: Option<&Namespace>) -> Arc<Account> {
        let namespace = Some(self.for_namespace(namespace));
        Arc::new(Account {
            pod,
            parent: namespace.clone(),
            namespace,
            ..self.account(self.connections_per_pod, 2)
        })
    }

    /// The account of one identity on one node, within that node's, within its cluster's if that is another.
    pub fn for_peer(&self, peer: &Party) -> Arc<Account> {
        let account = |nodes, budgets, parent| Account {
            parent,
            ..self.account(nodes * self.streams_per_peer, budgets)
        };
        // Each level of bytes starts to throttle only beyond the limit of the one below.
        let cluster = (peer.cluster != self.home)
            .then(|| self.find(Holder::Cluster(peer.cluster.clone()), account(NODES_PER_CLUSTER, 5, None)));
        let node = self.find(Holder::Node(peer.cluster.clone(), peer.node.clone()), account(1, 3, cluster));
        let namespace = Some(self.for_namespace(Some(&peer.identity.namespace)));
        self.find(Holder::Identity(peer.clone()), Account { namespace, ..account(1, 2, Some(node)) })
    }

    fn for_namespace(&self, namespace: Option<&Namespace>) -> Arc<Account> {
        self.find(Holder::Namespace(namespace.cloned()), self.account(usize::MAX, 3))
    }

    fn find(&self, holder: Holder, new: Account) -> Arc<Account> {
        let mut holders = self.holders.lock().unwrap_or_else(PoisonError::into_inner);
        holders.get(&holder).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account = Arc::new(new);
            holders.retain(|_, account| account.strong_count() > 0);
            holders.insert(holder, Arc::downgrade(&account));
            account
        })
    }

    fn account(&self, connections: usize, budgets: usize) -> Account {
        let limits = Limits { connections, bytes: budgets * self.budget, descriptors: self.descriptors };
        let (connections, bytes, charged) = Default::default();
        Account { pod: None, limits, connections, bytes, parent: None, namespace: None, charged }
    }
}

impl Account {
    pub fn namespace(self: &Arc<Self>) -> &Arc<Self> {
        self.namespace.as_ref().unwrap_or(self)
    }

    /// `None` at the limit. What keeps open connections alive may go to twice that.
    pub fn share(self: &Arc<Self>, purpose: Purpose) -> Option<Share> {
        let weight = if purpose == Purpose::Tunnel { TUNNEL_WEIGHT } else { 1 };
        let leeway = if purpose == Purpose::Connection { 1 } else { 2 };
        let free = self.limits.descriptors.saturating_sub(DESCRIPTORS.load(Relaxed));
        let mut fits = self.pressure() < Pressure::Reset;
        for account in self.levels() {
            let held = account.connections.fetch_add(weight, Relaxed);
            fits &= limits::has_room(held / leeway, account.limits.connections, free);
        }
        // If it is refused, dropping it takes the weight off again.
        let share = Share { account: self.clone(), weight, unread: 0 };
        (fits || purpose == Purpose::Inherited).then_some(share)
    }

    pub fn pressure(&self) -> Pressure {
        let each =
            self.levels().map(|account| limits::pressure(account.bytes.load(Relaxed), account.limits.bytes));
        each.fold(Pressure::None, Pressure::max)
    }

    /// It wraps, so it subtracts too.
    pub fn add_bytes(&self, bytes: usize) {
        for account in self.levels() {
            account.bytes.fetch_add(bytes, Relaxed);
        }
    }

    fn levels(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |account| account.parent.as_deref())
    }
}

impl Share {
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Records the bytes that wait in the proxy. Returns false if they have grown, and must not.
    pub fn set_unread(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.unread, bytes);
        if bytes != before {
            self.account.add_bytes(bytes.wrapping_sub(before));
        }
        bytes <= before || self.account.pressure() < Pressure::Reset
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set_unread(0);
        for account in self.account.levels() {
            account.connections.fetch_sub(self.weight, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use causeway_model::Identity;

    use super::*;
    use crate::relay::Budget;

    #[test]
    fn a_namespace_that_takes_all_the_buffers_leaves_another_its_part() {
        const LIMIT: usize = 64 << 20;
        let home: ClusterName = "home".parse().unwrap();
        let quotas = Quotas {
            connections_per_pod: 10,
            streams_per_peer: 10,
            budget: LIMIT,
            descriptors: 100,
            home: home.clone(),
            holders: Mutex::default(),
        };
        let budget = Box::leak(Box::new(Budget::new(LIMIT)));
        let of_pod = |namespace: &str| quotas.for_pod(None, Some(&namespace.parse().unwrap()));
        let identity = Identity::new("noisy", "job").unwrap();
        let from_afar = quotas.for_peer(&Party { cluster: home, node: "far".parse().unwrap(), identity });
        let [mut flood, sibling, caller, quiet] =
            [of_pod("noisy"), of_pod("noisy"), from_afar, of_pod("quiet")]
                .map(|account| budget.lease(&account));
        flood.set(LIMIT);
        let charges =
            [&sibling, &caller, &quiet].map(|lease| lease.budget(0)).map(|seen| (seen.charged, seen.limit));
        assert_eq!(charges, [(LIMIT, LIMIT), (LIMIT, LIMIT), (0, LIMIT / 2)]);
        drop(flood);
        assert_eq!((quiet.budget(0).charged, quiet.budget(0).limit), (0, LIMIT));
    }
}
