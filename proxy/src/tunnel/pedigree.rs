//! The certificates that a tunnel was made with, which must go on being trusted.

use std::io;
use std::sync::Arc;

use causeway_ca::{Lineage, Svid, Verified};
use causeway_model::Identity;
use causeway_wire::sni::Digest;

use crate::node::Node;

pub(super) struct Pedigree {
    identity: Digest,
    own: Arc<Lineage>,
    peer: Arc<Lineage>,
}

impl Pedigree {
    pub fn new(identity: &Identity, own: &Svid, peer: &Verified) -> Self {
        Self { identity: Digest::of(identity), own: own.holder.lineage.clone(), peer: peer.lineage.clone() }
    }

    /// Both ends' roots count as in use until the result is dropped.
    pub fn use_roots(&self, node: &Node) -> [Arc<()>; 2] {
        [&self.own, &self.peer].map(|end| node.trust.use_root(&end.root))
    }

    /// Fails if the tunnel must close at once. Returns whether it should be replaced, since this end has a
    /// certificate under another root by now, or none.
    pub fn check(&self, node: &Node) -> io::Result<bool> {
        let roots = node.trust.roots();
        [&self.own, &self.peer]
            .into_iter()
            .try_for_each(|end| roots.recheck(end))
            .map_err(io::Error::other)?;
        Ok(node
            .svids
            .load()
            .get(&self.identity)
            .is_none_or(|(_, svid)| svid.holder.lineage.root != self.own.root))
    }
}
