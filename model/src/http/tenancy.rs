//! Requests to a Service with `tenantRouting`: where the caller's node sends each, and which the destination's
//! node lets through.

use std::time::{Duration, SystemTime};

use http::header::{COOKIE, SET_COOKIE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde::{Deserialize, Serialize};

use super::grpc;
use crate::tenants::Tenant;
use crate::{ClusterName, Mesh, Namespace};

/// From the caller's node, the epoch that it knows. To the application, the one that the write belongs to.
pub const EPOCH: HeaderName = HeaderName::from_static("causeway-epoch");
/// A header and a cookie.
pub const TOKEN: HeaderName = HeaderName::from_static("causeway-wrote");
/// How far ahead of a reader's clock a token may be.
const SKEW: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TenantRouting {
    /// In lower case.
    pub header: String,
    pub read_your_writes: Duration,
    /// Each is `service/method`, where the method may be `*`.
    pub grpc_reads: Vec<String>,
}

/// A request that only one cluster may answer.
#[derive(Debug, PartialEq)]
pub struct Bound {
    pub cluster: ClusterName,
    /// For a write, its tenant's digest and epoch.
    write: Option<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unrouted {
    Ambiguous,
    Nameless,
    NoHome,
    Moving,
}

/// Where and when a client last wrote.
struct Token {
    at: SystemTime,
    tenant: u64,
    epoch: u64,
    cluster: ClusterName,
}

impl TenantRouting {
    fn is_write(&self, request: &Parts) -> bool {
        let is_listed = |read: &String| {
            let called = request.uri.path().strip_prefix('/').unwrap_or_default();
            let any_method = read.strip_suffix('*').and_then(|service| called.strip_prefix(service));
            read == called
                || any_method.is_some_and(|method| {
                    method.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
                })
        };
        match grpc::is_grpc(&request.headers) {
            true => !self.grpc_reads.iter().any(is_listed),
            false => !matches!(request.method, Method::GET | Method::HEAD | Method::OPTIONS),
        }
    }

    fn tenant(&self, namespace: &Namespace, headers: &HeaderMap) -> Result<Tenant, Unrouted> {
        // Some servers read `_` as `-`, and could then see another tenant than the mesh does.
        let mut values = headers.iter().filter(|(name, _)| looks_like(name, &self.header));
        match (values.next(), values.next()) {
            (_, Some(_)) => Err(Unrouted::Ambiguous),
            (Some((name, value)), _) if *name == *self.header => {
                Tenant::new(namespace, value.as_bytes()).ok_or(Unrouted::NoHome)
            }
            _ => Err(Unrouted::Nameless),
        }
    }

    /// Gives the client its token, if this was a write.
    pub fn amend_response(&self, bound: &Bound, headers: &mut HeaderMap, now: SystemTime) {
        let Some((tenant, epoch)) = bound.write.filter(|_| !self.read_your_writes.is_zero()) else { return };
        let at = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        let token = format!("{at}.{tenant}.{epoch}.{}", bound.cluster);
        let lifetime = self.read_your_writes.as_millis().div_ceil(1000);
        let cookie = format!("{TOKEN}={token}; Max-Age={lifetime}; Path=/; HttpOnly; SameSite=Lax");
        if let Ok((token, cookie)) =
            HeaderValue::try_from(token).and_then(|token| Ok((token, cookie.try_into()?)))
        {
            let _ = (headers.try_insert(TOKEN, token), headers.try_append(SET_COOKIE, cookie));
        }
    }

    fn live_token(&self, headers: &HeaderMap, now: SystemTime) -> Option<Token> {
        let texts = |name| headers.get_all(name).iter().map(HeaderValue::as_bytes);
        let cookies = texts(COOKIE).flat_map(|line| line.split(|byte| *byte == b';'));
        let cookies = cookies.filter_map(|cookie| cookie.trim_ascii().strip_prefix(b"causeway-wrote="));
        let is_live = |token: &Token| now < token.at + self.read_your_writes && token.at < now + SKEW;
        let tokens =
            texts(TOKEN).chain(cookies).filter(|_| !self.read_your_writes.is_zero()).filter_map(Token::parse);
        tokens.filter(is_live).max_by_key(|token| token.at)
    }
}

impl Token {
    fn parse(text: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(text).ok()?.split('.');
        let mut number = || parts.next()?.parse::<u64>().ok();
        let (at, tenant, epoch) = (number().filter(|at| *at < 1 << 48)?, number()?, number()?);
        Some(Self {
            at: SystemTime::UNIX_EPOCH + Duration::from_millis(at),
            tenant,
            epoch,
            cluster: parts.next()?.parse().ok()?,
        })
    }
}

fn looks_like(name: &HeaderName, wanted: &str) -> bool {
    let fold = |byte| if byte == b'_' { b'-' } else { byte };
    name.as_str().len() == wanted.len() && name.as_str().bytes().map(fold).eq(wanted.bytes().map(fold))
}

/// Returns what the header said.
pub fn take_epoch(headers: &mut HeaderMap) -> Option<u64> {
    headers.remove("causeway_epoch");
    headers.remove(EPOCH)?.to_str().ok()?.parse().ok()
}

impl Mesh {
    /// At the caller's node. `None` if the nearest endpoint will do.
    pub fn bind(
        &self,
        routing: &TenantRouting,
        namespace: &Namespace,
        request: &mut Parts,
        now: SystemTime,
    ) -> Result<Option<Bound>, Unrouted> {
        take_epoch(&mut request.headers);
        if routing.is_write(request) {
            let tenant = routing.tenant(namespace, &request.headers)?;
            let home = self.home_of(&tenant).ok_or(Unrouted::NoHome)?;
            request.headers.try_insert(EPOCH, home.epoch.into()).map_err(|_| Unrouted::Ambiguous)?;
            return Ok(Some(Bound {
                cluster: home.cluster.clone(),
                write: Some((tenant.digest(), home.epoch)),
            }));
        }
        let Some(token) = routing.live_token(&request.headers, now) else { return Ok(None) };
        let tenant = routing.tenant(namespace, &request.headers).ok();
        let is_the_tokens = tenant.as_ref().is_none_or(|tenant| tenant.digest() == token.tenant);
        // The write may have gone to a new home that this node has not heard of yet.
        let home = tenant
            .and_then(|tenant| self.home_of(&tenant))
            .filter(|home| !is_the_tokens || home.epoch > token.epoch);
        let cluster = home.map(|home| home.cluster.clone()).or(is_the_tokens.then_some(token.cluster));
        Ok(cluster.map(|cluster| Bound { cluster, write: None }))
    }

    /// At the destination's node. Returns the tenant, if it is a write.
    pub fn fence(
        &self,
        routing: &TenantRouting,
        namespace: &Namespace,
        request: &mut Parts,
    ) -> Result<Option<Tenant>, Unrouted> {
        let callers_epoch = take_epoch(&mut request.headers);
        if !routing.is_write(request) {
            return Ok(None);
        }
        let tenant = routing.tenant(namespace, &request.headers)?;
        let home = self.home_of(&tenant).ok_or(Unrouted::NoHome)?;
        if !home.takes_writes_in(self.cluster()) || !self.is_on_roll() || callers_epoch > Some(home.epoch) {
            return Err(Unrouted::Moving);
        }
        request.headers.try_insert(EPOCH, home.epoch.into()).map_err(|_| Unrouted::Ambiguous)?;
        Ok(Some(tenant))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::tenants::{Home, Page, Phase};
    use crate::{Delta, NodeInfo, fixtures};

    fn routing() -> TenantRouting {
        TenantRouting {
            header: "x-tenant".into(),
            read_your_writes: Duration::from_secs(5),
            grpc_reads: vec!["a.B/Get".into(), "a.C/*".into()],
        }
    }

    fn mesh(cluster: &str, epoch: u64, on_roll: bool) -> Mesh {
        let (mut mesh, mut delta) = (fixtures::mesh(Vec::new()), Delta::default());
        let tenant = Tenant::new(&shop(), b"acme").unwrap();
        let home = Home {
            epoch,
            cluster: cluster.parse().unwrap(),
            phase: Phase::Settled,
            asked: None,
            asked_in: 0,
            listed: true,
        };
        delta.tenants.put.push(Arc::new(Page {
            index: tenant.page(),
            revision: 1,
            homes: [(tenant, home)].into(),
        }));
        delta.nodes.put.push(Arc::new(NodeInfo {
            name: mesh.node().clone(),
            zone: None,
            region: None,
            addresses: Vec::new(),
            on_roll,
        }));
        mesh.apply(&delta);
        mesh
    }

    fn shop() -> Namespace {
        "shop".parse().unwrap()
    }

    /// A method, a target and any headers as name:value.
    fn request(text: &str) -> Parts {
        let mut words = text.split(' ');
        let builder = http::Request::builder().method(words.next().unwrap()).uri(words.next().unwrap());
        let builder = words
            .filter_map(|word| word.split_once(':'))
            .fold(builder, |builder, (name, value)| builder.header(name, value));
        builder.body(()).unwrap().into_parts().0
    }

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn bound(mesh: &Mesh, text: &str, seconds: u64) -> Result<Option<String>, Unrouted> {
        mesh.bind(&routing(), &shop(), &mut request(text), at(seconds))
            .map(|bound| bound.map(|bound| bound.cluster.to_string()))
    }

    #[test]
    fn writes_go_home_or_nowhere() {
        let (mesh, east, grpc) = (
            mesh("east", 4, true),
            Ok(Some("east".to_owned())),
            "x-tenant:acme content-type:application/grpc",
        );
        for (text, expected) in [
            ("GET / x-tenant:acme".into(), Ok(None)),
            ("OPTIONS /".into(), Ok(None)),
            ("TRACE / x-tenant:ACME".into(), east.clone()),
            ("POST /a.B/Get x-tenant:acme".into(), east.clone()),
            (format!("POST /a.B/Get {grpc}"), Ok(None)),
            (format!("POST /a.C/Any {grpc}"), Ok(None)),
            (format!("POST /a.C/../a.B/Put {grpc}"), east.clone()),
            (format!("POST /a.B/GetAndPut {grpc}"), east.clone()),
            ("PUT /".into(), Err(Unrouted::Nameless)),
            ("PUT / x-tenant:other".into(), Err(Unrouted::NoHome)),
            ("PUT / x-tenant:acme x_tenant:other".into(), Err(Unrouted::Ambiguous)),
        ] {
            assert_eq!(bound(&mesh, &text, 0), expected, "{text}");
        }
    }

    #[test]
    fn a_token_brings_reads_to_the_newest_known_home_for_a_while() {
        let (mut headers, writer) = (HeaderMap::new(), mesh("east", 4, true));
        let write =
            writer.bind(&routing(), &shop(), &mut request("PUT / x-tenant:acme"), at(0)).unwrap().unwrap();
        routing().amend_response(&write, &mut headers, at(1000));
        let token = headers[TOKEN].to_str().unwrap();
        assert!(
            headers[SET_COOKIE].to_str().unwrap().starts_with(&format!("causeway-wrote={token}; Max-Age=5;"))
        );
        for (reader, headers, seconds, expected) in [
            (mesh("west", 3, true), format!("x-tenant:acme causeway-wrote:{token}"), 1004, Some("east")),
            (
                mesh("west", 5, true),
                format!("x-tenant:acme cookie:a=b;causeway-wrote={token}"),
                900,
                Some("west"),
            ),
            (mesh("west", 3, true), format!("causeway-wrote:{token}"), 1000, Some("east")),
            (mesh("east", 4, true), format!("x-tenant:acme causeway-wrote:{token}"), 1005, None),
            (mesh("east", 4, true), format!("x-tenant:other causeway-wrote:{token}"), 1000, None),
            (
                mesh("east", 4, true),
                format!("x-tenant:acme causeway-wrote:{}.1.1.east", u64::MAX),
                1000,
                None,
            ),
        ] {
            assert_eq!(
                bound(&reader, &format!("GET / {headers}"), seconds).unwrap().as_deref(),
                expected,
                "{headers}"
            );
        }
    }

    #[test]
    fn the_destination_sets_the_epoch_and_refuses_if_it_may_be_behind() {
        let fenced = |mesh: Mesh, text| {
            let mut request = request(text);
            mesh.fence(&routing(), &shop(), &mut request)?;
            Ok(request
                .headers
                .iter()
                .filter(|(name, _)| *name != "x-tenant")
                .map(|(_, value)| value.to_str().unwrap())
                .collect::<String>())
        };
        assert_eq!(
            fenced(
                mesh("home", 4, true),
                "PUT / x-tenant:acme causeway-epoch:3 causeway-epoch:9 causeway_epoch:9"
            ),
            Ok("4".into())
        );
        assert_eq!(fenced(mesh("home", 4, true), "GET / x-tenant:acme causeway-epoch:9"), Ok(String::new()));
        assert_eq!(
            fenced(mesh("home", 4, true), "PUT / x-tenant:acme causeway-epoch:5"),
            Err(Unrouted::Moving)
        );
        assert_eq!(fenced(mesh("home", 4, false), "PUT / x-tenant:acme"), Err(Unrouted::Moving));
        assert_eq!(fenced(mesh("east", 4, true), "PUT / x-tenant:acme"), Err(Unrouted::Moving));
    }
}
