//! The CA folder: the offline root, and a record of each intermediate it has signed.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{Issuer, KeyPair};
use serde::{Deserialize, Serialize};

use crate::profile::{self, Fields};
use crate::{ClusterSecret, Error, TrustDomain, files};

const FORMAT: u32 = 1;
const INDEX: &str = "ca.json";
const CERTIFICATE: &str = "root.crt";
const KEY: &str = "root.key";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    format: u32,
    trust_domain: TrustDomain,
}

pub struct RootCa {
    dir: PathBuf,
    trust_domain: TrustDomain,
    certificate: String,
    signer: Signer,
}

impl RootCa {
    pub fn init(
        dir: &Path,
        trust_domain: &TrustDomain,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let key = KeyPair::generate()?;
        let certificate = profile::root(trust_domain, now, expiry(now, lifetime)?)?.self_signed(&key)?;
        let index =
            serde_json::to_string_pretty(&Index { format: FORMAT, trust_domain: trust_domain.clone() })
                .map_err(|problem| Error::invalid(INDEX, problem))?;
        files::create(
            dir,
            &[(KEY, &key.serialize_pem()), (CERTIFICATE, &certificate.pem()), (INDEX, &(index + "\n"))],
        )?;
        Self::open(dir)
    }

    pub fn open(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(INDEX);
        if !path.try_exists().map_err(Error::file(&path))? {
            return Err(Error::NoCa(dir.into()));
        }
        let index: Index = serde_json::from_str(files::read(&path)?.trim_start_matches('\u{feff}'))
            .map_err(|problem| Error::invalid(path.display(), problem))?;
        if index.format != FORMAT {
            return Err(Error::invalid(
                path.display(),
                format!("format {} needs a newer Causeway", index.format),
            ));
        }
        let certificate = files::read(&dir.join(CERTIFICATE))?;
        let signer = Signer::load((CERTIFICATE, &certificate), (KEY, &files::read(&dir.join(KEY))?))?;
        Ok(Self { dir: dir.into(), trust_domain: index.trust_domain, certificate, signer })
    }

    pub fn expires(&self) -> SystemTime {
        self.signer.expires
    }

    /// Makes a new intermediate for `cluster`. The folder keeps its certificate but not its key.
    pub fn issue(&self, cluster: &str, now: SystemTime, lifetime: Duration) -> Result<ClusterSecret, Error> {
        if cluster.is_empty() || !cluster.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(Error::invalid(format!("cluster name {cluster:?}"), "use letters, digits and '-'"));
        }
        let key = KeyPair::generate()?;
        let params =
            profile::intermediate(&self.trust_domain, cluster, now, self.signer.cap("root", now, lifetime)?)?;
        let certificate = params.signed_by(&key, &self.signer.issuer)?.pem();
        let serial: String = params
            .serial_number
            .iter()
            .flat_map(|serial| serial.to_bytes())
            .map(|byte| format!("{byte:02x}"))
            .collect();
        files::create(&self.dir.join("issued").join(cluster), &[(&format!("{serial}.crt"), &certificate)])?;
        Ok(ClusterSecret { certificate, key: key.serialize_pem(), roots: self.certificate.clone() })
    }
}

/// A CA certificate and the key that goes with it.
pub(crate) struct Signer {
    pub(crate) issuer: Issuer<'static, KeyPair>,
    pub(crate) der: rustls::pki_types::CertificateDer<'static>,
    expires: SystemTime,
}

impl Signer {
    /// Each argument is a name, for errors, and PEM text.
    pub(crate) fn load(
        (name, certificate): (&str, &str),
        (key_name, key): (&str, &str),
    ) -> Result<Self, Error> {
        let (der, _) = files::certificates(name, certificate)?;
        let key = KeyPair::from_pem(key)
            .map_err(|_| Error::invalid(key_name, "not a PKCS#8 private key in PEM form"))?;
        let fields = Fields::parse(&der).map_err(|problem| Error::invalid(name, problem))?;
        if fields.public_key() != key.public_key_raw() {
            return Err(Error::invalid(key_name, format!("not the key of {name}")));
        }
        let expires = fields.expires();
        let issuer = Issuer::from_ca_cert_der(&der, key).map_err(|problem| Error::invalid(name, problem))?;
        Ok(Self { issuer, der, expires })
    }

    /// When a certificate signed now expires: never later than its signer.
    pub(crate) fn cap(
        &self,
        role: &'static str,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<SystemTime, Error> {
        if now >= self.expires {
            Err(Error::Expired(role))
        } else {
            Ok(expiry(now, lifetime)?.min(self.expires))
        }
    }
}

fn expiry(now: SystemTime, lifetime: Duration) -> Result<SystemTime, Error> {
    let sensible = Duration::from_secs(1)..=Duration::from_secs(100 * 366 * 86_400);
    if sensible.contains(&lifetime) {
        Ok(now + lifetime)
    } else {
        Err(Error::invalid("lifetime", "use between 1s and 100y"))
    }
}
