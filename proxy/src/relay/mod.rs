//! Carrying one connection's bytes between an application's socket and a stream.

mod app;
mod arrivals;
mod backlog;
mod budget;
mod client;
mod detached;
mod local;
mod splice;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use causeway_model::credit::{Allowance, Window};
use causeway_model::upkeep::BulkGauge;
use causeway_wire::frame::Frame;
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join};
use tokio::time::{Sleep, sleep};

pub use self::app::App;
pub use self::arrivals::{Arrival, Arrivals};
pub use self::budget::Budget;
use self::budget::Lease;
pub use self::client::Client;
pub use self::detached::Detached;
pub use self::local::Local;
pub use self::splice::splice;
use crate::buffer;
use crate::flows::Permission;
use crate::node::Node;
use crate::outbound::Place;
use crate::quota::Share;
use crate::tunnel::{Pipe, Receiver, Sender};

/// Reads from one socket before other connections get their turn.
const READS_PER_TURN: usize = 4;
const CREDIT_REVIEW: Duration = Duration::from_secs(2);

/// The end of a connection that faces its application.
pub trait Side {
    const CAN_BE_HANDED_OVER: bool;

    /// What the application does next: up to `limit` bytes, a FIN or a reset. With a limit of zero, or after
    /// the FIN, it still notices a reset.
    fn poll_frame(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<Frame>;
    /// Passes on data or a FIN, and keeps what is not taken. Returns false if a FIN came before.
    fn deliver(&mut self, frame: Frame) -> bool;
    /// The same, where `next` is about to be passed on too.
    fn deliver_before(&mut self, frame: Frame, _next: Option<&Frame>) -> bool {
        self.deliver(frame)
    }
    /// Passes on as much of the backlog as is taken, and then any FIN.
    fn poll_flush(&mut self, cx: &mut Context<'_>);
    fn backlog(&self) -> usize;
    fn takes_data(&self) -> bool;
    /// Each side has said that it will send no more, though a backlog may remain.
    fn both_sides_finished(&self) -> bool;
    fn needs_no_stream(&self) -> bool;
}

/// All of a connection's state.
pub struct Relay<S = App> {
    app: S,
    sender: Sender,
    receiver: Receiver,
    /// Streams that this one has been moved to, read in turn as each earlier one ends.
    successors: VecDeque<Receiver>,
    allowance: Allowance,
    review: Option<Pin<Box<Sleep>>>,
    window: Window,
    lease: Lease,
    /// At the source.
    gauge: Option<BulkGauge>,
    pass: Pass,
    node: &'static Node,
}

/// What entitles a connection to stay open.
pub struct Pass {
    pub share: Share,
    pub permission: Permission,
    /// At the source, for a connection to a Service.
    pub place: Option<Place>,
}

impl Pass {
    /// What the server did first: answer, or reset the connection.
    fn record(&mut self, answered: bool) {
        if let Some(place) = &mut self.place {
            place.record(answered);
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Stop {
    /// Closed both ways, or reset by either application.
    Ended,
    /// The tunnel failed, the peer broke the protocol or a limit, or policy no longer allows it.
    Broken,
    /// The source goes on with the stream that it opened with this ticket.
    Moved(u32),
    /// It has turned out to be a bulk flow, and is to be run again. Only the source is told, at each megabyte.
    Bulk,
}

impl<S: Side> Relay<S> {
    pub fn new(
        node: &'static Node,
        app: S,
        Pipe { sender, receiver }: Pipe,
        allowance: Allowance,
        pass: Pass,
    ) -> Self {
        Self {
            app,
            sender,
            receiver,
            successors: VecDeque::new(),
            allowance,
            review: None,
            window: Window::default(),
            lease: node.budget.lease(pass.share.account()),
            gauge: None,
            pass,
            node,
        }
    }

    /// Nothing is lost if this is cancelled and run again.
    pub async fn run(&mut self) -> Stop {
        let permission = self.pass.permission.clone();
        let relayed = poll_fn(|cx| match self.poll_inward(cx) {
            Poll::Pending => self.poll_outward(cx),
            stopped => stopped,
        });
        permission.while_held(relayed).await.unwrap_or(Stop::Broken)
    }

    pub fn watch_for_bulk(&mut self, watch: bool) {
        self.gauge = watch.then(BulkGauge::default);
    }

    pub fn pass(&self) -> &Pass {
        &self.pass
    }

    /// At the source: sends on `pipe` from now on, and reads it once the old stream has caught up.
    pub fn move_to(&mut self, pipe: Pipe, ticket: u32) {
        std::mem::replace(&mut self.sender, pipe.sender).end(Some(Frame::Move(ticket)));
        self.successors.push_back(pipe.receiver);
    }

    /// At the source: sends nothing more, since another proxy will. It is run until it has [`Stop::Moved`].
    pub fn leave(&mut self, ticket: u32) {
        self.sender.end(Some(Frame::Move(ticket)));
    }

    /// Takes everything the stream has, whether or not the application reads: credit bounds how much.
    fn poll_inward(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        let mut ahead = None;
        // With both FINs exchanged the stream has no more to say, and may close.
        while !self.app.both_sides_finished() {
            let Poll::Ready(frame) = ahead.take().unwrap_or_else(|| self.receiver.poll_frame(cx)) else {
                break;
            };
            ahead = matches!(frame, Some(Frame::Data { .. })).then(|| self.receiver.poll_frame(cx));
            let next = if let Some(Poll::Ready(next)) = &ahead { next.as_ref() } else { None };
            if let Some(stop) = frame.map_or(Some(Stop::Broken), |frame| self.receive(frame, next)) {
                // What came before a reset, a FIN included, is passed on as far as the socket takes it.
                self.app.poll_flush(cx);
                return Poll::Ready(stop);
            }
        }
        self.app.poll_flush(cx);

        let waiting = self.receiver.held()
            + self.successors.iter_mut().map(|stream| stream.set_aside(cx)).sum::<usize>();
        if !self.pass.share.set_unread(self.app.backlog() + waiting) {
            self.node.metrics.limit_reached("Memory");
            return Poll::Ready(Stop::Broken);
        }
        if self.app.takes_data()
            && self.sender.poll_room(cx) > 0
            && let Some(credit) =
                self.window.grant(self.app.backlog(), || self.lease.budget(self.receiver.reach()))
        {
            self.sender.send(Frame::Credit(credit));
        }
        self.lease.set(if self.app.takes_data() { self.window.charge() } else { self.app.backlog() });
        Poll::Pending
    }

    fn receive(&mut self, frame: Frame, next: Option<&Frame>) -> Option<Stop> {
        if matches!(frame, Frame::Data { .. } | Frame::Fin | Frame::Reset) {
            self.pass.record(frame != Frame::Reset);
        }
        let in_order = match frame {
            Frame::Data { ref bytes, starved } => {
                self.gauge.iter_mut().for_each(|gauge| gauge.add(bytes.len()));
                self.window.received(bytes.len(), starved).is_ok() && self.app.deliver_before(frame, next)
            }
            Frame::Fin => self.app.deliver(frame),
            Frame::Reset => return Some(Stop::Ended),
            Frame::Credit(bytes) => {
                self.allowance.granted(bytes);
                true
            }
            Frame::Return(bytes) => self.window.returned(bytes).is_ok(),
            Frame::Move(ticket) => match self.successors.pop_front() {
                Some(next) => {
                    self.receiver = next;
                    true
                }
                None => return Some(Stop::Moved(ticket)),
            },
        };
        (!in_order).then_some(Stop::Broken)
    }

    fn poll_outward(&mut self, cx: &mut Context<'_>) -> Poll<Stop> {
        for turn in 1..=READS_PER_TURN {
            // Even a reset is then for the next proxy to find.
            if self.sender.has_ended() {
                break;
            }
            // A long path may be a slow one, where other streams would wait behind a large frame.
            let largest = if self.receiver.reach() > 0 { buffer::SIZE } else { usize::MAX };
            let limit = self.sender.poll_room(cx).min(self.allowance.available()).min(largest);
            let Poll::Ready(frame) = self.app.poll_frame(cx, limit) else { break };
            let frame = client::paid_for(frame, &mut self.allowance);
            if let (Some(gauge), Frame::Data { bytes, .. }) = (&mut self.gauge, &frame) {
                gauge.add(bytes.len());
            }
            if self.app.needs_no_stream() {
                self.sender.end(Some(frame));
                break;
            }
            self.sender.send(frame);
            if turn == READS_PER_TURN {
                cx.waker().wake_by_ref();
            }
        }
        if self.app.needs_no_stream() {
            return Poll::Ready(Stop::Ended);
        }
        self.poll_review(cx);
        if self.gauge.as_mut().is_some_and(|gauge| gauge.is_bulk(Instant::now)) {
            Poll::Ready(Stop::Bulk)
        } else {
            Poll::Pending
        }
    }

    fn poll_review(&mut self, cx: &mut Context<'_>) {
        while self.allowance.needs_review() && self.sender.poll_room(cx) > 0 {
            if self
                .review
                .get_or_insert_with(|| Box::pin(sleep(CREDIT_REVIEW)))
                .as_mut()
                .poll(cx)
                .is_pending()
            {
                return;
            }
            self.review = None;
            if let Some(spare) = self.allowance.review() {
                self.sender.send(Frame::Return(spare));
            }
        }
    }
}

impl Relay {
    /// Closes the application's socket: with a reset, unless both directions ended in order. At the
    /// destination, returns the ticket of a move that came too late to be made.
    pub fn close(self, stop: Stop) -> impl Future<Output = Option<u32>> {
        let Self { app, sender, receiver, successors, pass, lease, node, .. } = self;
        let (last_bytes, share) = if stop == Stop::Ended && app.both_sides_finished() && !app.is_over() {
            (Some(Box::pin(splice(node, vec![app], pass).map(|()| drop(lease)))), None)
        } else {
            app.close();
            (None, Some(pass.share))
        };
        let ended = async move {
            // A peer that never ends the stream goes on paying for it.
            let _share = share;
            if stop == Stop::Ended { end_stream(sender, receiver, successors).await } else { None }
        };
        join(ended, OptionFuture::from(last_bytes)).map(|(ticket, _)| ticket)
    }

    /// After [`Stop::Moved`].
    pub fn detach(mut self, ticket: u32) -> Detached {
        self.leave(ticket);
        let Self { app, allowance, window, lease, pass, .. } = self;
        Detached { app, allowance, window, lease, pass }
    }
}

impl Relay<Local> {
    /// After [`Stop::Ended`].
    pub async fn finish(self) {
        end_stream(self.sender, self.receiver, self.successors).await;
    }

    /// The stream goes on with an application's socket.
    pub fn for_app(self, app: App, place: Option<Place>) -> Relay {
        let Self {
            sender, receiver, successors, allowance, review, window, lease, gauge, pass, node, ..
        } = self;
        Relay {
            app,
            sender,
            receiver,
            successors,
            allowance,
            review,
            window,
            lease,
            gauge,
            pass: Pass { place, ..pass },
            node,
        }
    }
}

/// Dropping a stream that the peer has not ended would cancel it, and lose what is still queued.
async fn end_stream(
    mut sender: Sender,
    mut receiver: Receiver,
    mut successors: VecDeque<Receiver>,
) -> Option<u32> {
    sender.end(None);
    loop {
        if let Frame::Move(ticket) = poll_fn(|cx| receiver.poll_frame(cx)).await? {
            let Some(next) = successors.pop_front() else { return Some(ticket) };
            receiver = next;
        }
    }
}
