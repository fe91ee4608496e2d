//! Checking a chain: RFC 5280 by webpki, then the X.509-SVID rules, then Causeway's own.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::profile::Fields;
use crate::{Error, InvalidId, SpiffeId, files, tls};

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
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("the certificate does not come from a trusted root")]
    UnknownRoot,
    #[error("the certificate has expired")]
    Expired,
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

/// The roots that a cluster trusts.
#[derive(Debug, Clone)]
pub struct Roots(Arc<[(TrustAnchor<'static>, SystemTime)]>);

impl Roots {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_pem(&path.display().to_string(), &files::read(path)?)
    }

    pub(crate) fn from_pem(name: &str, pem: &str) -> Result<Self, Error> {
        let (first, rest) = files::certificates(name, pem)?;
        let anchor =
            |der| Ok((webpki::anchor_from_trusted_cert(der)?.to_owned(), Fields::parse(der)?.expires()));
        let anchors = std::iter::once(&first).chain(&rest).map(anchor).collect::<Result<_, Rejection>>();
        anchors.map(Self).map_err(|problem| Error::invalid(name, problem))
    }

    /// `offered` is whatever else the holder sent. It only helps to find a path, and is never read for names.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        offered: &[CertificateDer<'_>],
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        // webpki does not look at a root's dates.
        let anchors: Vec<_> =
            self.0.iter().filter(|(_, expires)| *expires > now).map(|(anchor, _)| anchor.clone()).collect();
        let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let algorithms = tls::provider().signature_verification_algorithms.all;
        let end_entity = EndEntityCert::try_from(leaf)?;
        // An SVID that has extended key usage has both kinds, so one check serves clients and servers.
        let path = end_entity.verify_for_usage(
            algorithms,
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
        Ok(Verified {
            id,
            cluster: issuer.cluster()?,
            node: leaf.node(),
            expires: leaf.expires().min(issuer.expires()),
        })
    }
}
