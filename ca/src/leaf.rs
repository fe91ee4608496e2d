//! A leaf certificate and its key, which is made on the node that uses it and never leaves its memory.

use std::sync::Arc;
use std::time::SystemTime;

use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;

use crate::{Error, Roots, Verified, files, tls};

/// A key that awaits its certificate.
pub struct PendingKey(KeyPair);

impl PendingKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(crate::profile::new_key()?))
    }

    pub fn from_pem(pem: &str) -> Result<Self, Error> {
        Ok(Self(KeyPair::from_pem(pem)?))
    }

    pub fn to_pem(&self) -> String {
        self.0.serialize_pem()
    }

    pub fn csr(&self) -> Result<String, Error> {
        Ok(CertificateParams::default().serialize_request(&self.0)?.pem()?)
    }

    /// Checks `chain` as a peer would, so that a bad answer never replaces a good certificate.
    pub fn complete(&self, chain: &str, roots: &Roots, now: SystemTime) -> Result<Svid, Error> {
        let (leaf, mut chain) = files::certificates("signed chain", chain)?;
        let holder = roots.verify(&leaf, &chain, now)?;
        chain.insert(0, leaf);
        let key = CertifiedKey::from_der(
            chain,
            PrivatePkcs8KeyDer::from(self.0.serialize_der()).into(),
            tls::provider(),
        )
        .map_err(|problem| Error::invalid("signed chain", problem))?;
        Ok(Svid { holder, key: Arc::new(key) })
    }
}

#[derive(Clone)]
pub struct Svid {
    pub holder: Verified,
    pub(crate) key: Arc<CertifiedKey>,
}
