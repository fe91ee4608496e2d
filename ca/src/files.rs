//! Reading and writing key material.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use tempfile::NamedTempFile;

use crate::Error;

pub(crate) fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).map_err(Error::file(path))
}

/// Writes all of `files` into `dir`, each whole, durable and with mode 0600. If any exists, writes none.
pub(crate) fn create(dir: &Path, files: &[(&str, &str)]) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(Error::file(dir))?;
    if let Some(path) =
        files.iter().map(|(name, _)| dir.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        return Err(Error::Exists(path));
    }
    for (name, contents) in files {
        let path = dir.join(name);
        let mut file = NamedTempFile::new_in(dir).map_err(Error::file(dir))?;
        file.write_all(contents.as_bytes())
            .and_then(|()| file.as_file().sync_all())
            .map_err(Error::file(&path))?;
        file.persist_noclobber(&path).map_err(|failure| match failure.error.kind() {
            ErrorKind::AlreadyExists => Error::Exists(path.clone()),
            _ => Error::file(&path)(failure.error),
        })?;
    }
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(Error::file(dir))
}

/// Returns the first certificate and the rest.
pub(crate) fn certificates(
    what: &str,
    pem: &str,
) -> Result<(CertificateDer<'static>, Vec<CertificateDer<'static>>), Error> {
    let blocks = pem::parse_many(pem).map_err(|problem| Error::invalid(what, problem))?;
    let mut found = blocks
        .into_iter()
        .filter(|block| block.tag() == "CERTIFICATE")
        .map(|block| block.into_contents().into());
    let first = found.next().ok_or_else(|| Error::invalid(what, "no PEM certificate found"))?;
    Ok((first, found.collect()))
}
