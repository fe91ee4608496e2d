//! Putting the plugin on a node, keeping it there, and taking it off again.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::plugin::{NAME, VERSIONS};
use crate::{StateDir, context, remove_file};

/// Added to the name of a single-plugin file that had to be made into a list.
const SET_ASIDE: &str = "before-causeway";

#[derive(Debug, Clone)]
pub struct Installer {
    pub conf_dir: PathBuf,
    pub bin_dir: PathBuf,
    /// Where the container runtime records each pod's network.
    pub cache_dir: PathBuf,
    /// Their pods start whatever else is wrong, since the mesh itself depends on them.
    pub exempt_namespaces: Vec<String>,
}

impl Installer {
    /// Copies this very program, which therefore has to be statically linked.
    pub fn copy_binary(&self) -> io::Result<()> {
        let copy = || {
            let mut file = NamedTempFile::new_in(&self.bin_dir)?;
            io::copy(&mut fs::File::open("/proc/self/exe")?, &mut file)?;
            file.as_file().set_permissions(Permissions::from_mode(0o755))?;
            file.as_file().sync_all()?;
            // Closed first: a program that is open for writing cannot be run.
            io::Result::Ok(file.into_temp_path().persist(self.bin_dir.join(NAME))?)
        };
        copy().map_err(context(format_args!("cannot install the plugin in {}", self.bin_dir.display())))
    }

    /// Makes the plugin the last of the runtime's chain. Returns the file, if it had to be changed.
    pub fn chain(&self, state: &StateDir) -> io::Result<Option<PathBuf>> {
        if !self.bin_dir.join(NAME).exists() {
            self.copy_binary()?;
        }
        // The runtime uses the first by name.
        let active = self.files(&["conf", "conflist", "json"])?.into_iter().next();
        let active = active.ok_or_else(|| {
            io::Error::other(format!("{} has no network configuration yet", self.conf_dir.display()))
        })?;
        let entry = json!({"type": NAME, "stateDir": state, "exemptNamespaces": self.exempt_namespaces});
        let changed = if active.extension().is_some_and(|ending| ending == "conflist") {
            edit(&active, |list| with_entry(list, Some(&entry)))
        } else {
            make_list(&active, &entry).map(|()| true)
        };
        Ok(changed.map_err(context(active.display()))?.then_some(active))
    }

    /// The chain goes first, so that no pod is ever sent to a plugin that is not there.
    pub fn uninstall(&self) -> io::Result<()> {
        for aside in self.files(&[SET_ASIDE])? {
            let original = aside.with_extension("");
            if original.exists() { fs::remove_file(&aside) } else { fs::rename(&aside, &original) }?;
            remove_file(&original.with_added_extension("conflist"))?;
        }
        for list in self.files(&["conflist"])? {
            if fs::read_to_string(&list).is_ok_and(|text| text.contains(NAME)) {
                edit(&list, |list| with_entry(list, None)).map_err(context(list.display()))?;
            }
        }
        // The runtime takes a moment to read the change.
        std::thread::sleep(std::time::Duration::from_secs(1));
        remove_file(&self.bin_dir.join(NAME))
    }

    fn files(&self, endings: &[&str]) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.conf_dir).map_err(context(self.conf_dir.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| {
            path.is_file()
                && path.extension().is_some_and(|ending| endings.iter().any(|wanted| ending == *wanted))
        });
        paths.sort();
        Ok(paths)
    }
}

fn with_entry(mut list: Value, entry: Option<&Value>) -> io::Result<Value> {
    if entry.is_some() && !VERSIONS.iter().any(|version| list["cniVersion"] == *version) {
        return Err(io::Error::other(format!(
            "cannot chain to cniVersion {}; it must be one of {}",
            list["cniVersion"],
            VERSIONS.join(", ")
        )));
    }
    let plugins = list.get_mut("plugins").and_then(Value::as_array_mut).filter(|plugins| !plugins.is_empty());
    let plugins =
        plugins.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "it has no list of plugins"))?;
    // Another installer may insist on being last too. Anywhere after the first plugin will do.
    match (plugins.iter().position(|plugin| plugin["type"] == NAME), entry) {
        (Some(index), Some(entry)) => plugins[index] = entry.clone(),
        (None, Some(entry)) => plugins.push(entry.clone()),
        (_, None) => plugins.retain(|plugin| plugin["type"] != NAME),
    }
    Ok(list)
}

/// Replaces the file atomically, and returns whether there was anything to change. If its owner replaces it in
/// the same instant, the owner's version is the one that ends up edited.
fn edit(path: &Path, change: impl Fn(Value) -> io::Result<Value>) -> io::Result<bool> {
    let path = fs::canonicalize(path)?;
    let mut source = fs::read(&path)?;
    let current: Value = serde_json::from_slice(&source)?;
    if change(current.clone())? == current {
        return Ok(false);
    }
    let mut expected = source.clone();
    loop {
        // A newer version that cannot be edited is put back as it is.
        let edited = serde_json::from_slice(&source)
            .map_err(io::Error::from)
            .and_then(&change)
            .and_then(|list| pretty(&list))
            .unwrap_or(source);
        let draft = draft(&path, &edited)?;
        renameat2(AT_FDCWD, draft.path(), AT_FDCWD, &path, RenameFlags::RENAME_EXCHANGE)?;
        source = fs::read(draft.path())?;
        if source == expected {
            return Ok(true);
        }
        expected = edited;
    }
}

fn make_list(single: &Path, entry: &Value) -> io::Result<()> {
    let plugin: Value = serde_json::from_slice(&fs::read(single)?)?;
    let list = with_entry(
        json!({"cniVersion": plugin["cniVersion"], "name": plugin["name"], "plugins": [plugin]}),
        Some(entry),
    )?;
    draft(single, &pretty(&list)?)?.persist(single.with_added_extension("conflist"))?;
    fs::rename(single, single.with_added_extension(SET_ASIDE))
}

/// A durable file beside `original`, with its mode, under a name that the runtime ignores.
fn draft(original: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(original.parent().unwrap_or(original))?;
    file.write_all(contents)?;
    file.as_file().set_permissions(fs::metadata(original)?.permissions())?;
    file.as_file().sync_all().map(|()| file)
}

fn pretty(value: &Value) -> io::Result<Vec<u8>> {
    Ok(format!("{value:#}\n").into())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const AZURE: &str = r#"{"cniVersion": "0.3.0", "name": "azure", "plugins": [{"type": "azure-vnet", "mode": "transparent"}]}"#;

    fn node(files: &[(&str, &str)]) -> (tempfile::TempDir, Installer) {
        let dir = tempfile::tempdir().unwrap();
        files
            .iter()
            .chain([&(NAME, "")])
            .for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
        let path = dir.path().to_owned();
        (
            dir,
            Installer {
                conf_dir: path.clone(),
                bin_dir: path.clone(),
                cache_dir: path,
                exempt_namespaces: vec![],
            },
        )
    }

    fn contents(installer: &Installer) -> Vec<(String, Value)> {
        let read = |entry: fs::DirEntry| {
            (
                entry.file_name().into_string().unwrap(),
                serde_json::from_slice(&fs::read(entry.path()).unwrap()).unwrap_or_default(),
            )
        };
        let mut files: Vec<_> = fs::read_dir(&installer.conf_dir)
            .unwrap()
            .flatten()
            .map(read)
            .filter(|(name, _)| name != NAME)
            .collect();
        files.sort_by(|a, b| a.0.cmp(&b.0));
        files
    }

    #[test]
    fn only_the_active_file_is_chained_and_uninstalling_restores_it() {
        let single = r#"{"cniVersion": "1.0.0", "name": "pods", "type": "bridge"}"#;
        for (active, chained) in [
            (("15-azure.conflist", AZURE), "15-azure.conflist"),
            (("10-pods.conf", single), "10-pods.conf.conflist"),
        ] {
            let (_dir, installer) = node(&[("00-notes.txt", ""), active, ("99-other.conflist", AZURE)]);
            let before = contents(&installer);
            assert!(installer.chain(&StateDir::default()).unwrap().is_some());
            assert_eq!(installer.chain(&StateDir::default()).unwrap(), None);
            let with_plugin =
                contents(&installer).into_iter().filter(|(_, list)| list["plugins"][1]["type"] == NAME);
            assert_eq!(with_plugin.map(|(name, _)| name).collect::<Vec<_>>(), [chained]);
            installer.uninstall().unwrap();
            assert_eq!((contents(&installer), installer.bin_dir.join(NAME).exists()), (before, false));
        }
    }

    #[test]
    fn a_file_that_cannot_take_the_plugin_is_left_alone() {
        for (text, cause) in
            [("{", "EOF"), ("[]", "cniVersion"), (&AZURE.replace("0.3.0", "0.2.0"), "cniVersion \"0.2.0\"")]
        {
            let (dir, installer) = node(&[("10.conflist", text)]);
            assert!(installer.chain(&StateDir::default()).unwrap_err().to_string().contains(cause), "{text}");
            assert_eq!(fs::read_to_string(dir.path().join("10.conflist")).unwrap(), text);
        }
    }

    #[test]
    fn the_owners_change_is_not_lost_to_a_race() {
        let (dir, installer) = node(&[("10.conflist", AZURE)]);
        let (path, raced) = (dir.path().join("10.conflist"), Cell::new(false));
        let change = |list| {
            if !raced.replace(true) {
                fs::write(&path, AZURE.replace("transparent", "newer"))?;
            }
            with_entry(list, Some(&json!({"type": NAME})))
        };
        assert!(edit(&path, change).unwrap());
        assert_eq!(
            contents(&installer)[0].1["plugins"],
            json!([{"type": "azure-vnet", "mode": "newer"}, {"type": NAME}])
        );
    }
}
