//! Certificates' signatures, each checked once. Every chain from a cluster has the same intermediate, and a leaf is
//! met once for each tunnel. Only the arithmetic is spared: dates, roots and revocations are looked at every time.

use std::collections::HashSet;
use std::sync::{LazyLock, Mutex, PoisonError};

use ring::digest::{Context, SHA256};
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};

use crate::tls;

/// For each algorithm. When it is reached, all are forgotten.
const MOST_REMEMBERED: usize = 16_384;

#[derive(Debug)]
struct Remembering {
    algorithm: &'static dyn SignatureVerificationAlgorithm,
    good: Mutex<HashSet<[u8; 32]>>,
}

pub(crate) fn algorithms() -> &'static [&'static dyn SignatureVerificationAlgorithm] {
    static ALL: LazyLock<Vec<&dyn SignatureVerificationAlgorithm>> = LazyLock::new(|| {
        let plain = tls::provider().signature_verification_algorithms.all.iter().copied();
        plain
            .map(|algorithm| &*Box::leak(Box::new(Remembering { algorithm, good: Mutex::default() })) as _)
            .collect()
    });
    &ALL
}

impl SignatureVerificationAlgorithm for Remembering {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let mut hash = Context::new(&SHA256);
        for part in [key, message, signature] {
            hash.update(&part.len().to_be_bytes());
            hash.update(part);
        }
        let digest: [u8; 32] = hash.finish().as_ref().try_into().map_err(|_| InvalidSignature)?;
        let good = || self.good.lock().unwrap_or_else(PoisonError::into_inner);
        if !good().contains(&digest) {
            self.algorithm.verify_signature(key, message, signature)?;
            let mut good = good();
            if good.len() >= MOST_REMEMBERED {
                good.clear();
            }
            good.insert(digest);
        }
        Ok(())
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{KeyPair, PublicKeyData, SigningKey};

    use super::*;

    #[test]
    fn a_good_signature_vouches_for_no_other_key_or_message() {
        let [key, other] = [(); 2].map(|()| crate::profile::new_key().unwrap());
        let signature = key.sign(b"message").unwrap();
        let passes = |key: &KeyPair, message: &[u8], signature: &[u8]| {
            algorithms().iter().any(|each| each.verify_signature(key.der_bytes(), message, signature).is_ok())
        };
        for _ in 0..2 {
            assert!(passes(&key, b"message", &signature));
            assert!(!passes(&other, b"message", &signature));
            assert!(!passes(&key, b"massage", &signature));
            assert!(!passes(&key, b"messag", &[b"e", &signature[..]].concat()));
        }
    }
}
