//! JSON messages over a byte stream, each behind a 32-bit length. `{}` is a heartbeat, and a long message is
//! a Zstandard frame.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use zstd::zstd_safe::{MAGICNUMBER, get_frame_content_size};

/// Well inside the four minutes after which Azure's load balancer drops an idle flow.
const HEARTBEAT: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(30);
const HEARTBEAT_MESSAGE: &[u8] = b"\0\0\0\x02{}";
const COMPRESS_FROM: usize = 64 << 10;
/// On a model it takes half the time of the default, and the result is no larger.
const COMPRESSION_LEVEL: i32 = 1;
/// Messages.
const IN_ONE_WRITE: usize = 64;

/// The largest message that carries a model.
pub const LARGE: usize = 256 << 20;
/// The most that one peer may export, in one message or in all.
pub const FROM_PEER: usize = 64 << 20;
/// The largest from a proxy that has not proved its node yet.
pub const HELLO: usize = 16 << 10;
/// The largest of any other message.
pub const SMALL: usize = 256 << 10;

/// A message ready to send, so that one encoding can serve many channels.
#[derive(Debug, Clone)]
pub struct Encoded(Bytes);

impl Encoded {
    pub fn new(message: &impl Serialize) -> io::Result<Self> {
        let body = match serde_json::to_vec(message)? {
            json if json.len() < COMPRESS_FROM => json,
            json => zstd::bulk::compress(&json, COMPRESSION_LEVEL)?,
        };
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        Ok(Self([&length.to_be_bytes()[..], &body].concat().into()))
    }
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The limit holds for what it expands to as well.
fn decode<M: DeserializeOwned>(body: &[u8], limit: usize) -> io::Result<M> {
    if !body.starts_with(&MAGICNUMBER.to_le_bytes()) {
        return Ok(serde_json::from_slice(body)?);
    }
    let size = get_frame_content_size(body).ok().flatten().filter(|size| *size <= limit as u64);
    let size = size.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a message is too large"))?;
    // Checking it as UTF-8 all at once is quicker than string by string.
    let json = String::from_utf8(zstd::bulk::decompress(body, size as usize)?)
        .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
    Ok(serde_json::from_str(&json)?)
}

pub struct Channel<T> {
    framed: FramedRead<T, LengthDelimitedCodec>,
    /// Never copied whole, so that a thousand channels can be sending one snapshot.
    unsent: VecDeque<Bytes>,
    heard: Instant,
    spoke: Instant,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Channel<T> {
    pub fn new(io: T, receive_limit: usize) -> Self {
        let (codec, now) =
            (LengthDelimitedCodec::builder().max_frame_length(receive_limit).new_codec(), Instant::now());
        Self { framed: FramedRead::new(io, codec), unsent: VecDeque::new(), heard: now, spoke: now }
    }

    pub fn set_receive_limit(&mut self, limit: usize) {
        self.framed.decoder_mut().set_max_frame_length(limit);
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_encoded([Encoded::new(message)?]).await
    }

    /// Short ones leave in one write.
    pub async fn send_encoded(&mut self, messages: impl IntoIterator<Item = Encoded>) -> io::Result<()> {
        self.spoke = Instant::now();
        self.unsent.extend(messages.into_iter().map(|message| message.0));
        let (io, unsent) = (self.framed.get_mut(), &mut self.unsent);
        let sent = async {
            while !unsent.is_empty() {
                let slices =
                    Vec::from_iter(unsent.iter().take(IN_ONE_WRITE).map(|bytes| IoSlice::new(bytes)));
                let mut written = io.write_vectored(&slices).await?;
                if written == 0 {
                    return Err(ErrorKind::WriteZero.into());
                }
                while let Some(whole) = unsent.pop_front_if(|bytes| bytes.len() <= written) {
                    written -= whole.len();
                }
                unsent.front_mut().into_iter().for_each(|bytes| bytes.advance(written));
            }
            io.flush().await
        };
        timeout(PATIENCE, sent).await?
    }

    /// Waits for a message, keeping up heartbeats meanwhile. Nothing is lost if this is cancelled.
    pub async fn receive<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        loop {
            let buffered = self.framed.read_buffer().len();
            tokio::select! {
                biased;
                frame = self.framed.next() => {
                    let frame = frame.ok_or_else(|| io::Error::other("the other side closed the connection"))??;
                    self.heard = Instant::now();
                    if frame != HEARTBEAT_MESSAGE[4..] {
                        if frame.len() >= COMPRESS_FROM {
                            // Or the room that it took would be kept for good.
                            *self.framed.read_buffer_mut() = self.framed.read_buffer()[..].into();
                        }
                        return decode(&frame, self.framed.decoder().max_frame_length());
                    }
                }
                () = sleep_until(self.spoke + HEARTBEAT) => {
                    // Part of a large message counts as life too.
                    if self.framed.read_buffer().len() != buffered {
                        self.heard = Instant::now();
                    }
                    if self.heard.elapsed() > PATIENCE {
                        return Err(io::Error::new(ErrorKind::TimedOut, "the other side went silent"));
                    }
                    self.send_encoded([Encoded(Bytes::from_static(HEARTBEAT_MESSAGE))]).await?;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test]
    async fn heartbeats_are_skipped_and_oversized_messages_refused_unread() {
        let (mut raw, io) = duplex(1024);
        let mut channel = Channel::new(io, 16);
        raw.write_all(b"\0\0\0\x02{}\0\0\0\x017\0\0\0\x11").await.unwrap();
        assert_eq!(channel.receive::<u8>().await.unwrap(), 7);
        assert_eq!(channel.receive::<u8>().await.unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[tokio::test]
    async fn many_messages_arrive_whole_through_short_writes() {
        let (near, far) = duplex(100);
        let texts = Vec::from_iter((0..200).map(|length| "x".repeat(length)));
        let (mut near, mut far, mut received) = (Channel::new(near, 0), Channel::new(far, SMALL), Vec::new());
        let receive = async {
            while received.len() < texts.len() {
                received.push(far.receive::<String>().await.unwrap());
            }
        };
        tokio::join!(near.send_encoded(texts.iter().map(|text| Encoded::new(text).unwrap())), receive)
            .0
            .unwrap();
        assert_eq!(received, texts);
    }

    #[tokio::test]
    async fn a_long_message_is_compressed_and_limited_by_what_it_expands_to() {
        let text = "x".repeat(1 << 20);
        for (limit, expected) in [(2 << 20, Ok(text.clone())), (1 << 20, Err(ErrorKind::InvalidData))] {
            // Nobody reads until it has all been sent.
            let (near, far) = duplex(1024);
            Channel::new(near, 0).send(&text).await.unwrap();
            let received = Channel::new(far, limit).receive::<String>().await;
            assert!(received.map_err(|error| error.kind()) == expected);
        }
    }
}
