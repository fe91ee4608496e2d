//! The socket that faces an application, read and written as frames.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use causeway_model::Refusal;
use causeway_wire::frame::Frame;
use causeway_wire::handover::{End, Input, Output, Reset};
use causeway_wire::throttle::Throttle;
use nix::libc;
use socket2::Socket;
use tokio::io::Interest;
use tokio::time::timeout;

use super::Side;
use super::backlog::Backlog;
use crate::buffer::{self, Appetite, Buffer};
use crate::readiness::Watched;

const EVENTS: Interest = Interest::READABLE.add(Interest::WRITABLE).add(Interest::PRIORITY);
/// Allows for two lost SYNs, as when the application's accept queue is full.
const DIAL_PATIENCE: Duration = Duration::from_millis(3500);
/// Keeps the kernel from buffering megabytes for a stalled reader, outside the proxy's budget.
const UNSENT_LIMIT: u32 = 128 << 10;

pub struct App {
    socket: Watched,
    input: Input,
    output: Output,
    backlog: Backlog,
    appetite: Appetite,
    /// Bytes left to write before the connection is worth the system call that sets [`UNSENT_LIMIT`].
    until_limit: Option<usize>,
    /// The kernel reports a reset once, to whoever asks first. What came before it can still be read.
    error: Option<Reset>,
}

impl App {
    pub fn accepted(socket: Socket) -> io::Result<Self> {
        Ok(Self { input: Input::Fresh, ..Self::new(socket)? })
    }

    pub async fn dial(socket: io::Result<Socket>, to: SocketAddr) -> Result<Self, Refusal> {
        Self::connect(socket, to).await.map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => Refusal::Closed,
            _ => {
                static LOG: Throttle = Throttle::new();
                LOG.warn(format_args!("cannot dial {to}: {error}"));
                Refusal::Unavailable
            }
        })
    }

    async fn connect(socket: io::Result<Socket>, to: SocketAddr) -> io::Result<Self> {
        let socket = socket?;
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let mut app = Self::new(socket)?;
        // Over loopback the handshake is usually done already.
        if app.socket.get_ref().peer_addr().is_err() {
            drop(timeout(DIAL_PATIENCE, app.socket.writable()).await??);
            match app.socket.get_ref().take_error()? {
                // It connected, and the application has been quick to reset it.
                Some(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                    app.fail(&error)
                }
                Some(error) => return Err(error),
                None => {}
            }
        }
        Ok(app)
    }

    fn new(socket: Socket) -> io::Result<Self> {
        let (input, output, until_limit) = (Input::Open, Output::Open, Some(UNSENT_LIMIT as usize / 2));
        Ok(Self {
            socket: Watched::new(socket, EVENTS)?,
            input,
            output,
            backlog: Backlog::default(),
            appetite: Appetite::default(),
            until_limit,
            error: None,
        })
    }

    pub fn on_this_thread(self) -> io::Result<Self> {
        Ok(Self { socket: Watched::new(self.socket.into_socket(), EVENTS)?, ..self })
    }

    /// A copy for another proxy. Its backlog is added to `bytes`.
    pub fn bequeath(&self, bytes: &mut Vec<u8>) -> io::Result<(End, Socket)> {
        self.backlog.slices().for_each(|slice| bytes.extend_from_slice(&slice));
        let end =
            End { backlog: self.backlog.len(), input: self.input, output: self.output, reset: self.error };
        Ok((end, self.socket.get_ref().try_clone()?))
    }

    pub fn inherit(ends: Vec<End>, sockets: Vec<Socket>, mut bytes: &[u8]) -> Option<Vec<Self>> {
        let mut sockets = sockets.into_iter();
        let inherit = |End { backlog, input, output, reset }| {
            let mut app = Self { input, output, error: reset, ..Self::new(sockets.next()?).ok()? };
            app.backlog.push(bytes.split_off(..backlog)?);
            Some(app)
        };
        ends.into_iter().map(inherit).collect()
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<Frame> {
        loop {
            let readiness = match std::mem::replace(&mut self.input, Input::Open) {
                Input::Fresh => None,
                _ => match ready!(self.socket.poll_read_ready(cx)) {
                    Ok(guard) => Some(guard),
                    Err(_) => return Poll::Ready(Frame::Reset),
                },
            };
            let mut buffer = if limit > buffer::SIZE { self.appetite.buffer() } else { Buffer::take() };
            let limit = limit.min(buffer::payload(buffer.len()));
            let result = self.socket.get_ref().read(&mut buffer[..limit]);
            result.iter().for_each(|length| self.appetite.note(*length));
            // A short read emptied the socket, which saves asking again only to hear that. Urgent data is the
            // exception: a read stops at its mark.
            let had_urgent = || self.socket.try_io(Interest::PRIORITY, |_| Ok(())).is_ok();
            let more = matches!(result, Ok(length) if length == limit || had_urgent());
            if let Some(mut guard) = readiness.filter(|_| !more) {
                guard.clear_ready();
            }
            return Poll::Ready(match result {
                Ok(0) if matches!(self.error, None | Some(Reset::AfterFin)) => Frame::Fin,
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => Frame::Reset,
                Ok(length) => Frame::Data { bytes: buffer.into_bytes(length), starved: false },
            });
        }
    }

    fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<Frame> {
        while self.error.is_none() {
            let Ok(mut guard) = ready!(self.socket.poll_write_ready(cx)) else { break };
            if !guard.ready().is_write_closed() {
                // Leave the readiness to the flush, which would not be told again.
                if !self.backlog.is_empty() {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                guard.clear_ready();
                continue;
            }
            match self.socket.get_ref().take_error() {
                // Merely closed both ways.
                Ok(None) => return Poll::Pending,
                Ok(Some(error)) | Err(error) => self.fail(&error),
            }
        }
        Poll::Ready(Frame::Reset)
    }

    /// Until it is empty or the socket is full, so that the kernel will report when there is room again.
    fn write_backlog(&mut self) {
        while !self.backlog.is_empty() {
            let slices: Vec<IoSlice<'_>> = self.backlog.slices().take(32).collect();
            let result = self.socket.get_ref().send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL);
            match self.note(result) {
                0 => return,
                written => self.backlog.consume(written),
            }
        }
    }

    fn note(&mut self, written: io::Result<usize>) -> usize {
        written.unwrap_or_else(|error| {
            if error.kind() != ErrorKind::WouldBlock {
                self.fail(&error);
            }
            0
        })
    }

    fn fail(&mut self, error: &io::Error) {
        // EPIPE is how Linux reports a reset that came after a FIN.
        self.error.get_or_insert(if error.kind() == ErrorKind::BrokenPipe {
            Reset::AfterFin
        } else {
            Reset::Outright
        });
        self.backlog = Backlog::default();
    }

    pub fn is_over(&self) -> bool {
        self.input == Input::Reset || self.ended_in_order()
    }

    fn ended_in_order(&self) -> bool {
        self.input == Input::Finished && self.output == Output::Finished
    }

    pub fn was_reset(&self) -> bool {
        self.input == Input::Reset
    }

    /// Merely dropping the socket resets it.
    pub fn close(self) {
        if self.ended_in_order() {
            self.close_in_order();
        }
    }

    pub fn close_in_order(self) {
        let _ = self.socket.get_ref().set_linger(None);
    }
}

impl Side for App {
    const CAN_BE_HANDED_OVER: bool = true;

    fn poll_frame(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<Frame> {
        let frame = match self.input {
            Input::Reset => return Poll::Pending,
            Input::Fresh | Input::Open if limit > 0 => ready!(self.poll_read(cx, limit)),
            _ => ready!(self.poll_reset(cx)),
        };
        match frame {
            Frame::Fin => self.input = Input::Finished,
            Frame::Reset => self.input = Input::Reset,
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn deliver(&mut self, frame: Frame) -> bool {
        self.deliver_before(frame, None)
    }

    fn deliver_before(&mut self, frame: Frame, next: Option<&Frame>) -> bool {
        if self.output != Output::Open {
            return false;
        }
        let Frame::Data { bytes, .. } = frame else {
            self.output = Output::Finishing;
            return true;
        };
        if let Some(left) = self.until_limit {
            self.until_limit = left.checked_sub(bytes.len());
            if self.until_limit.is_none() {
                // Without it, the only cost is kernel memory.
                let _ = self.socket.get_ref().set_tcp_notsent_lowat(UNSENT_LIMIT);
            }
        }
        let mut written = 0;
        if self.backlog.is_empty() {
            // Its last packet then waits, to be filled up or to carry the FIN.
            let more = if matches!(next, Some(Frame::Data { .. } | Frame::Fin)) { libc::MSG_MORE } else { 0 };
            written = self.note(self.socket.get_ref().send_with_flags(&bytes, libc::MSG_NOSIGNAL | more));
        }
        if self.error.is_none() {
            self.backlog.push(&bytes[written..]);
        }
        true
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) {
        while !self.backlog.is_empty() {
            match self.socket.poll_write_ready(cx) {
                Poll::Pending => return,
                Poll::Ready(Ok(mut guard)) => guard.clear_ready(),
                Poll::Ready(Err(error)) => self.fail(&error),
            }
            self.write_backlog();
        }
        if self.output == Output::Finishing {
            self.output = Output::Finished;
            // It fails only after a reset, which shows up by itself.
            let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        }
    }

    fn backlog(&self) -> usize {
        self.backlog.len()
    }

    fn takes_data(&self) -> bool {
        self.output == Output::Open
    }

    fn both_sides_finished(&self) -> bool {
        self.input == Input::Finished && self.output != Output::Open
    }

    fn needs_no_stream(&self) -> bool {
        self.was_reset() || self.both_sides_finished()
    }
}
