//! Joining two sockets on this node, with no tunnel between them.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use causeway_wire::frame::Frame;
use tokio::time::sleep;

use super::{App, Pass, READS_PER_TURN, Side};
use crate::buffer;
use crate::node::Node;

const SHORT: usize = 16 << 10;
/// It bounds what is held for a reader that stalls.
const LONGEST: usize = buffer::payload(2 * buffer::SIZE);

/// A single application has only its backlog to be given.
pub async fn splice(node: &Node, mut apps: Vec<App>, mut pass: Pass) {
    let (permission, mut refused) = (pass.permission.clone(), false);
    loop {
        let spliced = poll_fn(|cx| {
            match &mut apps[..] {
                [client, server] => {
                    pump(cx, client, server);
                    let answered = pump(cx, server, client);
                    if answered || server.was_reset() {
                        pass.record(answered);
                    }
                }
                last => last.iter_mut().for_each(|app| {
                    app.poll_flush(cx);
                    let _ = app.poll_frame(cx, 0);
                }),
            }
            if apps.iter().any(App::was_reset) || apps.iter().all(App::is_over) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        let superseded = async {
            if refused {
                Box::pin(sleep(Duration::from_secs(1))).await;
            }
            node.succession.superseded().await
        };
        tokio::select! {
            biased;
            _ = permission.while_held(spliced) => return apps.into_iter().for_each(App::close),
            () = superseded => refused = true,
        }
        if let Some(successor) = node.succession.successor()
            && Box::pin(successor.give(&apps, &pass, None)).await
        {
            return;
        }
    }
}

/// Returns whether anything was passed on.
pub(super) fn pump(cx: &mut Context<'_>, from: &mut impl Side, to: &mut impl Side) -> bool {
    for turn in 0..READS_PER_TURN {
        to.poll_flush(cx);
        match from.poll_frame(cx, if to.backlog() == 0 { LONGEST } else { 0 }) {
            Poll::Pending | Poll::Ready(Frame::Reset) => return turn > 0,
            // A short message is often the last, and its FIN can share its packet.
            Poll::Ready(frame) if matches!(&frame, Frame::Data { bytes, .. } if bytes.len() < SHORT) => {
                let next = match from.poll_frame(cx, SHORT) {
                    Poll::Pending | Poll::Ready(Frame::Reset) => None,
                    Poll::Ready(next) => Some(next),
                };
                to.deliver_before(frame, next.as_ref());
                next.into_iter().for_each(|next| _ = to.deliver(next));
            }
            Poll::Ready(frame) => {
                let is_turns_worth =
                    matches!(&frame, Frame::Data { bytes, .. } if bytes.len() > buffer::SIZE);
                to.deliver(frame);
                if is_turns_worth {
                    break;
                }
            }
        }
    }
    to.poll_flush(cx);
    cx.waker().wake_by_ref();
    true
}
