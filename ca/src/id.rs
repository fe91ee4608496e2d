//! SPIFFE IDs, by the SPIFFE-ID standard.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const SCHEME: &str = "spiffe://";
const MAX_LEN: usize = 2048;
/// No pod can be given this path, whatever its namespace and service account are called.
const CONTROLLER_PATH: &str = "/causeway/control";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum InvalidId {
    #[error("a SPIFFE ID starts with spiffe:// and has at most 2048 bytes")]
    Form,
    #[error("a trust domain has 1 to 255 lower-case letters, digits, '.', '-' and '_', such as corp.example")]
    TrustDomain,
    #[error("a SPIFFE ID's path has segments of letters, digits, '.', '-' and '_', none empty, '.' or '..'")]
    Path,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TrustDomain(String);

impl TrustDomain {
    /// The ID that signing certificates carry.
    pub fn id(&self) -> SpiffeId {
        SpiffeId { trust_domain: self.clone(), path: String::new() }
    }

    pub fn controller(&self) -> SpiffeId {
        SpiffeId { trust_domain: self.clone(), path: CONTROLLER_PATH.into() }
    }

    pub fn workload(&self, namespace: &str, account: &str) -> Result<SpiffeId, InvalidId> {
        let id: SpiffeId = format!("{SCHEME}{self}/ns/{namespace}/sa/{account}").parse()?;
        if id.workload() == Some((namespace, account)) { Ok(id) } else { Err(InvalidId::Path) }
    }
}

impl FromStr for TrustDomain {
    type Err = InvalidId;
    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_');
        if (1..=255).contains(&text.len()) && text.bytes().all(allowed) {
            Ok(Self(text.into()))
        } else {
            Err(InvalidId::TrustDomain)
        }
    }
}

impl TryFrom<String> for TrustDomain {
    type Error = InvalidId;
    fn try_from(text: String) -> Result<Self, InvalidId> {
        text.parse()
    }
}

impl fmt::Display for TrustDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SpiffeId {
    trust_domain: TrustDomain,
    path: String,
}

impl SpiffeId {
    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    pub fn has_path(&self) -> bool {
        !self.path.is_empty()
    }

    pub fn is_controller(&self) -> bool {
        self.path == CONTROLLER_PATH
    }

    /// The namespace and service account, if this is a pod's ID.
    pub fn workload(&self) -> Option<(&str, &str)> {
        let (namespace, rest) = self.path.strip_prefix("/ns/")?.split_once('/')?;
        rest.strip_prefix("sa/").filter(|account| !account.contains('/')).map(|account| (namespace, account))
    }
}

impl FromStr for SpiffeId {
    type Err = InvalidId;
    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let rest = text.strip_prefix(SCHEME).filter(|_| text.len() <= MAX_LEN).ok_or(InvalidId::Form)?;
        let (trust_domain, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let trust_domain = trust_domain.parse()?;
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_');
        let valid = |segment: &str| !matches!(segment, "" | "." | "..") && segment.bytes().all(allowed);
        if path.split('/').skip(1).all(valid) {
            Ok(Self { trust_domain, path: path.into() })
        } else {
            Err(InvalidId::Path)
        }
    }
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}{}", self.trust_domain, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_follow_the_standard() {
        for good in [
            "spiffe://a",
            "spiffe://corp.example/ns/shop/sa/web",
            "spiffe://1.2.3.4/A_b-c/...",
            "spiffe://a_b/.x",
        ] {
            assert_eq!(good.parse::<SpiffeId>().unwrap().to_string(), good);
        }
        let long = format!("spiffe://a/{}", "x".repeat(2038));
        let refusals = [
            (InvalidId::Form, vec!["", "https://a/b", "spiffe:/a", &long]),
            (
                InvalidId::TrustDomain,
                vec!["spiffe://", "spiffe:///a", "spiffe://A/b", "spiffe://a:1/b", "spiffe://u@a/b"],
            ),
            (
                InvalidId::Path,
                vec![
                    "spiffe://a/",
                    "spiffe://a//b",
                    "spiffe://a/..",
                    "spiffe://a/b?c",
                    "spiffe://a/b#c",
                    "spiffe://a/%41",
                ],
            ),
        ];
        for (error, texts) in refusals {
            texts.iter().for_each(|text| assert_eq!(text.parse::<SpiffeId>(), Err(error), "{text}"));
        }
    }

    #[test]
    fn a_workload_id_has_exactly_a_namespace_and_an_account() {
        let domain: TrustDomain = "corp.example".parse().unwrap();
        assert_eq!(domain.workload("shop", "web").unwrap().workload(), Some(("shop", "web")));
        assert_eq!(domain.workload("shop/sa/admin/ns/x", "web"), Err(InvalidId::Path));
        assert_eq!(domain.controller().workload(), None);
    }
}
