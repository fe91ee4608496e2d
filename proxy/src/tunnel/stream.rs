//! One HTTP/2 stream, as frames.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use causeway_model::Refusal;
use causeway_wire::frame::{Decoder, Encoded, Frame};
use causeway_wire::open;
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};

/// How much is queued before asking h2 whether it is keeping up. Small exchanges never have to ask.
const UNCHECKED: usize = 64 << 10;

pub struct Pipe {
    pub sender: Sender,
    pub receiver: Receiver,
}

/// Sending reports no errors: a broken stream always shows at its [`Receiver`].
pub struct Sender {
    stream: SendStream<Encoded>,
    unchecked: usize,
    ended: bool,
}

pub struct Receiver {
    stream: RecvStream,
    decoder: Decoder,
    chunk: Bytes,
}

/// A stream that the destination has not answered yet.
pub struct Opening {
    sender: Sender,
    response: ResponseFuture,
}

impl Sender {
    pub(super) fn new(stream: SendStream<Encoded>) -> Self {
        Self { stream, unchecked: 0, ended: false }
    }

    pub fn send(&mut self, frame: Frame) {
        let encoded = frame.encode();
        self.unchecked += encoded.remaining();
        let _ = self.stream.send_data(encoded, false);
    }

    pub fn end(&mut self, last: Option<Frame>) {
        if !std::mem::replace(&mut self.ended, true) {
            let _ = self.stream.send_data(last.map(Frame::encode).unwrap_or_default(), true);
        }
    }

    /// Whether the tunnel is keeping up with this stream. Credit alone would let megabytes queue here.
    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> bool {
        if self.unchecked < UNCHECKED {
            return true;
        }
        self.stream.reserve_capacity(1);
        while self.stream.capacity() == 0 {
            if !matches!(self.stream.poll_capacity(cx), Poll::Ready(Some(Ok(_)))) {
                return false;
            }
        }
        self.unchecked = 0;
        true
    }
}

impl Receiver {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self { stream, decoder: Decoder::default(), chunk: Bytes::new() }
    }

    /// `None` once the stream has ended, in whatever way.
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame>> {
        loop {
            if let Some(decoded) = self.decoder.decode(&mut self.chunk).transpose() {
                if self.chunk.is_empty() {
                    // Even an empty slice would pin h2's buffer.
                    self.chunk = Bytes::new();
                }
                return Poll::Ready(decoded.ok());
            }
            let Some(Ok(chunk)) = ready!(self.stream.poll_data(cx)) else { return Poll::Ready(None) };
            let _ = self.stream.flow_control().release_capacity(chunk.len());
            self.chunk = chunk;
        }
    }
}

impl Opening {
    pub(super) fn new((response, stream): (ResponseFuture, SendStream<Encoded>)) -> Self {
        Self { sender: Sender::new(stream), response }
    }

    pub fn send(&mut self, frame: Frame) {
        self.sender.send(frame);
    }

    pub fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Result<Receiver, Refusal>>> {
        let response = ready!(Pin::new(&mut self.response).poll(cx)).map_err(io_error)?;
        Poll::Ready(Ok(open::from_response(&response).map(|()| Receiver::new(response.into_body()))))
    }

    pub fn into_pipe(self, receiver: Receiver) -> Pipe {
        Pipe { sender: self.sender, receiver }
    }
}

pub(super) fn io_error(error: h2::Error) -> io::Error {
    match error.get_io() {
        Some(inner) => io::Error::new(inner.kind(), error),
        None => io::Error::other(error),
    }
}
