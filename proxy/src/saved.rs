//! The last good state, so that a proxy can restart with no controller. Each entry is a file: a line with the
//! SHA-256 of the rest, and then JSON. Keys are written only to a tmpfs.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::ensure;
use aws_lc_rs::digest::{SHA256, digest};
use causeway_model::shelves::{Shelf, Shelves};
use causeway_model::{ClusterName, Delta, Identity};
use causeway_wire::throttle::Throttle;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::trust::Told;

const FORMAT: u32 = 1;
pub const KEYS: &str = "keys.v1";
/// What belongs to no namespace is kept twice, since all else is useless without it.
const CLUSTER: [&str; 2] = ["cluster.a", "cluster.b"];
const NAMESPACE: &str = "namespace.";
const TENANTS: &str = "tenants.";
/// Bounds the writing while the model churns.
const REST: Duration = Duration::from_millis(500);

static LOG: Throttle = Throttle::new();

pub enum News {
    Model(Arc<Delta>),
    Trust,
    Keys(Vec<Key>),
}

/// In PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub identity: Identity,
    pub key: String,
    pub chain: String,
}

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    format: u32,
    cluster: ClusterName,
    contents: T,
}

#[derive(Serialize, Deserialize)]
struct Shelved {
    model: Delta,
    trust: Option<Told>,
}

#[derive(Default)]
pub struct Saved {
    /// What belongs to no namespace comes first.
    pub model: Vec<Arc<Delta>>,
    pub is_partial: bool,
    pub trust: Option<Told>,
    pub keys: Vec<Key>,
}

pub fn load(node: &Node) -> Saved {
    let dir = node.config.state_dir.model_dir();
    let Some(Shelved { model, trust }) = CLUSTER.iter().find_map(|name| read(node, &dir.join(name))) else {
        return Saved::default();
    };
    let (mut model, mut is_partial) = (vec![Arc::new(model)], false);
    for shelf in shelves_in(&dir) {
        match read::<Shelved>(node, &paths(&dir, &shelf)[0]) {
            Some(shelved) => model.push(Arc::new(shelved.model)),
            None => is_partial |= matches!(shelf, Shelf::Namespace(_)),
        }
    }
    Saved { model, is_partial, trust, keys: read(node, &node.config.key_dir.join(KEYS)).unwrap_or_default() }
}

/// It writes only while this proxy is in charge of the node. `restored` need not be written again.
pub fn keep(node: &'static Node, restored: Vec<Arc<Delta>>, news: Receiver<News>) -> io::Result<()> {
    let (dir, mut shelves) =
        (node.config.state_dir.model_dir(), Shelves::new(node.config.access.cluster.clone()));
    let work = move || {
        restored.into_iter().for_each(|delta| shelves.apply(&delta));
        shelves.take_changed();
        let (mut keys, mut due, mut was_in_charge) = (None, Instant::now(), false);
        loop {
            let is_behind = keys.is_some() || shelves.has_changed();
            match news.recv_timeout(if is_behind { REST / 5 } else { Duration::MAX }) {
                Ok(News::Model(delta)) => {
                    // Another proxy may have written what this one has never held.
                    if !was_in_charge {
                        shelves_in(&dir).for_each(|shelf| shelves.mark_changed(shelf));
                    }
                    // Writes stand still until a freeze is stored.
                    if !delta.tenants.put.is_empty() {
                        due = Instant::now();
                    }
                    shelves.apply(&delta);
                }
                Ok(News::Trust) => {
                    shelves.mark_changed(Shelf::Cluster);
                    due = Instant::now();
                }
                Ok(News::Keys(latest)) => keys = Some(latest),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            was_in_charge = node.succession.is_in_charge() && (was_in_charge || shelves.has_changed());
            if let Some(Err(error)) =
                keys.take_if(|_| node.succession.is_in_charge()).map(|keys| save_keys(node, keys))
            {
                LOG.warn(format_args!("keys are not kept, so a restart will need the controller: {error:#}"));
            }
            if was_in_charge && shelves.has_changed() && Instant::now() >= due {
                shelves
                    .take_changed()
                    .into_iter()
                    .for_each(|(shelf, model)| save_shelf(node, &dir, &shelf, model));
                mimalloc::collect(false);
                due = Instant::now() + REST;
            }
        }
    };
    std::thread::Builder::new().name("saver".into()).spawn(work).map(drop)
}

fn save_shelf(node: &Node, dir: &Path, shelf: &Shelf, model: Delta) {
    let mut frozen = model.tenants.put.first().filter(|page| page.drained(|_| false).is_some()).cloned();
    let shelved = Shelved { model, trust: node.trust.told().filter(|_| *shelf == Shelf::Cluster) };
    for path in paths(dir, shelf) {
        // A node that has confirmed a freeze must still know of it after a power cut.
        let sync = |()| {
            [&path, dir]
                .into_iter()
                .filter(|_| frozen.is_some())
                .try_for_each(|each| fs::File::open(each)?.sync_all())
        };
        if shelved.model.is_empty() {
            let _ = (*shelf != Shelf::Cluster).then(|| fs::remove_file(path));
        } else if let Err(error) = write(node, &path, &shelved).and_then(sync) {
            LOG.warn(format_args!("cannot write {}: {error}", path.display()));
            // Outdated, it could allow what is now forbidden. Empty, it counts as damaged.
            let _ = fs::write(path, "");
            frozen = None;
        }
    }
    if let Shelf::Tenants(index) = shelf {
        node.witness.stored(*index, frozen);
    }
}

fn save_keys(node: &Node, keys: Vec<Key>) -> anyhow::Result<()> {
    let dir = &node.config.key_dir;
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    ensure!(statfs(dir)?.filesystem_type() == TMPFS_MAGIC, "{} is not on a tmpfs", dir.display());
    Ok(write(node, &dir.join(KEYS), &keys)?)
}

fn shelves_in(dir: &Path) -> impl Iterator<Item = Shelf> {
    let names = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| match name.to_str()?.strip_prefix(TENANTS) {
        Some(index) => index.parse().ok().map(Shelf::Tenants),
        None => name.to_str()?.strip_prefix(NAMESPACE)?.parse().ok().map(Shelf::Namespace),
    })
}

fn paths(dir: &Path, shelf: &Shelf) -> Vec<PathBuf> {
    match shelf {
        Shelf::Cluster => CLUSTER.map(|name| dir.join(name)).into(),
        Shelf::Namespace(name) => vec![dir.join(format!("{NAMESPACE}{name}"))],
        Shelf::Tenants(index) => vec![dir.join(format!("{TENANTS}{index}"))],
    }
}

/// Not synced: the checksum shows what a power cut has damaged.
fn write(node: &Node, path: &Path, contents: &impl Serialize) -> io::Result<()> {
    let json =
        serde_json::to_vec(&Entry { format: FORMAT, cluster: node.config.access.cluster.clone(), contents })?;
    let dir = path.parent().ok_or(ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&[checksum(&json).as_bytes(), b"\n", &json].concat())?;
    Ok(file.persist(path).map(drop)?)
}

fn read<T: DeserializeOwned>(node: &Node, path: &Path) -> Option<T> {
    let read = || {
        let text = fs::read_to_string(path)?;
        let (sum, json) = text.split_once('\n').unwrap_or_default();
        ensure!(sum == checksum(json.as_bytes()), "it is damaged");
        let Entry { format, cluster, contents } = serde_json::from_str(json)?;
        ensure!(
            format == FORMAT && cluster == node.config.access.cluster,
            "it has format {format}, for cluster {cluster}"
        );
        Ok(contents)
    };
    let outcome = path.exists().then(read)?;
    outcome
        .inspect_err(|error| {
            tracing::error!("cannot use {}: {error}; the controller will replace it", path.display())
        })
        .ok()
}

fn checksum(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
