//! A folder of manifests as the source of a cluster's objects. A file that turns bad keeps its last good
//! contents, and the other files go on being followed.

mod manifest;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};

pub use self::manifest::parse;
use self::watch::Watch;
use crate::objects::{Key, Object};
use crate::store::Store;

/// Catches what inotify cannot see, such as the folder itself being replaced.
const RESCAN: Duration = Duration::from_secs(1);

pub struct Folder {
    dir: PathBuf,
    watch: Watch,
    files: BTreeMap<PathBuf, File>,
    /// Changed while the folder was last being read.
    touched: Vec<PathBuf>,
    stored: BTreeSet<Key>,
}

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    objects: Vec<Object>,
}

#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    length: u64,
    changed: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self { inode: file.ino(), length: file.len(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

impl Folder {
    /// Any bad file is fatal here, since there is no good state to fall back on.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let context = || format!("cannot read the manifests in {}", dir.display());
        let dir = std::path::absolute(dir).with_context(context)?;
        let watch = Watch::new(&dir).with_context(context)?;
        let mut files = BTreeMap::new();
        for (path, stamp) in list(&dir).with_context(context)? {
            let objects = read(&path)?;
            files.insert(path, File { stamp: Some(stamp), objects });
        }
        Ok(Self { dir, watch, files, touched: Vec::new(), stored: BTreeSet::new() })
    }

    pub fn wait_for_change(&mut self) {
        loop {
            let patience = if self.touched.is_empty() { RESCAN } else { Duration::ZERO };
            // Timestamps are too coarse to show every change.
            for path in self.watch.changes(patience).into_iter().chain(self.touched.drain(..)) {
                self.files.entry(path).and_modify(|file| file.stamp = None);
            }
            match self.reload() {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::error!(
                    "cannot read {}: {error}; keeping the last good state",
                    self.dir.display()
                ),
            }
        }
    }

    /// Returns whether anything may have changed.
    fn reload(&mut self) -> io::Result<bool> {
        self.watch.follow(&self.dir).map_err(io::Error::other)?;
        let mut found = list(&self.dir)?;
        let gone: Vec<_> = self.files.keys().filter(|path| !found.contains_key(*path)).cloned().collect();
        found.retain(|path, stamp| {
            !self.watch.is_being_written(path)
                && self.files.get(path).is_none_or(|file| file.stamp.as_ref() != Some(stamp))
        });
        if found.is_empty() && gone.is_empty() {
            return Ok(false);
        }
        let loaded: Vec<_> = found.into_iter().map(|(path, stamp)| (read(&path), path, stamp)).collect();
        self.touched = self.watch.changes(Duration::ZERO);
        // An editor may move a file aside for a moment while it saves.
        for path in gone.iter().filter(|path| !path.exists()) {
            self.files.remove(path);
        }
        for (objects, path, stamp) in loaded {
            // A file that was written to meanwhile may have been read half done. One that was replaced was not.
            let settled = !self.touched.contains(&path)
                || fs::metadata(&path).is_ok_and(|now| now.ino() != stamp.inode);
            if settled {
                let (file, emptied) = (self.files.entry(path.clone()).or_default(), stamp.length == 0);
                file.stamp = Some(stamp);
                match objects {
                    // What a failed `kubectl get > file` leaves.
                    Ok(_) if emptied && !file.objects.is_empty() => {
                        tracing::error!(
                            "{} is empty; keeping its last good contents until it is deleted",
                            path.display()
                        );
                    }
                    Ok(objects) => file.objects = objects,
                    Err(error) => tracing::error!("{error:#}; keeping that file's last good contents"),
                }
            }
        }
        Ok(true)
    }

    /// As with `kubectl apply`, the last definition of an object wins.
    pub fn merge_into(&mut self, store: &mut Store) {
        let mut merged = BTreeMap::new();
        for (path, object) in
            self.files.iter().flat_map(|(path, file)| file.objects.iter().map(move |object| (path, object)))
        {
            if let Some((earlier, _)) =
                merged.insert(object.key(), (path, object)).filter(|(_, earlier)| *earlier != object)
            {
                tracing::warn!(
                    "{} in {} overrides the one in {}",
                    object.key(),
                    path.display(),
                    earlier.display()
                );
            }
        }
        self.stored.iter().filter(|key| !merged.contains_key(key)).for_each(|key| store.remove(key));
        merged.values().for_each(|(_, object)| store.put((*object).clone()));
        self.stored = merged.into_keys().collect();
    }
}

/// Hidden names are passed over: editors' scratch files, and the insides of a mounted ConfigMap.
fn list(dir: &Path) -> io::Result<BTreeMap<PathBuf, Stamp>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_ascii_lowercase());
        if name.starts_with('.') {
            continue;
        }
        if entry.file_type()?.is_dir() {
            found.extend(list(&path)?);
        } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
            found.extend(
                fs::metadata(&path).ok().filter(Metadata::is_file).map(|metadata| (path, metadata.into())),
            );
        }
    }
    Ok(found)
}

fn read(path: &Path) -> anyhow::Result<Vec<Object>> {
    let mut bytes = Vec::new();
    let file =
        fs::File::open(path).and_then(|file| file.take(manifest::MAX_FILE + 1).read_to_end(&mut bytes));
    let length = file.with_context(|| path.display().to_string())?;
    ensure!(
        length as u64 <= manifest::MAX_FILE,
        "{} is over {} MiB; split it",
        path.display(),
        manifest::MAX_FILE >> 20
    );
    parse(&bytes).map_err(|problem| anyhow!("{}:{problem}", path.display()))
}
