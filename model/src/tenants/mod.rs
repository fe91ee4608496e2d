//! Which cluster takes each tenant's writes.
//!
//! Every cluster stores its own copy of the table, and shows it to its peers. Of two records the higher epoch
//! wins, so it does not matter how often or in what order they are heard. Only a tenant's home raises its epoch,
//! and only after it has stopped taking writes. [`succession`] has the rules.

mod succession;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::succession::{Counsel, Unmovable};
pub use self::table::Standing;
pub(crate) use self::table::Table;
use crate::{ClusterName, Namespace, NodeName, fingerprint};

pub const LONGEST_NAME: usize = 128;
/// It keeps a page within what Kubernetes will store.
const MOST_IN_A_PAGE: usize = 1000;
const MOST_OF_A_NAMESPACE: usize = 600;

/// `namespace/name`, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tenant(String);

/// The table is stored, sent and confirmed by the page, so that a change costs little however large it is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub index: u8,
    /// It orders one cluster's copies of this page, and means nothing elsewhere.
    pub revision: u64,
    pub homes: HashMap<Tenant, Home>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Home {
    /// A first claim has 0, until every peer has agreed to it.
    pub epoch: u64,
    pub cluster: ClusterName,
    #[serde(flatten)]
    pub phase: Phase,
    /// What this cluster's TenantHome said last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<ClusterName>,
    /// Which version of it that was.
    #[serde(default)]
    pub asked_in: u64,
    /// Whether any cluster has a TenantHome for it. The record outlives them, so that its epoch never restarts.
    pub listed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "phase")]
pub enum Phase {
    Settled,
    /// It waits for every peer to hold the same record.
    Unconfirmed,
    /// Another cluster has been claimed with the same epoch.
    Contested {
        rival: ClusterName,
    },
    /// At the home only. Writes have been refused since that revision of the page.
    Moving {
        to: ClusterName,
        since: u64,
        drained: bool,
        held: bool,
    },
    /// From a later version. It takes no writes, and is left alone.
    #[serde(other)]
    Newer,
}

/// A node's word that it has stored this revision of a page, and keeps to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drained {
    pub revision: u64,
    /// The moving tenants that still have writes in flight there.
    pub busy: BTreeSet<Tenant>,
}

/// By page.
pub type Drains = BTreeMap<u8, Drained>;
/// The nodes that may take writes, and so must confirm a freeze.
pub type Roll = BTreeMap<NodeName, Drains>;

impl Tenant {
    /// `None` unless the name is printable ASCII, which alone has one meaning of case everywhere.
    pub fn new(namespace: &Namespace, name: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name).ok()?;
        let is_valid =
            (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic());
        let mut key = is_valid.then(|| [namespace.as_str(), "/", name].concat())?;
        key.make_ascii_lowercase();
        Some(Self(key))
    }

    pub fn digest(&self) -> u64 {
        fingerprint(self.0.as_bytes())
    }

    pub fn page(&self) -> u8 {
        (self.digest() >> 32) as u8
    }

    /// Its namespace and its name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }

    /// Whether it is one that [`Self::new`] could have made.
    fn is_sound(&self) -> bool {
        let (namespace, name) = self.parts();
        namespace.parse().ok().and_then(|namespace| Self::new(&namespace, name.as_bytes())).as_ref()
            == Some(self)
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Home {
    /// Whether its home is known and beyond dispute.
    pub fn is_agreed(&self) -> bool {
        self.listed && matches!(self.phase, Phase::Settled | Phase::Moving { .. })
    }

    /// One word for its state, and a sentence.
    pub fn describe(&self) -> (&'static str, String) {
        let Self { epoch, cluster, .. } = self;
        match &self.phase {
            Phase::Settled => ("Serving", format!("its home is {cluster}, at epoch {epoch}")),
            Phase::Unconfirmed => {
                ("Unconfirmed", format!("{cluster} takes its writes once every peer has agreed"))
            }
            Phase::Contested { rival } => (
                "Contested",
                format!(
                    "both {cluster} and {rival} are claimed at epoch {epoch}, so writes are refused; \
                     settle it with `causeway tenant move --force`"
                ),
            ),
            Phase::Moving { to, drained: false, .. } => {
                ("Freezing", format!("writes are refused, and it is moving from {cluster} to {to}"))
            }
            Phase::Moving { to, .. } => (
                "Frozen",
                format!(
                    "writes have stopped; `causeway tenant move` releases it to {to}, or keeps it in {cluster}"
                ),
            ),
            Phase::Newer => ("Unknown", "a later version of Causeway wrote its record".into()),
        }
    }
}

impl Page {
    /// Whether a peer's copy can be taken up.
    pub fn is_sound(&self) -> bool {
        self.homes.len() <= MOST_IN_A_PAGE
            && self.homes.keys().all(|tenant| tenant.is_sound() && tenant.page() == self.index)
    }

    pub fn has_room_for(&self, tenant: &Tenant) -> bool {
        let neighbours = || self.homes.keys().filter(|other| other.parts().0 == tenant.parts().0).count();
        self.homes.len() < MOST_OF_A_NAMESPACE
            || (self.homes.len() < MOST_IN_A_PAGE && neighbours() < MOST_OF_A_NAMESPACE)
    }

    /// A copy to change. The clock decides nothing: it only keeps a page that is stored afresh, or restored from a
    /// backup, from being taken for an old copy.
    pub fn next(&self, unix_milliseconds: u64) -> Self {
        Self { revision: self.revision.saturating_add(1).max(unix_milliseconds), ..self.clone() }
    }

    /// What a node says of this page, if a move is waiting to hear it.
    pub fn drained(&self, has_writes: impl Fn(&Tenant) -> bool) -> Option<Drained> {
        let freezing =
            self.homes.iter().filter(|(_, home)| matches!(home.phase, Phase::Moving { drained: false, .. }));
        let mut tenants = freezing.map(|(tenant, _)| tenant).peekable();
        tenants.peek()?;
        Some(Drained {
            revision: self.revision,
            busy: tenants.filter(|tenant| has_writes(tenant)).cloned().collect(),
        })
    }
}

/// The nodes that may still be writing for a tenant that was frozen at revision `since`.
pub fn undrained<'a>(roll: &'a Roll, tenant: &'a Tenant, since: u64) -> impl Iterator<Item = &'a NodeName> {
    let page = tenant.page();
    let is_drained = move |said: &Drained| said.revision >= since && !said.busy.contains(tenant);
    roll.iter().filter(move |(_, drains)| !drains.get(&page).is_some_and(is_drained)).map(|(node, _)| node)
}

/// Adds what a node has said to what it said before, in whatever order the two were heard.
pub fn merge(known: &mut Drains, heard: &Drains) {
    for (page, said) in heard {
        let known = known.entry(*page).or_insert_with(|| said.clone());
        if said.revision > known.revision {
            *known = said.clone();
        } else if said.revision == known.revision {
            known.busy.retain(|tenant| said.busy.contains(tenant));
        }
    }
}
