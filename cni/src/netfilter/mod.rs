//! The few netfilter netlink messages for which starting `nft` would be too slow, or would not do.

mod log;
mod tables;

use std::io::{self, Read};

use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

pub(crate) use self::log::listen_for_held;
pub use self::log::receive_held;
pub(crate) use self::tables::{Element, Tables};

const ACK: u16 = libc::NLM_F_ACK as u16;
const MESSAGE_HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;
const LARGEST_REPLY: usize = 16 << 10;

fn netlink() -> io::Result<Socket> {
    Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::RAW.nonblocking(),
        Some(Protocol::from(libc::NETLINK_NETFILTER)),
    )
}

/// Returns the attributes of every answer. The kernel answers before `send` returns, and reading all it said
/// leaves nothing for the next request to find.
fn exchange(mut socket: &Socket, request: &[u8]) -> io::Result<Vec<u8>> {
    socket.send(request)?;
    let (mut buffer, mut answers, mut worst) = ([0; LARGEST_REPLY], Vec::new(), None);
    while let Ok(length) = socket.read(&mut buffer) {
        for (kind, body) in messages(&buffer[..length]) {
            match i32::from(kind) {
                libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                    worst =
                        body.first_chunk().copied().map(i32::from_ne_bytes).into_iter().chain(worst).min();
                }
                _ => answers.extend(body.get(NETFILTER_HEADER..).unwrap_or_default()),
            }
        }
    }
    match worst {
        Some(0) => Ok(answers),
        Some(negative) => Err(io::Error::from_raw_os_error(negative.wrapping_neg())),
        None => Err(io::Error::other("netfilter did not answer")),
    }
}

fn message(kind: u16, flags: u16, family: u8, resource: u16, body: &[u8]) -> Vec<u8> {
    let length = (MESSAGE_HEADER + NETFILTER_HEADER + body.len()) as u32;
    let flags = flags | libc::NLM_F_REQUEST as u16;
    let sequence_and_port = [0; 8];
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        &[family, 0],
        &resource.to_be_bytes(),
        body,
    ]
    .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn messages(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, |&[a, b, c, d, e, f, ..]: &[u8; MESSAGE_HEADER]| {
        (u32::from_ne_bytes([a, b, c, d]) as usize, u16::from_ne_bytes([e, f]))
    })
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, |&[a, b, c, d]| (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d])))
}

/// Walks four-byte-aligned records whose header gives their whole length and their kind.
fn records<const HEADER: usize>(
    mut bytes: &[u8],
    header: fn(&[u8; HEADER]) -> (usize, u16),
) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (length, kind) = header(bytes.first_chunk()?);
        let body = bytes.get(HEADER..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, body))
    })
}
