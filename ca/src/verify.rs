//! Checking a chain: RFC 5280 by webpki, then the X.509-SVID rules, then Causeway's own.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::profile::Fields;
use crate::secret::{REVOKED, ROOTS};
use crate::{Error, InvalidId, Revoked, Serial, SpiffeId, files, signatures};

/// What a verified chain says about its holder.
#[derive(Debug, Clone, PartialEq)]
pub struct Verified {
    pub id: SpiffeId,
    /// From the intermediate that really signed the leaf.
    pub cluster: String,
    /// Controllers have none.
    pub node: Option<String>,
    /// When the first certificate of the chain expires.
    pub expires: SystemTime,
    pub lineage: Arc<Lineage>,
}

#[derive(Debug, PartialEq)]
pub struct Lineage {
    /// Its key's fingerprint.
    pub root: Arc<str>,
    pub root_expires: SystemTime,
    pub issuer: Serial,
    pub issuer_expires: SystemTime,
    pub serial: Serial,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the certificate does not come from a trusted root")]
    UnknownRoot,
    #[error("the certificate has expired")]
    Expired,
    #[error("the certificate with serial number {0} is revoked")]
    Revoked(Serial),
    #[error("the certificate is not valid yet; check the clocks")]
    NotYetValid,
    #[error("the certificate chain is invalid: {0}")]
    Chain(webpki::Error),
    #[error("the certificate is unusable: {0}")]
    Profile(&'static str),
    #[error("the certificate is unusable: {0}")]
    Id(#[from] InvalidId),
    #[error("the certificate is for {} in cluster {:?}, which is not who was expected", .0.id, .0.cluster)]
    Unexpected(Box<Verified>),
}

impl From<webpki::Error> for Rejection {
    fn from(error: webpki::Error) -> Self {
        match error {
            // Roots share a subject, so another root's chain shows as a bad signature.
            webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => Self::UnknownRoot,
            webpki::Error::CertExpired { .. } => Self::Expired,
            webpki::Error::CertNotValidYet { .. } => Self::NotYetValid,
            other => Self::Chain(other),
        }
    }
}

/// The roots that a cluster trusts, and what it refuses though they vouch for it.
#[derive(Debug, Clone)]
pub struct Roots {
    roots: Arc<[Root]>,
    revoked: Arc<Revoked>,
}

#[derive(Debug)]
struct Root {
    anchor: TrustAnchor<'static>,
    fingerprint: Arc<str>,
    expires: SystemTime,
}

impl Roots {
    /// From a Secret's texts.
    pub fn new(pem: &str, revoked: &str) -> Result<Self, Error> {
        Ok(Self { revoked: Arc::new(Revoked::parse(REVOKED, revoked)?), ..Self::from_pem(ROOTS, pem)? })
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_pem(&path.display().to_string(), &files::read(path)?)
    }

    pub(crate) fn from_pem(name: &str, pem: &str) -> Result<Self, Error> {
        let (first, rest) = files::certificates(name, pem)?;
        let root = |der| {
            let (anchor, fields) = (webpki::anchor_from_trusted_cert(der)?.to_owned(), Fields::parse(der)?);
            Ok(Root {
                anchor,
                fingerprint: files::fingerprint(fields.public_key().raw).into(),
                expires: fields.expires(),
            })
        };
        let roots = std::iter::once(&first).chain(&rest).map(root).collect::<Result<_, Rejection>>();
        Ok(Self { roots: roots.map_err(|problem| Error::invalid(name, problem))?, revoked: Arc::default() })
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = &str> {
        self.roots.iter().map(|root| &*root.fingerprint)
    }

    /// For a chain that was verified earlier, perhaps under other roots.
    pub fn recheck(&self, lineage: &Lineage) -> Result<(), Rejection> {
        match [&lineage.issuer, &lineage.serial].into_iter().find(|serial| self.revoked.0.contains(serial)) {
            Some(serial) => Err(Rejection::Revoked(serial.clone())),
            None if self.fingerprints().any(|root| *root == *lineage.root) => Ok(()),
            None => Err(Rejection::UnknownRoot),
        }
    }

    /// `offered` is whatever else the holder sent. It only helps to find a path, and is never read for names.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        offered: &[CertificateDer<'_>],
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        // webpki does not look at a root's dates.
        let current = self.roots.iter().filter(|root| root.expires > now);
        let anchors: Vec<_> = current.clone().map(|root| root.anchor.clone()).collect();
        let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let end_entity = EndEntityCert::try_from(leaf)?;
        // An SVID that has extended key usage has both kinds, so one check serves clients and servers.
        let path = end_entity.verify_for_usage(
            signatures::algorithms(),
            &anchors,
            offered,
            time,
            KeyUsage::server_auth(),
            None,
            None,
        )?;

        // With a longer path allowed, a cluster could make itself a sub-CA in another cluster's name.
        let [issuer] = &path.intermediate_certificates().map(|issuer| issuer.der()).collect::<Vec<_>>()[..]
        else {
            return Err(Rejection::Profile("exactly one cluster CA must stand between it and the root"));
        };
        let (leaf, issuer) = (Fields::parse(leaf)?, Fields::parse(issuer)?);
        let id = leaf.id()?;
        if !leaf.has_leaf_usage() || !issuer.may_sign_certificates() {
            return Err(Rejection::Profile("its key usage breaks the X.509-SVID rules"));
        }
        if !id.has_path() || id.trust_domain().id() != issuer.id()? {
            return Err(Rejection::Profile("its SPIFFE ID needs a path, in its cluster CA's trust domain"));
        }
        // A root may have been issued again, for longer, with the same key.
        let root = current.filter(|root| root.anchor == *path.anchor()).max_by_key(|root| root.expires);
        let root = root.ok_or(Rejection::UnknownRoot)?;
        let lineage = Arc::new(Lineage {
            root: root.fingerprint.clone(),
            root_expires: root.expires,
            issuer: issuer.serial(),
            issuer_expires: issuer.expires(),
            serial: leaf.serial(),
        });
        self.recheck(&lineage)?;
        Ok(Verified {
            id,
            lineage,
            cluster: issuer.cluster()?,
            node: leaf.node(),
            expires: leaf.expires().min(issuer.expires()).min(root.expires),
        })
    }
}
