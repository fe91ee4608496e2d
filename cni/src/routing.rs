//! The policy route that sends marked packets to the pod's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::libc;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};
use rtnetlink::{Handle, RouteMessageBuilder, RuleMessageBuilder};

use crate::rules::INWARD;

const TABLE: u32 = 133;
const PRIORITY: u32 = 100;
/// The loopback device has this index in every namespace.
pub(crate) const LOOPBACK: u32 = 1;

/// An address of each family.
pub(crate) const FAMILIES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Applies to the calling thread's network namespace, in the family of each address, and is harmless to repeat.
pub(crate) fn set(present: bool, families: impl IntoIterator<Item = IpAddr>) -> io::Result<()> {
    with_handle(async |handle| {
        for like in families {
            let (mut route, rule) = (route(like), rule(like, TABLE).fw_mark(INWARD).build());
            (route.header.kind, route.header.scope) = (RouteType::Local, RouteScope::Host);
            route.attributes = vec![RouteAttribute::Oif(LOOPBACK), RouteAttribute::Table(TABLE)];
            if present {
                done(handle.route().add(route).execute().await)?;
                done(handle.rule().add(rule).execute().await)?;
            } else {
                done(handle.rule().del(rule).execute().await)?;
                done(handle.route().del(route).execute().await)?;
            }
        }
        Ok(())
    })
}

pub(crate) fn route(like: IpAddr) -> RouteMessage {
    if like.is_ipv4() {
        RouteMessageBuilder::<Ipv4Addr>::new_static().build()
    } else {
        RouteMessageBuilder::<Ipv6Addr>::new_static().build()
    }
}

pub(crate) fn rule(like: IpAddr, table: u32) -> RuleMessageBuilder<IpAddr> {
    let mut rule = RuleMessageBuilder::<IpAddr>::new().priority(PRIORITY).table_id(table);
    rule.get_mut().header.family = route(like).header.address_family;
    rule
}

/// Blocks, in the calling thread's network namespace.
pub(crate) fn with_handle<T>(work: impl AsyncFnOnce(Handle) -> io::Result<T>) -> io::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        work(handle).await
    })
}

pub(crate) fn done(result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    // A kernel without IPv6 has nothing of it to remove.
    let already = [libc::EEXIST, libc::ENOENT, libc::ESRCH, libc::EAFNOSUPPORT, libc::EOPNOTSUPP];
    match result {
        Err(rtnetlink::Error::NetlinkError(error)) if already.contains(&-error.code) => Ok(()),
        other => other.map_err(|error| io::Error::other(format!("cannot change a policy route: {error}"))),
    }
}
