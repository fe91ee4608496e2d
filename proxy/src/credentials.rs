//! A certificate for each identity on this node. Keys are made here and never leave the node's memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{anyhow, ensure};
use causeway_ca::{PendingKey, Renewal, Svid};
use causeway_model::{Identity, PodUid, Workload};
use causeway_wire::control::{SignRequest, SignResponse, Trust};
use causeway_wire::sni::Digest;

use crate::node::Node;
use crate::saved::{Key, News};

/// At once, so that a new pod's request does not queue behind all the node's renewals.
const MOST_ASKED: usize = 2;

pub struct Credentials {
    node: &'static Node,
    entries: HashMap<Identity, Entry>,
}

struct Entry {
    /// Any pod here with this identity, to show the controller that the node is entitled to it.
    pod: PodUid,
    renewal: Renewal,
    /// Kept across retries, so that a late answer still fits.
    pending: Option<PendingKey>,
    /// Every request in a session is answered, so asking again would only add to a busy controller's queue.
    is_asked: bool,
    current: Option<(Svid, Key)>,
}

impl Entry {
    fn is_from(&self, trust: &Trust) -> bool {
        let lineage = self.current.as_ref().map(|(svid, _)| &svid.holder.lineage);
        lineage.is_some_and(|lineage| lineage.issuer.as_str() == trust.issuer && *lineage.root == trust.root)
    }
}

impl Credentials {
    pub fn new(node: &'static Node) -> Self {
        Self { node, entries: HashMap::new() }
    }

    pub fn want<'a>(&mut self, workloads: impl Iterator<Item = &'a Arc<Workload>>, now: SystemTime) {
        // A pod that has left the mesh keeps its certificate, for the connections that it still has in it.
        let needy = workloads
            .filter(|workload| workload.enrolled || self.entries.contains_key(&workload.pod.identity));
        let wanted: HashMap<_, _> =
            needy.map(|workload| (&workload.pod.identity, &workload.pod.uid)).collect();
        self.entries.retain(|identity, _| wanted.contains_key(identity));
        for (identity, pod) in wanted {
            let new = || Entry {
                pod: pod.clone(),
                renewal: Renewal::new(now),
                pending: None,
                is_asked: false,
                current: None,
            };
            self.entries.entry(identity.clone()).or_insert_with(new).pod = pod.clone();
        }
        self.publish();
    }

    /// What an earlier proxy held, for pods that are still here.
    pub fn restore<'a>(
        &mut self,
        keys: &[Key],
        workloads: impl Iterator<Item = &'a Arc<Workload>>,
        now: SystemTime,
    ) {
        let pods: HashMap<_, _> =
            workloads.map(|workload| (&workload.pod.identity, &workload.pod.uid)).collect();
        for saved in keys {
            let svid = PendingKey::from_pem(&saved.key)
                .map_err(Into::into)
                .and_then(|key| checked(self.node, &key, &saved.identity, &saved.chain, now));
            if let (Ok(svid), Some(pod)) = (svid, pods.get(&saved.identity)) {
                // It serves only until the controller can be asked for another.
                let entry = Entry {
                    pod: (*pod).clone(),
                    renewal: Renewal::new(now),
                    pending: None,
                    is_asked: false,
                    current: Some((svid, saved.clone())),
                };
                self.entries.insert(saved.identity.clone(), entry);
            }
        }
    }

    /// Drops each certificate that is no longer trusted, and renews each that is from another intermediate.
    pub fn trust_changed(&mut self, trust: &Trust, now: SystemTime) {
        let roots = self.node.trust.roots();
        for entry in self.entries.values_mut() {
            entry.current.take_if(|(svid, _)| roots.recheck(&svid.holder.lineage).is_err());
            if !entry.is_from(trust) {
                entry.renewal = Renewal::new(now);
            }
        }
        self.publish();
    }

    pub fn are_all_from(&self, trust: &Trust) -> bool {
        self.entries.values().all(|entry| entry.current.is_none() || entry.is_from(trust))
    }

    pub fn reconnected(&mut self, now: SystemTime) {
        for entry in self.entries.values_mut() {
            entry.renewal.reconnected(now);
            entry.is_asked = false;
        }
    }

    pub fn next_due(&self) -> Option<SystemTime> {
        let unasked = self.entries.values().filter(|entry| !entry.is_asked);
        unasked.map(|entry| entry.renewal.due()).min().filter(|_| self.room() > 0)
    }

    fn room(&self) -> usize {
        MOST_ASKED.saturating_sub(self.entries.values().filter(|entry| entry.is_asked).count())
    }

    pub fn requests(&mut self, now: SystemTime) -> Result<Vec<SignRequest>, causeway_ca::Error> {
        let room = self.room();
        let mut due: Vec<_> = self
            .entries
            .iter_mut()
            .filter(|(_, entry)| !entry.is_asked && entry.renewal.due() <= now)
            .collect();
        due.sort_by_key(|(_, entry)| (entry.current.is_some(), entry.renewal.due()));
        due.into_iter()
            .take(room)
            .map(|(identity, entry)| {
                entry.renewal.requested(now);
                entry.is_asked = true;
                let key = entry.pending.take().map_or_else(PendingKey::generate, Ok)?;
                Ok(SignRequest {
                    identity: identity.clone(),
                    pod: entry.pod.clone(),
                    csr: entry.pending.insert(key).csr()?,
                })
            })
            .collect()
    }

    pub fn complete(&mut self, SignResponse { identity, chain }: SignResponse, now: SystemTime) {
        let Some(entry) = self.entries.get_mut(&identity) else { return };
        entry.is_asked = false;
        let Some(key) = &entry.pending else { return };
        let chain = chain.map_err(|reason| anyhow!(reason));
        match chain.and_then(|chain| Ok((checked(self.node, key, &identity, &chain, now)?, chain))) {
            Ok((svid, chain)) => {
                tracing::info!(id = %svid.holder.id, serial = %svid.holder.lineage.serial, "certificate issued");
                entry.renewal.succeeded(now, svid.holder.expires, fastrand::f64());
                let new_root = entry
                    .current
                    .as_ref()
                    .is_some_and(|(old, _)| old.holder.lineage.root != svid.holder.lineage.root);
                (entry.current, entry.pending) =
                    (Some((svid, Key { identity, key: key.to_pem(), chain })), None);
                self.publish();
                self.node.trust.changed.send_if_modified(|()| new_root);
            }
            Err(error) => {
                tracing::warn!(%identity, "no new certificate: {error:#}; keeping any old one, and retrying")
            }
        }
    }

    fn publish(&self) {
        let held =
            self.entries.iter().filter_map(|(identity, entry)| Some((identity, entry.current.as_ref()?)));
        let _ = self.node.saver.send(News::Keys(held.clone().map(|(_, (_, key))| key.clone()).collect()));
        self.node.svids.store(Arc::new(
            held.map(|(identity, (svid, _))| (Digest::of(identity), (identity.clone(), svid.clone())))
                .collect(),
        ));
    }
}

fn checked(
    node: &Node,
    key: &PendingKey,
    identity: &Identity,
    chain: &str,
    now: SystemTime,
) -> anyhow::Result<Svid> {
    let svid = key.complete(chain, &node.trust.roots(), now)?;
    let holder = crate::tunnel::holder(&svid.holder);
    let ours = holder.is_some_and(|holder| {
        holder.identity == *identity
            && holder.node == node.config.node
            && holder.cluster == node.config.access.cluster
    });
    ensure!(ours, "the controller sent a certificate for someone else");
    Ok(svid)
}
