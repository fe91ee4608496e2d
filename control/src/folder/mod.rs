//! A folder of manifests as the source of a cluster's objects. A file that turns bad keeps its last good
//! contents, and the other files go on being followed.

mod manifest;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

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
    rescanned: Instant,
    /// The last rescan failed, so a rewritten file could get ahead of a new one.
    is_behind: bool,
    /// The files that define each object.
    homes: BTreeMap<Key, BTreeSet<Arc<Path>>>,
    /// What the store may be behind on.
    changed: BTreeSet<Key>,
}

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    objects: BTreeMap<Key, Object>,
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
        let found = list(&dir).with_context(context)?;
        let (files, touched, homes, changed) = Default::default();
        let mut folder =
            Self { dir, watch, files, touched, rescanned: Instant::now(), is_behind: false, homes, changed };
        for (path, stamp) in found {
            folder.take_up(&path, read(&path)?).stamp = Some(stamp);
        }
        Ok(folder)
    }

    pub fn wait_for_change(&mut self) {
        loop {
            let until_rescan = RESCAN.saturating_sub(self.rescanned.elapsed());
            let patience = if self.touched.is_empty() { until_rescan } else { Duration::ZERO };
            let touched: BTreeSet<_> =
                self.watch.changes(patience).into_iter().chain(self.touched.drain(..)).collect();
            // Timestamps are too coarse to show every change.
            for path in &touched {
                self.files.get_mut(path).into_iter().for_each(|file| file.stamp = None);
            }
            match self.reload(&touched) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::error!(
                    "cannot read {}: {error}; keeping the last good state",
                    self.dir.display()
                ),
            }
        }
    }

    /// The files among `touched`, unless more may have happened than that they were rewritten.
    fn rewritten(&self, touched: &BTreeSet<PathBuf>) -> Option<BTreeMap<PathBuf, Stamp>> {
        let is_scratch = |path: &PathBuf| path.file_name().is_some_and(is_hidden) && !path.is_dir();
        let known = |path: &PathBuf| manifest_at(self.files.get_key_value(path)?.0.clone());
        touched.iter().filter(|path| !is_scratch(path)).map(known).collect()
    }

    /// Returns whether anything may have changed.
    fn reload(&mut self, touched: &BTreeSet<PathBuf>) -> io::Result<bool> {
        let (mut found, gone) = match self.rewritten(touched) {
            Some(found) if !self.is_behind && self.rescanned.elapsed() < RESCAN => (found, Vec::new()),
            _ => {
                (self.rescanned, self.is_behind) = (Instant::now(), true);
                self.watch.follow(&self.dir).map_err(io::Error::other)?;
                let found = list(&self.dir)?;
                self.is_behind = false;
                let gone = self.files.keys().filter(|path| !found.contains_key(*path)).cloned().collect();
                (found, gone)
            }
        };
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
            self.take_up(path, Vec::new());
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
                    Ok(objects) => _ = self.take_up(&path, objects),
                    Err(error) => tracing::error!("{error:#}; keeping that file's last good contents"),
                }
            }
        }
        Ok(true)
    }

    fn take_up(&mut self, path: &Path, objects: Vec<Object>) -> &mut File {
        let (file, home) = (self.files.entry(path.into()).or_default(), Arc::<Path>::from(path));
        let mut earlier = std::mem::take(&mut file.objects);
        for object in objects {
            let key = object.key();
            if earlier.remove(&key).as_ref() != Some(&object) {
                self.homes.entry(key.clone()).or_default().insert(home.clone());
                self.changed.insert(key.clone());
            }
            if file.objects.get(&key).is_some_and(|other| *other != object) {
                warn_of_override(&key, path, path);
            }
            file.objects.insert(key, object);
        }
        for key in earlier.into_keys() {
            self.homes.entry(key.clone()).or_default().remove(path);
            self.changed.insert(key);
        }
        file
    }

    /// As with `kubectl apply`, the last definition of an object wins.
    pub fn merge_into(&mut self, store: &mut Store) {
        for key in std::mem::take(&mut self.changed) {
            let homes = self.homes.get(&key).into_iter().flatten().rev();
            let mut definitions =
                homes.filter_map(|path| Some((path, self.files.get(&**path)?.objects.get(&key)?)));
            let Some((path, object)) = definitions.next() else {
                self.homes.remove(&key);
                store.remove(&key);
                continue;
            };
            definitions
                .filter(|(_, other)| *other != object)
                .for_each(|(earlier, _)| warn_of_override(&key, path, earlier));
            store.put(object.clone());
        }
    }
}

fn warn_of_override(key: &Key, path: &Path, earlier: &Path) {
    tracing::warn!("{key} in {} overrides the one in {}", path.display(), earlier.display());
}

/// Such as editors' scratch files, and the insides of a mounted ConfigMap.
fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

fn list(dir: &Path) -> io::Result<BTreeMap<PathBuf, Stamp>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        match entry? {
            entry if is_hidden(&entry.file_name()) => {}
            entry if entry.file_type()?.is_dir() => found.extend(list(&entry.path())?),
            entry => found.extend(manifest_at(entry.path())),
        }
    }
    Ok(found)
}

fn manifest_at(path: PathBuf) -> Option<(PathBuf, Stamp)> {
    let ending = path.extension()?;
    ["yaml", "yml", "json"].iter().find(|known| ending.eq_ignore_ascii_case(known))?;
    let metadata = fs::metadata(&path).ok().filter(Metadata::is_file)?;
    Some((path, metadata.into()))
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
