//! A held TCP SYN, and the two packets that can answer it.

use std::net::{Ipv4Addr, SocketAddrV4};

const TCP: u8 = 6;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const BARE_HEADER: usize = 20;

#[derive(Debug)]
pub struct Syn {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// The same in a retransmission, and different in a new connection from the same port.
    pub sequence: u32,
    packet: Vec<u8>,
    tcp_start: usize,
}

impl Syn {
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let ip: &[u8; BARE_HEADER] = packet.first_chunk()?;
        let tcp_start = usize::from(ip[0] & 0x0f) * 4;
        let tcp: &[u8; BARE_HEADER] = packet.get(tcp_start..)?.first_chunk()?;
        let address = |at: usize, port_at: usize| {
            let host = Ipv4Addr::new(ip[at], ip[at + 1], ip[at + 2], ip[at + 3]);
            SocketAddrV4::new(host, u16::from_be_bytes([tcp[port_at], tcp[port_at + 1]]))
        };
        let is_syn =
            ip[0] >> 4 == 4 && tcp_start >= BARE_HEADER && ip[9] == TCP && tcp[13] & (SYN | ACK) == SYN;
        is_syn.then(|| Self {
            from: address(12, 0),
            to: address(16, 2),
            sequence: u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]),
            packet: packet.into(),
            tcp_start,
        })
    }

    /// The SYN itself, with the checksum that a network device would have finished.
    pub(crate) fn repeated(&self) -> Vec<u8> {
        with_checksum(self.packet.clone(), self.tcp_start)
    }

    /// What a closed port answers. The kernel fills in the IP length and checksum.
    pub(crate) fn refusal(&self) -> Vec<u8> {
        let packet = [
            &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0][..],
            &self.to.ip().octets(),
            &self.from.ip().octets(),
            &self.to.port().to_be_bytes(),
            &self.from.port().to_be_bytes(),
            &[0; 4],
            &self.sequence.wrapping_add(1).to_be_bytes(),
            &[0x50, RST | ACK, 0, 0, 0, 0, 0, 0],
        ];
        with_checksum(packet.concat(), BARE_HEADER)
    }
}

fn with_checksum(mut packet: Vec<u8>, tcp_start: usize) -> Vec<u8> {
    let field = tcp_start + 16..tcp_start + 18;
    packet[field.clone()].fill(0);
    let (addresses, segment) = (&packet[12..20], &packet[tcp_start..]);
    let words = addresses.chunks(2).chain(segment.chunks(2));
    let sum: u64 = words.map(|word| u64::from(word[0]) << 8 | u64::from(*word.get(1).unwrap_or(&0))).sum();
    // One's complement addition is addition modulo 0xffff.
    let checksum = 0xffff - (sum + u64::from(TCP) + segment.len() as u64) % 0xffff;
    packet[field].copy_from_slice(&(checksum as u16).to_be_bytes());
    packet
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_syn_of_any_shape_is_repeated_unchanged_but_for_its_checksum(
            words in 0..16u8,
            mut packet in prop::collection::vec(any::<u8>(), 20..120),
        ) {
            let tcp_start = usize::from(words) * 4;
            (packet[0], packet[9]) = (0x40 | words, TCP);
            packet.get_mut(tcp_start + 13).into_iter().for_each(|flags| *flags = SYN);
            let syn = Syn::parse(&packet);
            prop_assert_eq!(syn.is_some(), words >= 5 && packet.len() >= tcp_start + 20);
            if let Some(syn) = syn {
                let changed = syn.repeated().into_iter().zip(&packet).enumerate().filter(|(_, (new, old))| new != *old);
                prop_assert!(changed.into_iter().all(|(at, _)| at == tcp_start + 16 || at == tcp_start + 17));
                prop_assert_eq!(syn.refusal().len(), 40);
            }
        }
    }
}
