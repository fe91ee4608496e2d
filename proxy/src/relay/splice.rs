//! Joining two sockets on this node, with no tunnel between them.

use std::future::poll_fn;
use std::task::{Context, Poll};

use causeway_wire::frame::Frame;

use super::{App, READS_PER_TURN};

pub async fn splice(mut client: App, mut server: App) {
    poll_fn(|cx| {
        pump(cx, &mut client, &mut server);
        pump(cx, &mut server, &mut client);
        let over = client.was_reset() || server.was_reset() || (client.is_over() && server.is_over());
        if over { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    client.close();
    server.close();
}

fn pump(cx: &mut Context<'_>, from: &mut App, to: &mut App) {
    for _ in 0..READS_PER_TURN {
        to.poll_flush(cx);
        match from.poll_frame(cx, if to.backlog() == 0 { usize::MAX } else { 0 }) {
            Poll::Pending | Poll::Ready(Frame::Reset) => return,
            Poll::Ready(frame) => to.deliver(frame),
        };
    }
    cx.waker().wake_by_ref();
}
