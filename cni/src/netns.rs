//! Running code inside a pod's network namespace.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use nix::sched::{CloneFlags, setns};

use crate::context;

#[derive(Debug)]
pub struct Netns {
    pod: File,
    home: &'static File,
}

impl Netns {
    pub fn open(path: &Path) -> io::Result<Self> {
        static HOME: OnceLock<File> = OnceLock::new();
        let current = File::open("/proc/thread-self/ns/net")?;
        let home = HOME.get_or_init(|| current);
        let pod = File::open(path).map_err(context(format_args!("cannot open {}", path.display())))?;
        if pod.metadata()?.ino() == home.metadata()?.ino() {
            return Err(io::Error::other(format!("{} is the node's own network namespace", path.display())));
        }
        Ok(Self { pod, home })
    }

    /// Sockets and processes made by `work` stay in the pod. It is synchronous, so nothing else can run on
    /// this thread meanwhile.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.pod, CloneFlags::CLONE_NEWNET)
            .map_err(context("cannot enter the pod's network namespace"))?;
        let _leave = Leave(self.home);
        work()
    }
}

struct Leave(&'static File);

impl Drop for Leave {
    fn drop(&mut self) {
        // A thread left behind would open other pods' connections from inside this one.
        if let Err(error) = setns(self.0, CloneFlags::CLONE_NEWNET) {
            eprintln!("cannot return to the node's network namespace: {error}");
            std::process::abort();
        }
    }
}
