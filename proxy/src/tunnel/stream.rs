//! One stream of either transport, as frames.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use causeway_model::Refusal;
use causeway_wire::frame::{Decoder, Encoded, Frame};
use futures_util::future::LocalBoxFuture;

use super::pulse::Strand;
use super::queue::{Queue, Queued};
use super::quic::{Reader, Writer};
use crate::quota::{Account, Share};

pub struct Pipe {
    pub sender: Sender,
    pub receiver: Receiver,
}

/// Sending reports no errors: a broken stream always shows at its [`Receiver`].
pub struct Sender {
    sink: Sink,
    queue: Arc<Queue>,
}

pub(super) enum Sink {
    Http(h2::SendStream<Queued>),
    Quic(Writer),
    Ended,
}

pub struct Receiver {
    source: Source,
    decoder: Decoder,
    chunk: Bytes,
    /// Taken from the tunnel before anyone could use it.
    early: Vec<u8>,
    strand: Strand,
}

pub(super) enum Source {
    Http(h2::RecvStream),
    Quic(Reader),
}

/// A stream that the destination has not answered yet.
pub struct Opening {
    pub sender: Sender,
    pub answer: LocalBoxFuture<'static, io::Result<Result<Receiver, Refusal>>>,
}

impl From<h2::RecvStream> for Source {
    fn from(stream: h2::RecvStream) -> Self {
        Self::Http(stream)
    }
}

impl From<Reader> for Source {
    fn from(stream: Reader) -> Self {
        Self::Quic(stream)
    }
}

impl Sender {
    pub(super) fn new(sink: Sink, account: &Arc<Account>) -> Self {
        Self { sink, queue: Queue::new(account) }
    }

    pub fn send(&mut self, frame: Frame) {
        self.write(frame.encode(), false);
    }

    pub fn end(&mut self, last: Option<Frame>) {
        self.write(last.map(Frame::encode).unwrap_or_default(), true);
        self.sink = Sink::Ended;
    }

    /// How large a frame may be sent now. Credit alone would let megabytes queue here.
    pub fn poll_room(&self, cx: &mut Context<'_>) -> usize {
        if self.has_ended() { 0 } else { self.queue.poll_room(cx) }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.sink, Sink::Ended)
    }

    pub(super) fn write(&mut self, bytes: Encoded, last: bool) {
        match &mut self.sink {
            Sink::Http(stream) => drop(stream.send_data(self.queue.add(bytes), last)),
            Sink::Quic(writer) => writer.send(self.queue.add(bytes)),
            Sink::Ended => {}
        }
    }
}

impl Receiver {
    pub(super) fn new(source: Source, strand: Strand) -> Self {
        Self { source, decoder: Decoder::default(), chunk: Bytes::new(), early: Vec::new(), strand }
    }

    /// The window that would fill its path.
    pub fn reach(&self) -> u32 {
        self.strand.reach()
    }

    /// `None` once the stream has ended, in whatever way.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame>> {
        loop {
            if let Some(decoded) = self.decoder.decode(&mut self.chunk).transpose() {
                if self.chunk.is_empty() {
                    // Even an empty slice would pin the transport's buffer.
                    self.chunk = Bytes::new();
                }
                return Poll::Ready(decoded.ok());
            }
            self.chunk = match self.early.is_empty() {
                true => match ready!(self.poll_chunk(cx)) {
                    Some(chunk) => chunk,
                    None => return Poll::Ready(None),
                },
                false => std::mem::take(&mut self.early).into(),
            };
        }
    }

    /// For a stream whose turn has not come. Left in the tunnel, its bytes would be bounded by nothing but
    /// the transport's window, and counted nowhere. Returns how many are held.
    pub fn set_aside(&mut self, cx: &mut Context<'_>) -> usize {
        let _ = self.poll_aside(cx);
        self.held()
    }

    /// Before any frame has been taken: whether one has come.
    pub async fn has_spoken(&mut self) -> bool {
        poll_fn(|cx| Poll::Ready(self.set_aside(cx))).await;
        !self.early.is_empty()
    }

    /// Memory taken by what has arrived and has not been given out as frames.
    pub fn held(&self) -> usize {
        self.early.capacity() + if let Source::Quic(reader) = &self.source { reader.held() } else { 0 }
    }

    /// Ready when the stream has ended.
    fn poll_aside(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(chunk) = ready!(self.poll_chunk(cx)) {
            self.early.extend_from_slice(&chunk);
        }
        Poll::Ready(())
    }

    /// Sets bytes aside until `event`. `None` if they become too many first, or the stream ends without any.
    pub async fn wait_for<T>(&mut self, share: &mut Share, event: impl Future<Output = T>) -> Option<T> {
        let overflow = poll_fn(|cx| {
            let abandoned = self.poll_aside(cx).is_ready() && self.early.is_empty();
            if !abandoned && share.set_unread(self.held()) { Poll::Pending } else { Poll::Ready(()) }
        });
        tokio::select! {
            biased;
            outcome = event => Some(outcome),
            () = overflow => None,
        }
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        Poll::Ready(match &mut self.source {
            Source::Http(stream) => {
                let chunk = ready!(stream.poll_data(cx)).and_then(Result::ok);
                chunk.inspect(|chunk| drop(stream.flow_control().release_capacity(chunk.len())))
            }
            Source::Quic(reader) => ready!(reader.poll_chunk(cx)).inspect(|_| self.strand.hear()),
        })
    }
}
