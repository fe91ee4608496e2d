//! Names, checked once on the way in so that they are safe in certificates, headers, paths and logs.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use arcstr::ArcStr;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {role}: use {rule}")]
pub struct InvalidName {
    text: String,
    role: &'static str,
    rule: &'static str,
}

struct Syntax {
    max_len: usize,
    inner: fn(u8) -> bool,
    rule: &'static str,
}

const LABEL: Syntax = Syntax {
    max_len: 63,
    inner: |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'),
    rule: "up to 63 lower-case letters, digits and '-', starting and ending with a letter or digit",
};
const SUBDOMAIN: Syntax = Syntax {
    max_len: 253,
    inner: |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'),
    rule: "up to 253 lower-case letters, digits, '-' and '.', starting and ending with a letter or digit",
};
const UID: Syntax = Syntax {
    max_len: 320,
    inner: |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_'),
    rule: "letters, digits, '-', '_' and '.', starting and ending with a letter or digit",
};

impl Syntax {
    // So that `inner` is no call, for each byte of a model's million names.
    #[inline(always)]
    fn check<'a>(&self, text: &'a str, role: &'static str) -> Result<&'a str, InvalidName> {
        let edge = |c: char| c.is_ascii_alphanumeric();
        if text.len() <= self.max_len
            && text.starts_with(edge)
            && text.ends_with(edge)
            && text.bytes().all(self.inner)
        {
            return Ok(text);
        }
        Err(InvalidName { text: text.chars().take(self.max_len + 1).collect(), role, rule: self.rule })
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $role:literal, $syntax:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(ArcStr);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = InvalidName;
            fn from_str(text: &str) -> Result<Self, InvalidName> {
                $syntax.check(text, $role).map(|text| Self(text.into()))
            }
        }

        impl TryFrom<String> for $type {
            type Error = InvalidName;
            fn try_from(text: String) -> Result<Self, InvalidName> {
                $syntax.check(&text, $role).map(|text| Self(crate::compact::text(text)))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name!(ClusterName, "cluster name", LABEL);
name!(Namespace, "namespace", LABEL);
name!(
    /// The name of any Kubernetes object.
    Name,
    "name",
    SUBDOMAIN
);
name!(NodeName, "node name", SUBDOMAIN);
name!(
    /// What identifies a pod. Its IP does not: clusters share ranges, and addresses are reused.
    PodUid,
    "pod UID",
    UID
);

impl From<Name> for NodeName {
    fn from(name: Name) -> Self {
        Self(name.0)
    }
}

impl From<NodeName> for Name {
    fn from(name: NodeName) -> Self {
        Self(name.0)
    }
}

impl From<Namespace> for Name {
    fn from(namespace: Namespace) -> Self {
        Self(namespace.0)
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self("default".into())
    }
}

impl Name {
    /// The service account of a pod that names none.
    pub fn default_account() -> Self {
        Self("default".into())
    }
}

impl PodUid {
    /// Stands in for the UID that a hand-written manifest leaves out.
    pub fn from_name(namespace: &Namespace, name: &Name) -> Self {
        Self(format!("{name}.{namespace}").into())
    }
}

/// What a workload's SPIFFE ID says about it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub namespace: Namespace,
    pub account: Name,
}

impl Identity {
    pub fn new(namespace: &str, account: &str) -> Result<Self, InvalidName> {
        Ok(Self { namespace: namespace.parse()?, account: account.parse()? })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.account)
    }
}

/// A Service. The same name means the same service in every cluster.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ServiceName {
    pub namespace: Namespace,
    pub name: Name,
}

impl FromStr for ServiceName {
    type Err = InvalidName;
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let (namespace, name) = text.split_once('/').unwrap_or((text, ""));
        Ok(Self { namespace: namespace.parse()?, name: name.parse()? })
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The same in every build, so it may be stored. It is FNV-1a, mixed so that all its bits are good.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3)
    });
    (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Spreads values evenly, with the same result in every process of one build.
pub fn spread(value: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_could_break_out_of_a_path_or_header_is_refused() {
        for bad in ["", "a/b", "..", "a b", "a\r\nb", "-a", "a-", "Shop", "é", &"a".repeat(254)] {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
        assert!("a.b".parse::<Name>().is_ok());
        assert!("a.b".parse::<Namespace>().is_err());
        assert!(serde_json::from_str::<PodUid>(r#""a:80""#).is_err());
    }

    #[test]
    fn a_service_name_needs_both_parts() {
        assert_eq!("shop/cart".parse::<ServiceName>().unwrap().to_string(), "shop/cart");
        assert!("cart".parse::<ServiceName>().is_err());
        assert!("shop/cart/x".parse::<ServiceName>().is_err());
    }
}
