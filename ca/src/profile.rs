//! What goes into each kind of certificate, by the X.509-SVID standard, and how to read it back.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose, SanType,
};
use x509_parser::prelude::{FromDer, GeneralName, SubjectPublicKeyInfo, X509Certificate};

use crate::{Error, Rejection, Serial, SpiffeId, TrustDomain};

/// Certificates start this early, for nodes whose clocks are behind.
const BACKDATE: Duration = Duration::from_secs(10 * 60);
/// The node's name goes in `dnQualifier`: it has no length limit, and no client mistakes it for a host name.
const NODE_ATTRIBUTE: [u64; 4] = [2, 5, 4, 46];

/// Named, because rcgen's own choice is P-384, which makes a handshake several times slower.
pub(crate) fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub(crate) fn root(
    trust_domain: &TrustDomain,
    now: SystemTime,
    expires: SystemTime,
) -> Result<CertificateParams, Error> {
    let mut params = signer(trust_domain, BasicConstraints::Constrained(1), now, expires)?;
    params.distinguished_name.push(DnType::CommonName, "Causeway root CA");
    Ok(params)
}

pub(crate) fn intermediate(
    trust_domain: &TrustDomain,
    cluster: &str,
    now: SystemTime,
    expires: SystemTime,
) -> Result<CertificateParams, Error> {
    if cluster.is_empty() || !cluster.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(Error::invalid(format!("cluster name {cluster:?}"), "use letters, digits and '-'"));
    }
    let mut params = signer(trust_domain, BasicConstraints::Constrained(0), now, expires)?;
    params.distinguished_name.push(DnType::OrganizationalUnitName, cluster);
    params.distinguished_name.push(DnType::CommonName, "Causeway cluster CA");
    Ok(params)
}

pub(crate) fn leaf(
    id: &SpiffeId,
    node: Option<&str>,
    now: SystemTime,
    expires: SystemTime,
) -> Result<CertificateParams, Error> {
    let mut params = common(id, now, expires)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    if let Some(node) = node {
        let value = rcgen::DnValue::PrintableString(node.try_into()?);
        params.distinguished_name.push(DnType::CustomDnType(NODE_ATTRIBUTE.into()), value);
    }
    Ok(params)
}

fn signer(
    trust_domain: &TrustDomain,
    constraints: BasicConstraints,
    now: SystemTime,
    expires: SystemTime,
) -> Result<CertificateParams, Error> {
    let mut params = common(&trust_domain.id(), now, expires)?;
    params.is_ca = IsCa::Ca(constraints);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn common(id: &SpiffeId, now: SystemTime, expires: SystemTime) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::default();
    params.not_before = (now - BACKDATE).into();
    params.not_after = expires.into();
    params.serial_number = Some(random_serial()?.to_vec().into());
    params.subject_alt_names = vec![SanType::URI(id.to_string().try_into()?)];
    params.use_authority_key_identifier_extension = true;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Causeway");
    Ok(params)
}

fn random_serial() -> Result<[u8; 16], Error> {
    let random =
        ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(|_| rcgen::Error::RingUnspecified)?;
    Ok(random.expose())
}

/// A parsed certificate. Nothing read from it is trustworthy until its chain has been verified.
pub(crate) struct Fields<'a>(X509Certificate<'a>);

impl<'a> Fields<'a> {
    pub(crate) fn parse(der: &'a [u8]) -> Result<Self, Rejection> {
        X509Certificate::from_der(der)
            .map(|(_, parsed)| Self(parsed))
            .map_err(|_| Rejection::Profile("it is not valid X.509"))
    }

    pub(crate) fn id(&self) -> Result<SpiffeId, Rejection> {
        let names =
            self.0.subject_alternative_name().ok().flatten().map(|extension| &extension.value.general_names);
        let uris = names.into_iter().flatten().filter_map(|name| match name {
            GeneralName::URI(uri) => Some(*uri),
            _ => None,
        });
        Ok(only(uris).ok_or(Rejection::Profile("it must have exactly one URI name, a SPIFFE ID"))?.parse()?)
    }

    pub(crate) fn cluster(&self) -> Result<String, Rejection> {
        let unit = only(self.0.subject().iter_organizational_unit()).and_then(|unit| unit.as_str().ok());
        unit.map(str::to_owned)
            .ok_or(Rejection::Profile("the cluster CA must name its cluster as its only OU"))
    }

    pub(crate) fn node(&self) -> Option<String> {
        let is_node =
            |oid: &x509_parser::der_parser::Oid<'_>| oid.iter().is_some_and(|arcs| arcs.eq(NODE_ATTRIBUTE));
        let attribute =
            only(self.0.subject().iter_attributes().filter(|attribute| is_node(attribute.attr_type())))?;
        attribute.as_str().ok().map(str::to_owned)
    }

    pub(crate) fn expires(&self) -> SystemTime {
        self.0.validity().not_after.to_datetime().into()
    }

    pub(crate) fn serial(&self) -> Serial {
        Serial::from_bytes(self.0.raw_serial())
    }

    pub(crate) fn public_key(&self) -> &SubjectPublicKeyInfo<'_> {
        self.0.public_key()
    }

    pub(crate) fn may_sign_certificates(&self) -> bool {
        self.0.key_usage().ok().flatten().is_some_and(|usage| usage.value.key_cert_sign())
    }

    pub(crate) fn has_leaf_usage(&self) -> bool {
        let usage = self.0.key_usage().ok().flatten().map(|extension| extension.value);
        !self.0.is_ca()
            && usage
                .is_some_and(|usage| usage.digital_signature() && !usage.key_cert_sign() && !usage.crl_sign())
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
