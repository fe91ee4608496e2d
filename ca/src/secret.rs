//! What one cluster is given: a `kubernetes.io/tls` Secret, as cert-manager would write it.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Error, files};

pub(crate) const CERTIFICATE: &str = "tls.crt";
pub(crate) const KEY: &str = "tls.key";
pub(crate) const ROOTS: &str = "ca.crt";

/// All in PEM.
pub struct ClusterSecret {
    pub certificate: String,
    pub key: String,
    pub roots: String,
}

impl ClusterSecret {
    /// Reads the Secret as Kubernetes mounts it.
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let read = |name| files::read(&dir.join(name));
        Ok(Self { certificate: read(CERTIFICATE)?, key: read(KEY)?, roots: read(ROOTS)? })
    }

    pub fn write(&self, dir: &Path) -> Result<(), Error> {
        files::create(dir, &self.entries())
    }

    pub fn manifest(&self) -> String {
        let head =
            "apiVersion: v1\nkind: Secret\nmetadata:\n  name: causeway-ca\ntype: kubernetes.io/tls\ndata:\n";
        self.entries()
            .iter()
            .fold(head.into(), |text, (name, pem)| text + &format!("  {name}: {}\n", STANDARD.encode(pem)))
    }

    fn entries(&self) -> [(&str, &str); 3] {
        [(ROOTS, &self.roots), (CERTIFICATE, &self.certificate), (KEY, &self.key)]
    }
}
