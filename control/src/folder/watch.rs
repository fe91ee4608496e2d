//! Noticing changes to a folder, and which of its files are only half written.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

/// How long a burst of changes is given to finish.
const SETTLE: Duration = Duration::from_millis(10);
/// A file that stays open, unchanged, for this long is read anyway.
const SLOWEST_WRITER: Duration = Duration::from_secs(60);

pub struct Watch {
    _watcher: RecommendedWatcher,
    inode: u64,
    events: Receiver<Event>,
    /// `kubectl get > file` empties the file at once and fills it later. An empty file is valid, so reading
    /// it in between would delete everything in it.
    open_for_writing: HashMap<PathBuf, Instant>,
}

impl Watch {
    pub fn new(dir: &Path) -> notify::Result<Self> {
        let inode = dir.metadata()?.ino();
        let (sender, events) = channel();
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            let is_read = |kind| matches!(kind, EventKind::Access(access) if access != AccessKind::Close(AccessMode::Write));
            if let Some(event) = event.ok().filter(|event| !is_read(event.kind)) {
                let _ = sender.send(event);
            }
        })?;
        watcher.watch(dir, RecursiveMode::Recursive)?;
        Ok(Self { _watcher: watcher, inode, events, open_for_writing: HashMap::new() })
    }

    /// inotify follows an inode, so a folder that is replaced needs a new watch.
    pub fn follow(&mut self, dir: &Path) -> notify::Result<()> {
        if dir.metadata()?.ino() != self.inode {
            *self = Self::new(dir)?;
        }
        Ok(())
    }

    /// Waits up to `patience` for a change, then for the burst to settle. Returns the paths that were touched.
    pub fn changes(&mut self, patience: Duration) -> Vec<PathBuf> {
        let Ok(first) = self.events.recv_timeout(patience.max(SETTLE)) else { return Vec::new() };
        std::thread::sleep(SETTLE);
        let mut touched = Vec::new();
        for Event { kind, paths, .. } in std::iter::once(first).chain(self.events.try_iter()) {
            for path in paths {
                if matches!(kind, EventKind::Modify(ModifyKind::Data(_))) {
                    self.open_for_writing.insert(path.clone(), Instant::now());
                } else if !matches!(kind, EventKind::Modify(ModifyKind::Metadata(_))) {
                    self.open_for_writing.remove(&path);
                }
                touched.push(path);
            }
        }
        touched
    }

    pub fn is_being_written(&self, path: &Path) -> bool {
        self.open_for_writing.get(path).is_some_and(|since| since.elapsed() < SLOWEST_WRITER)
    }
}
