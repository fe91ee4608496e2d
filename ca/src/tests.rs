use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, KeyUsagePurpose, SanType};
use rustls::NamedGroup;
use tempfile::TempDir;

use crate::signer::Signer;
use crate::tls::{self, Expect, Hello};
use crate::*;

const HOUR: Duration = Duration::from_secs(3600);

struct Pki {
    dir: TempDir,
    root: RootCa,
    now: SystemTime,
}

fn domain() -> TrustDomain {
    "corp.example".parse().unwrap()
}

fn web() -> SpiffeId {
    domain().workload("shop", "web").unwrap()
}

fn signer(secret: &ClusterSecret) -> Signer {
    Signer::load(("certificate", &secret.certificate), ("key", &secret.key)).unwrap()
}

impl Pki {
    fn new() -> Self {
        let (dir, now) = (TempDir::new().unwrap(), SystemTime::now());
        Self { root: RootCa::init(dir.path(), &domain(), now, 100 * HOUR).unwrap(), dir, now }
    }

    fn secret(&self, cluster: &str) -> ClusterSecret {
        self.root.issue(cluster, self.now, 10 * HOUR).unwrap()
    }

    fn roots(&self) -> Roots {
        Roots::read(&self.dir.path().join("root.crt")).unwrap()
    }

    fn svid(&self, cluster: &str, lifetime: Duration) -> Svid {
        let (ca, key) =
            (ClusterCa::new(&self.secret(cluster), self.now).unwrap(), PendingKey::generate().unwrap());
        let chain = ca.sign(&key.csr().unwrap(), &web(), Some("node-1"), self.now, lifetime).unwrap();
        key.complete(&chain, ca.roots(), self.now).unwrap()
    }

    /// Verifies a leaf that a real cluster CA signed after `change` had its way with it.
    fn verify_altered(&self, change: impl FnOnce(&mut CertificateParams)) -> Result<Verified, Rejection> {
        let signer = signer(&self.secret("east"));
        let mut params = profile::leaf(&web(), None, self.now, self.now + HOUR).unwrap();
        change(&mut params);
        let leaf = params.signed_by(&KeyPair::generate().unwrap(), &signer.issuer).unwrap();
        self.roots().verify(leaf.der(), &[signer.der], self.now)
    }
}

#[test]
fn a_leaf_names_its_holder_and_never_outlives_its_issuer() {
    let pki = Pki::new();
    let holder = pki.svid("east", 48 * HOUR).holder;
    assert_eq!((holder.id, holder.cluster.as_str(), holder.node.as_deref()), (web(), "east", Some("node-1")));
    assert!(holder.expires <= pki.now + 10 * HOUR && holder.expires > pki.now + 9 * HOUR);
}

#[test]
fn other_roots_and_other_times_are_refused() {
    let pki = Pki::new();
    let svid = pki.svid("east", HOUR);
    let verify = |roots: &Roots, at| roots.verify(&svid.key.cert[0], &svid.key.cert[1..], at).map(|_| ());
    assert_eq!(verify(&pki.roots(), pki.now - Duration::from_secs(300)), Ok(()));
    assert_eq!(verify(&pki.roots(), pki.now - HOUR), Err(Rejection::NotYetValid));
    assert_eq!(verify(&pki.roots(), pki.now + 2 * HOUR), Err(Rejection::Expired));
    assert_eq!(verify(&Pki::new().roots(), pki.now), Err(Rejection::UnknownRoot));
}

#[test]
fn the_cluster_comes_from_the_verified_path_not_from_a_decoy() {
    let pki = Pki::new();
    let svid = pki.svid("east", HOUR);
    let offered = [signer(&pki.secret("west")).der, svid.key.cert[1].clone()];
    assert_eq!(pki.roots().verify(&svid.key.cert[0], &offered, pki.now).unwrap().cluster, "east");
}

#[test]
fn a_cluster_cannot_make_a_ca_in_another_clusters_name() {
    let pki = Pki::new();
    let (east, key) = (signer(&pki.secret("east")), KeyPair::generate().unwrap());
    let params = profile::intermediate(&domain(), "west", pki.now, pki.now + HOUR).unwrap();
    let certificate = params.signed_by(&key, &east.issuer).unwrap();
    let leaf = profile::leaf(&web(), None, pki.now, pki.now + HOUR).unwrap();
    let leaf = leaf.signed_by(&KeyPair::generate().unwrap(), &rcgen::Issuer::new(params, key)).unwrap();
    assert!(pki.roots().verify(leaf.der(), &[certificate.der().clone(), east.der], pki.now).is_err());
}

#[test]
fn leaves_that_break_the_svid_rules_are_refused() {
    let pki = Pki::new();
    let uri = |text: &str| SanType::URI(text.try_into().unwrap());
    assert!(pki.verify_altered(|_| ()).is_ok());
    assert!(pki.verify_altered(|leaf| leaf.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)).is_err());
    assert!(pki.verify_altered(|leaf| leaf.key_usages.push(KeyUsagePurpose::KeyCertSign)).is_err());
    assert!(pki.verify_altered(|leaf| leaf.key_usages.push(KeyUsagePurpose::CrlSign)).is_err());
    assert!(pki.verify_altered(|leaf| leaf.key_usages.clear()).is_err());
    assert!(pki.verify_altered(|leaf| leaf.subject_alt_names.clear()).is_err());
    assert!(pki.verify_altered(|leaf| leaf.subject_alt_names.push(uri("spiffe://corp.example/b"))).is_err());
    for bad in ["spiffe://corp.example", "https://corp.example/a", "spiffe://other.example/a"] {
        assert!(pki.verify_altered(|leaf| leaf.subject_alt_names = vec![uri(bad)]).is_err(), "{bad}");
    }
}

#[test]
fn a_request_gets_none_of_the_names_it_asks_for() {
    let pki = Pki::new();
    let ca = ClusterCa::new(&pki.secret("east"), pki.now).unwrap();
    let mut greedy = CertificateParams::default();
    greedy.subject_alt_names = vec![SanType::URI(domain().controller().to_string().try_into().unwrap())];
    let csr = greedy.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let (leaf, rest) =
        files::certificates("chain", &ca.sign(&csr, &web(), None, pki.now, HOUR).unwrap()).unwrap();
    assert_eq!(pki.roots().verify(&leaf, &rest, pki.now).unwrap().id, web());
    assert!(ca.sign("junk", &web(), None, pki.now, HOUR).is_err());
}

#[test]
fn a_chain_for_another_key_is_not_taken_up() {
    let pki = Pki::new();
    let ca = ClusterCa::new(&pki.secret("east"), pki.now).unwrap();
    let chain =
        ca.sign(&PendingKey::generate().unwrap().csr().unwrap(), &web(), None, pki.now, HOUR).unwrap();
    assert!(PendingKey::generate().unwrap().complete(&chain, ca.roots(), pki.now).is_err());
}

#[test]
fn a_broken_secret_is_refused_with_its_cause() {
    let pki = Pki::new();
    let cause = |secret, now| ClusterCa::new(&secret, now).err().unwrap().to_string();
    let other = Pki::new().secret("east");
    assert_eq!(
        cause(ClusterSecret { key: other.key, ..pki.secret("east") }, pki.now),
        "tls.key: not the key of tls.crt"
    );
    assert!(
        cause(ClusterSecret { roots: other.roots, ..pki.secret("east") }, pki.now).contains("trusted root")
    );
    assert_eq!(
        cause(ClusterSecret { roots: String::new(), ..pki.secret("east") }, pki.now),
        "ca.crt: no PEM certificate found"
    );
    assert_eq!(cause(pki.secret("east"), pki.now + 11 * HOUR), "the cluster CA has expired");
}

#[test]
fn a_secret_saved_on_windows_still_loads() {
    let pki = Pki::new();
    let secret = pki.secret("east");
    let windows = |pem: &str| format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
    let saved = ClusterSecret {
        certificate: windows(&secret.certificate),
        key: windows(&secret.key),
        roots: windows(&secret.roots),
        revoked: windows("# stolen\n0A:1b \n\nserial=FF # too\n"),
    };
    assert_eq!(ClusterCa::new(&saved, pki.now).unwrap().cluster(), "east");
    assert_eq!(saved.revoked().unwrap().to_string(), "a1b\nff\n");
}

#[tokio::test]
async fn handshakes_are_mutual_and_post_quantum() {
    let pki = Pki::new();
    let (east, west) = (pki.svid("east", HOUR), pki.svid("west", HOUR));
    let handshake = async |own: Option<&Svid>, wanted: &'static str| {
        let (near, far) = tokio::io::duplex(1 << 16);
        let expect = |cluster: &'static str| Expect::new(&pki.roots(), move |peer| peer.cluster == cluster);
        let server = async { Hello::read(far).await?.accept(b"x", &west, expect("east")).await };
        tokio::join!(tls::connect(near, "server".into(), b"x", own, expect(wanted)), server)
    };

    let (client, server) = handshake(Some(&east), "west").await;
    let (stream, peer) = client.unwrap();
    assert_eq!((peer, server.unwrap().1), (west.holder.clone(), east.holder.clone()));
    assert_eq!(
        stream.get_ref().1.negotiated_key_exchange_group().unwrap().name(),
        NamedGroup::X25519MLKEM768
    );

    assert!(
        handshake(Some(&east), "north").await.0.unwrap_err().to_string().contains("not who was expected")
    );
    assert!(handshake(Some(&west), "west").await.1.is_err());
    assert!(handshake(None, "west").await.1.is_err());
}

#[test]
fn every_key_is_on_p256() {
    let pki = Pki::new();
    let root = std::fs::read_to_string(pki.dir.path().join("root.key")).unwrap();
    for key in [root, pki.secret("uksouth").key, PendingKey::generate().unwrap().to_pem()] {
        assert_eq!(KeyPair::from_pem(&key).unwrap().algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    }
}
