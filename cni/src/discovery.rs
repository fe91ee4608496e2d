//! Finding pods that started without the plugin. The runtime's CNI library keeps a record of every network it
//! has set up, with the pod's UID and namespace, so nothing has to be guessed from addresses.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::{Attachment, ContainerId, StateDir};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cached {
    container_id: String,
    if_name: String,
    #[serde(default)]
    cni_args: Vec<(String, String)>,
    /// Only newer runtimes record this.
    netns: Option<PathBuf>,
    result: Value,
}

#[derive(Default)]
pub struct Discovery {
    read: HashSet<OsString>,
}

impl Discovery {
    /// Records the pods that have no attachment, and drops the attachments whose pod has gone. Returns both.
    pub fn scan(&mut self, cache_dir: &Path, state: &StateDir) -> io::Result<Vec<ContainerId>> {
        let names = fs::read_dir(cache_dir)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<HashSet<_>>>()?;
        self.read.retain(|name| names.contains(name));
        let mut changed = Vec::new();
        for name in names {
            if self.read.contains(&name) {
                continue;
            }
            // One that is still being written is read next time.
            let Some(cached) = Cached::read(&cache_dir.join(&name)) else { continue };
            if cached.if_name == "eth0" {
                // Azure CNI's result does not name the namespace, but the loopback plugin's does.
                let loopback = || {
                    Cached::read(&cache_dir.join(format!("cni-loopback-{}-lo", cached.container_id)))?.netns()
                };
                let Some(netns) = cached.netns().or_else(loopback) else { continue };
                if let Some((id, attachment)) = cached.attachment(netns)
                    && state.attachment(&id).ok().flatten().is_none()
                {
                    state.save_attachment(&id, &attachment)?;
                    changed.push(id);
                }
            }
            self.read.insert(name);
        }
        for id in state.container_ids()? {
            if state
                .attachment(&id)
                .is_ok_and(|found| found.is_some_and(|attachment| !attachment.netns.exists()))
            {
                state.remove_attachment(&id)?;
                changed.push(id);
            }
        }
        Ok(changed)
    }
}

impl Cached {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    fn netns(&self) -> Option<PathBuf> {
        let sandboxes = self.result["interfaces"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|interface| interface["sandbox"].as_str());
        self.netns.iter().cloned().chain(sandboxes.map(PathBuf::from)).find(|path| path.is_absolute())
    }

    fn attachment(&self, netns: PathBuf) -> Option<(ContainerId, Attachment)> {
        let arguments = self.cni_args.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let attachment =
            Attachment::new(arguments, netns, &self.result).filter(|attachment| attachment.netns.exists())?;
        Some((self.container_id.parse().ok()?, attachment))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_found_though_its_result_names_no_namespace_and_forgotten_when_that_goes() {
        let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let (cache, netns, state) = (dirs[0].path(), dirs[1].path(), StateDir::new(dirs[2].path().into()));
        state.create().unwrap();
        let record = |file: &str, if_name: &str, result: Value| {
            let arguments = [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "web"], ["K8S_POD_UID", "u-1"]];
            let record =
                json!({"containerId": "c1", "ifName": if_name, "cniArgs": arguments, "result": result});
            fs::write(cache.join(file), record.to_string()).unwrap();
        };
        let (mut discovery, id) = (Discovery::default(), "c1".parse::<ContainerId>().unwrap());
        record(
            "azure-c1-eth0",
            "eth0",
            json!({"interfaces": [{"name": "eth0"}], "ips": [{"address": "10.244.0.7/16"}]}),
        );
        assert_eq!(discovery.scan(cache, &state).unwrap(), []);
        record(
            "cni-loopback-c1-lo",
            "lo",
            json!({"interfaces": [{"name": "lo", "sandbox": netns}], "ips": [{"address": "127.0.0.1/8"}]}),
        );
        assert_eq!(discovery.scan(cache, &state).unwrap().len(), 1);
        let found = state.attachment(&id).unwrap().unwrap();
        assert_eq!(
            (found.uid.as_deref(), found.netns.as_path(), found.ips[0].to_string().as_str()),
            (Some("u-1"), netns, "10.244.0.7")
        );

        fs::remove_dir(netns).unwrap();
        assert_eq!(discovery.scan(cache, &state).unwrap(), std::slice::from_ref(&id));
        assert_eq!(state.attachment(&id).unwrap(), None);
    }
}
