//! The CA folder: the offline root, and a record of each intermediate it has signed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::profile::{self, Fields};
use crate::rotation::{self, Rotation};
use crate::secret::REVOKED;
use crate::signer::{Signer, expiry};
use crate::{ClusterCa, ClusterSecret, Error, Revoked, Roots, Serial, TrustDomain, files};

const FORMAT: u32 = 1;
const INDEX: &str = "ca.json";
const CERTIFICATE: &str = "root.crt";
const KEY: &str = "root.key";
const ISSUED: &str = "issued";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    format: u32,
    trust_domain: TrustDomain,
}

/// A certificate and its key, in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Pair {
    pub fn root(trust_domain: &TrustDomain, now: SystemTime, lifetime: Duration) -> Result<Self, Error> {
        let key = profile::new_key()?;
        let certificate = profile::root(trust_domain, now, expiry(now, lifetime)?)?.self_signed(&key)?;
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem() })
    }

    fn signer(&self) -> Result<Signer, Error> {
        Signer::load((CERTIFICATE, &self.certificate), (KEY, &self.key))
    }

    pub fn fingerprint(&self) -> Result<String, Error> {
        Ok(Roots::from_pem(CERTIFICATE, &self.certificate)?.fingerprints().take(1).collect())
    }

    pub fn save_as_root(&self, dir: &Path) -> Result<(), Error> {
        files::replace(dir, &[(KEY, &self.key), (CERTIFICATE, &self.certificate)])
    }
}

pub struct RootCa {
    pub(crate) dir: PathBuf,
    pub(crate) trust_domain: TrustDomain,
    pub(crate) pair: Pair,
    expires: SystemTime,
    /// Opening it has completed a rotation that was cut short at its very end.
    pub just_rotated: bool,
}

impl RootCa {
    pub fn init(
        dir: &Path,
        trust_domain: &TrustDomain,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let Pair { certificate, key } = Pair::root(trust_domain, now, lifetime)?;
        let index = files::to_json(INDEX, &Index { format: FORMAT, trust_domain: trust_domain.clone() })?;
        files::create(dir, &[(KEY, &key), (CERTIFICATE, &certificate), (INDEX, &index)])?;
        Self::open(dir)
    }

    pub fn open(dir: &Path) -> Result<Self, Error> {
        let index: Index =
            files::read_json(&dir.join(INDEX), FORMAT)?.ok_or_else(|| Error::NoCa(dir.into()))?;
        let just_rotated = rotation::finish_installing(dir)?;
        let pair =
            Pair { certificate: files::read(&dir.join(CERTIFICATE))?, key: files::read(&dir.join(KEY))? };
        Ok(Self {
            dir: dir.into(),
            trust_domain: index.trust_domain,
            expires: pair.signer()?.expires,
            pair,
            just_rotated,
        })
    }

    /// Keeps other commands from changing the folder until it is dropped.
    pub fn lock(dir: &Path) -> Result<File, Error> {
        let folder = File::open(dir).map_err(|_| Error::NoCa(dir.into()))?;
        match folder.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                Err(Error::invalid(dir.display(), "another command is using it"))
            }
            other => other.map(|()| folder).map_err(|error| Error::file(dir)(error.into())),
        }
    }

    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    /// Whether the Secret holds an intermediate of this root's, expired or not, and its key. Only then can the
    /// cluster's name in it be believed.
    pub fn has_issued(&self, secret: &ClusterSecret) -> Result<(), Error> {
        let own =
            ClusterSecret { roots: self.pair.certificate.clone(), revoked: String::new(), ..secret.clone() };
        let last_moment = secret.intermediate()?.expires.min(self.expires) - Duration::from_secs(1);
        ClusterCa::new(&own, last_moment).map(drop)
    }

    /// Makes a new intermediate for `cluster`. The folder keeps its certificate but not its key.
    pub fn issue(&self, cluster: &str, now: SystemTime, lifetime: Duration) -> Result<ClusterSecret, Error> {
        if Rotation::resume(self)?.is_some() {
            return Err(Error::invalid(
                self.dir.display(),
                "a rotation is under way; first finish it, or abort it",
            ));
        }
        let Pair { certificate, key } = self.issue_under(&self.pair, cluster, now, lifetime)?;
        Ok(ClusterSecret {
            certificate,
            key,
            roots: self.pair.certificate.clone(),
            revoked: self.revoked()?.to_string(),
        })
    }

    pub(crate) fn issue_under(
        &self,
        root: &Pair,
        cluster: &str,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Pair, Error> {
        let (key, signer) = (profile::new_key()?, root.signer()?);
        let params =
            profile::intermediate(&self.trust_domain, cluster, now, signer.cap("root", now, lifetime)?)?;
        let certificate = params.signed_by(&key, &signer.issuer)?;
        let name = format!("{}.crt", Fields::parse(certificate.der())?.serial());
        files::create(&self.dir.join(ISSUED).join(cluster), &[(&name, &certificate.pem())])?;
        Ok(Pair { certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// The serial numbers of each cluster's intermediates that are not revoked.
    pub fn members(&self) -> Result<BTreeMap<String, Vec<Serial>>, Error> {
        let (mut members, revoked) = (BTreeMap::<_, Vec<_>>::new(), self.revoked()?);
        for folder in files::list(&self.dir.join(ISSUED))?.iter().filter(|path| path.is_dir()) {
            for path in
                files::list(folder)?.iter().filter(|path| path.extension().is_some_and(|end| end == "crt"))
            {
                let (der, _) = files::certificates(&path.display().to_string(), &files::read(path)?)?;
                let fields = Fields::parse(&der)?;
                if !revoked.0.contains(&fields.serial()) {
                    members.entry(fields.cluster()?).or_default().push(fields.serial());
                }
            }
        }
        Ok(members)
    }

    pub fn has_issued_for(&self, cluster: &str) -> bool {
        self.dir.join(ISSUED).join(cluster).is_dir()
    }

    pub fn revoked(&self) -> Result<Revoked, Error> {
        let path = self.dir.join(REVOKED);
        Revoked::parse(&path.display().to_string(), &files::read_if_present(&path)?.unwrap_or_default())
    }

    /// Every Secret issued from now on carries the list.
    pub fn record_revoked(&self, revoked: &Revoked) -> Result<(), Error> {
        files::replace(&self.dir, &[(REVOKED, &revoked.to_string())])
    }
}

/// For a root that is kept elsewhere: writes a new key, and a request for the cluster's intermediate.
pub fn request_intermediate(dir: &Path, trust_domain: &TrustDomain, cluster: &str) -> Result<(), Error> {
    let (key, now) = (profile::new_key()?, SystemTime::now());
    let mut params = profile::intermediate(trust_domain, cluster, now, now)?;
    (params.serial_number, params.use_authority_key_identifier_extension) = (None, false);
    files::create(
        dir,
        &[(crate::secret::KEY, &key.serialize_pem()), ("tls.csr", &params.serialize_request(&key)?.pem()?)],
    )
}
