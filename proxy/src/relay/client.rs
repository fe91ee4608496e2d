//! A caller's connection before anyone has accepted it.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use causeway_model::credit::Allowance;
use causeway_wire::frame::Frame;
use socket2::Socket;

use super::{App, Pass, Relay, Side};
use crate::buffer;
use crate::node::Node;
use crate::tunnel::Pipe;

/// Bounds the bookkeeping for a caller that writes a byte at a time.
const MAX_EARLY_FRAMES: usize = 256;

pub struct Client {
    app: App,
    /// All that has been read, kept to be sent again if an endpoint refuses the call.
    early: Vec<Frame>,
    allowance: Allowance,
}

impl Client {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { app: App::accepted(socket)?, early: Vec::new(), allowance: Allowance::default() })
    }

    /// Everything the application has sent so far, within its first credit.
    pub fn poll_early(&mut self, cx: &mut Context<'_>) -> &[Frame] {
        while self.early.len() < MAX_EARLY_FRAMES && self.read_early(cx) {}
        &self.early
    }

    pub async fn has_spoken(&mut self) -> bool {
        poll_fn(|cx| Poll::Ready(self.early.is_empty() && self.read_early(cx))).await;
        matches!(self.early[..], [Frame::Data { .. }, ..])
    }

    /// Returns whether there was anything.
    fn read_early(&mut self, cx: &mut Context<'_>) -> bool {
        let frame = self.app.poll_frame(cx, self.allowance.available().min(buffer::SIZE));
        frame.map(|frame| self.early.push(paid_for(frame, &mut self.allowance))).is_ready()
    }

    pub fn into_relay(self, mut pipe: Pipe, frames_sent: usize, node: &'static Node, pass: Pass) -> Relay {
        self.early.into_iter().skip(frames_sent).for_each(|frame| pipe.sender.send(frame));
        Relay::new(node, self.app, pipe, self.allowance, pass)
    }

    pub fn into_app(self, server: &mut impl Side) -> App {
        for frame in self.early.into_iter().filter(|frame| *frame != Frame::Reset) {
            server.deliver(frame);
        }
        self.app
    }
}

pub fn paid_for(frame: Frame, allowance: &mut Allowance) -> Frame {
    match frame {
        Frame::Data { bytes, .. } => Frame::Data { starved: allowance.spend(bytes.len()), bytes },
        other => other,
    }
}
