//! A tunnel's TLS connection, shaped for few system calls. Reads are large. Writes are held back until h2 has
//! nothing more to say, so that the frames of many streams leave as one record in one call.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::ops::Range;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustls::Connection;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::Tuner;
use crate::buffer::{self, Appetite, Buffer};
use crate::quota::Descriptor;
use crate::tunnel::pulse::{Pulse, Vitals};

/// A full TLS record. Less than this is worth gathering; more is encrypted where it lies.
const RECORD: usize = 16 << 10;

/// One handle goes to h2, and the task that drives h2 keeps another.
#[derive(Clone)]
pub struct Link(Rc<RefCell<State>>);

struct State {
    socket: TcpStream,
    tls: Connection,
    /// Read from the socket and not yet given to rustls, which takes only a little at a time.
    ciphertext: Option<(Buffer, Range<usize>)>,
    /// After a buffer's worth, streams have their turn, and are counted against their limits, before any more.
    read_this_turn: usize,
    appetite: Appetite,
    _descriptor: Descriptor,
    gathered: Vec<u8>,
    unsent: usize,
    /// h2 had more to write than the socket took.
    blocked: bool,
    /// Bytes written since someone last asked. The most there can be, if all that h2 had has gone.
    progress: usize,
    pulse: Arc<Pulse>,
    tuner: Tuner,
}

impl Link {
    pub fn new(socket: TcpStream, mut tls: Connection, pulse: Arc<Pulse>) -> Self {
        tls.set_buffer_limit(None);
        let state = State {
            socket,
            tls,
            ciphertext: None,
            read_this_turn: 0,
            appetite: Appetite::default(),
            _descriptor: Descriptor::count(),
            gathered: Vec::new(),
            unsent: 0,
            blocked: false,
            progress: 0,
            pulse,
            tuner: Tuner::default(),
        };
        Self(Rc::new(RefCell::new(state)))
    }

    pub fn check(&self) -> Vitals {
        let State { socket, tuner, pulse, .. } = &mut *self.0.borrow_mut();
        let vitals = tuner.check(socket);
        pulse.set_reach(tuner.reach());
        vitals
    }

    /// Makes its end a reset. An orderly one would wait behind whatever is stuck.
    pub fn abort(&self) {
        let _ = SockRef::from(&self.0.borrow().socket).set_linger(Some(Duration::ZERO));
    }

    pub fn take_progress(&self) -> usize {
        std::mem::take(&mut self.0.borrow_mut().progress)
    }

    /// Runs h2's `work`, and sends what it wrote each time it comes to rest.
    pub async fn drive<T>(&self, work: impl Future<Output = Result<T, h2::Error>>) -> io::Result<T> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.0.borrow_mut().read_this_turn = 0;
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                return Poll::Ready(result.map_err(super::io_error));
            }
            let mut state = self.0.borrow_mut();
            let blocked = std::mem::take(&mut state.blocked);
            ready!(state.poll_send(cx))?;
            if !blocked {
                state.progress = usize::MAX;
            }
            Poll::Pending
        })
        .await
    }
}

impl State {
    /// Moves decrypted bytes to `out` until it is full or more must be read. Returns false at the end of the stream.
    fn decrypt(&mut self, out: &mut ReadBuf<'_>) -> io::Result<bool> {
        while out.remaining() > 0 {
            let mut reader = self.tls.reader();
            match reader.fill_buf() {
                Ok([]) => return Ok(false),
                Ok(plaintext) => {
                    let length = plaintext.len().min(out.remaining());
                    out.put_slice(&plaintext[..length]);
                    reader.consume(length);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let Some((buffer, unread)) = &mut self.ciphertext else { break };
                    unread.start += self.tls.read_tls(&mut &buffer[unread.clone()])?;
                    if unread.start == unread.end {
                        self.ciphertext = None;
                    }
                    self.tls
                        .process_new_packets()
                        .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.read_this_turn >= buffer::SIZE {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut buffer = self.appetite.buffer();
        let mut unread = ReadBuf::new(&mut buffer);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut unread))?;
        let length = unread.filled().len();
        if length == 0 {
            return Poll::Ready(Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "the peer closed the connection",
            )));
        }
        self.ciphertext = Some((buffer, 0..length));
        self.appetite.note(length);
        self.read_this_turn += length;
        self.pulse.hear();
        Poll::Ready(Ok(()))
    }

    fn encrypt(&mut self, after_gathered: &[IoSlice<'_>]) -> io::Result<()> {
        // With no buffer limit, rustls takes all it is given.
        let taken = match after_gathered {
            [] => self.tls.writer().write(&self.gathered),
            more => self.tls.writer().write_vectored(&[&[IoSlice::new(&self.gathered)], more].concat()),
        };
        self.gathered.clear();
        taken.map(drop)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.gathered.is_empty() {
            self.encrypt(&[])?;
        }
        while self.tls.wants_write() {
            ready!(self.socket.poll_write_ready(cx))?;
            match self.tls.write_tls(&mut Unblocking(&self.socket)) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
                _ => {}
            }
        }
        if std::mem::take(&mut self.unsent) > 0 {
            self.pulse.speak();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut state, room) = (self.0.borrow_mut(), out.remaining());
        while state.decrypt(out)? && out.remaining() == room && room > 0 {
            ready!(state.poll_receive(cx))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.borrow_mut();
        if state.unsent >= buffer::SIZE {
            let sent = state.poll_send(cx)?;
            state.blocked |= sent.is_pending();
            ready!(sent);
        }
        let length = slices.iter().map(|slice| slice.len()).sum();
        if state.gathered.len() + length <= RECORD {
            slices.iter().for_each(|slice| state.gathered.extend_from_slice(slice));
        } else {
            state.encrypt(slices)?;
        }
        (state.unsent, state.progress) = (state.unsent + length, state.progress.saturating_add(length));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// h2 flushes after nearly every frame. [`Link::drive`] does it once they are all written.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        ready!(state.poll_send(cx))?;
        state.tls.send_close_notify();
        ready!(state.poll_send(cx))?;
        ready!(Pin::new(&mut state.socket).poll_shutdown(cx))?;
        // A closed socket answers a late ping with a reset, and discards what the peer has yet to receive.
        while ready!(state.poll_receive(cx)).is_ok() {}
        Poll::Ready(Ok(()))
    }
}

struct Unblocking<'a>(&'a TcpStream);

impl Write for Unblocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match slices {
            [only] => self.0.try_write(only),
            _ => self.0.try_write_vectored(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
