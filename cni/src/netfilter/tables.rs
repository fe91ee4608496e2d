//! nftables, in the namespace that the socket was opened in. Attribute numbers are from
//! `linux/netfilter/nf_tables.h`.

use std::io;
use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};

use nix::libc;
use socket2::Socket;

use super::{ACK, attribute, attributes, exchange, message, netlink, text};
use crate::context;
use crate::packet::octets;
use crate::rules::{TABLE, VETTED};

const CREATE: u16 = libc::NLM_F_CREATE as u16;
const DUMP: u16 = libc::NLM_F_DUMP as u16;

/// An element of one of the sets in [`crate::rules`].
#[derive(Debug, Clone, Copy)]
pub(crate) enum Element {
    Open(SocketAddr),
    Direct { from_port: u16, to: SocketAddr },
    Before { from_port: u16, to: SocketAddr },
}

#[derive(Debug)]
pub(crate) struct Tables(Mutex<Socket>);

impl Tables {
    pub(crate) fn open() -> io::Result<Self> {
        netlink().map(Mutex::new).map(Self)
    }

    pub(crate) fn table_exists(&self) -> io::Result<bool> {
        let found = if_found(self.request(&nft(libc::NFT_MSG_GETTABLE, ACK, &[text(1, TABLE)])));
        Ok(found.map_err(context("cannot use nftables"))?.is_some())
    }

    pub(crate) fn delete_table(&self) -> io::Result<()> {
        if_found(self.commit(&[nft(libc::NFT_MSG_DELTABLE, ACK, &[text(1, TABLE)])])).map(drop)
    }

    /// Changes whenever anything in the namespace's nftables does.
    pub(crate) fn generation(&self) -> io::Result<Vec<u8>> {
        let answer = self.request(&nft(libc::NFT_MSG_GETGEN, ACK, &[]))?;
        Ok(attributes(&answer).next().map(|(_, id)| id.to_vec()).unwrap_or_default())
    }

    /// A hash of the table and its rules, as the kernel has them.
    pub(crate) fn fingerprint(&self) -> io::Result<u64> {
        use std::hash::{DefaultHasher, Hash, Hasher};
        let mut hasher = DefaultHasher::new();
        let (table, rules) = (
            nft(libc::NFT_MSG_GETTABLE, ACK, &[text(1, TABLE)]),
            nft(libc::NFT_MSG_GETRULE, DUMP, &[text(1, TABLE)]),
        );
        for request in [table, rules] {
            if_found(self.request(&request))?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    /// Adds a second table, which drops any TCP leaving the pod that the first has not vetted. It belongs to
    /// this socket, so nobody else can remove it: flushing the pod's rules then stops traffic instead of
    /// letting it out in plaintext. `nft` cannot make one that outlasts itself.
    pub(crate) fn lock(&self) -> io::Result<()> {
        const OWNED: i32 = 2;
        let number = |kind, value: i32| attribute(kind, &value.to_be_bytes());
        let value = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
        let expression = |name, fields: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, fields)]);
        let load = |key| expression("meta", &[number(1, libc::NFT_REG_1), number(2, key)]);
        let compare = |operator, bytes: &[u8]| {
            expression("cmp", &[number(1, libc::NFT_REG_1), number(2, operator), value(3, bytes)])
        };
        let mask = [
            number(1, libc::NFT_REG_1),
            number(2, libc::NFT_REG_1),
            number(3, 4),
            value(4, &VETTED.to_ne_bytes()),
            value(5, &[0; 4]),
        ];
        let rule = [
            load(libc::NFT_META_OIF),
            compare(libc::NFT_CMP_NEQ, &crate::routing::LOOPBACK.to_ne_bytes()),
            load(libc::NFT_META_L4PROTO),
            compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
            load(libc::NFT_META_MARK),
            expression("bitwise", &mask),
            compare(libc::NFT_CMP_EQ, &[0; 4]),
            expression(
                "immediate",
                &[number(1, libc::NFT_REG_VERDICT), nested(2, &[nested(2, &[number(1, libc::NF_DROP)])])],
            ),
        ];
        let hook = nested(4, &[number(1, libc::NF_INET_POST_ROUTING), number(2, 1)]);
        // The pod may still have the table of its last capture, or of another proxy's.
        let unique = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let table = text(1, &format!("{TABLE}-lock-{unique}"));
        self.commit(&[
            nft(libc::NFT_MSG_NEWTABLE, CREATE, &[table.clone(), number(2, OWNED)]),
            nft(libc::NFT_MSG_NEWCHAIN, CREATE, &[table.clone(), text(3, "lock"), hook, text(7, "filter")]),
            nft(libc::NFT_MSG_NEWRULE, CREATE | ACK, &[table, text(2, "lock"), nested(4, &rule)]),
        ])
        .map_err(context("cannot lock the pod's rules"))
    }

    pub(crate) fn add(&self, element: Element) -> io::Result<()> {
        self.commit(&[nft(libc::NFT_MSG_NEWSETELEM, CREATE | ACK, &element.attributes())])
    }

    pub(crate) fn remove(&self, element: Element) -> io::Result<()> {
        // Deleting one that is not there aborts a transaction, which blocks for an RCU grace period.
        if if_found(self.request(&nft(libc::NFT_MSG_GETSETELEM, ACK, &element.attributes())))?.is_none() {
            return Ok(());
        }
        if_found(self.commit(&[nft(libc::NFT_MSG_DELSETELEM, ACK, &element.attributes())])).map(drop)
    }

    fn commit(&self, changes: &[Vec<u8>]) -> io::Result<()> {
        let edge = |kind: i32| message(kind as u16, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u16, &[]);
        self.request(
            &[edge(libc::NFNL_MSG_BATCH_BEGIN), changes.concat(), edge(libc::NFNL_MSG_BATCH_END)].concat(),
        )
        .map(drop)
    }

    fn request(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        exchange(&self.0.lock().unwrap_or_else(PoisonError::into_inner), request)
    }
}

impl Element {
    fn attributes(self) -> [Vec<u8>; 3] {
        // Each field of a concatenation is padded to four bytes.
        let port = |port: u16| (u32::from(port) << 16).to_be_bytes();
        let (set, from_port, to) = match self {
            Self::Open(to) => ("open", None, to),
            Self::Direct { from_port, to } => ("direct", Some(from_port), to),
            Self::Before { from_port, to } => ("before", Some(from_port), to),
        };
        let key: Vec<_> =
            from_port.into_iter().flat_map(port).chain(octets(to.ip())).chain(port(to.port())).collect();
        [
            text(1, TABLE),
            text(2, &format!("{set}{}", if to.is_ipv4() { "" } else { "6" })),
            nested(3, &[nested(1, &[nested(1, &[attribute(1, &key)])])]),
        ]
    }
}

fn nft(kind: i32, flags: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    message(
        (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
        flags,
        libc::NFPROTO_INET as u8,
        0,
        &attributes.concat(),
    )
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
