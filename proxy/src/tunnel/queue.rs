//! The frames that a stream has sent and its tunnel has not taken yet.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Context;

use bytes::Buf;
use causeway_model::limits::Pressure;
use causeway_wire::frame::Encoded;
use futures_util::task::AtomicWaker;

use crate::buffer;
use crate::quota::Account;

/// What a frame costs beside its bytes.
const OVERHEAD: usize = 256;
const THROTTLED_FRAME: usize = 4 << 10;

pub struct Queue {
    account: Arc<Account>,
    bytes: AtomicUsize,
    waiting: AtomicWaker,
}

/// Leaves its queue when dropped.
pub struct Queued {
    frame: Encoded,
    cost: usize,
    queue: Arc<Queue>,
}

impl Queue {
    pub fn new(account: &Arc<Account>) -> Arc<Self> {
        Arc::new(Self { account: account.clone(), bytes: AtomicUsize::new(0), waiting: AtomicWaker::new() })
    }

    pub fn add(self: &Arc<Self>, frame: Encoded) -> Queued {
        let cost = frame.remaining() + OVERHEAD;
        self.bytes.fetch_add(cost, Relaxed);
        self.account.add_bytes(cost);
        Queued { frame, cost, queue: self.clone() }
    }

    /// A stream and its tunnel share a thread, so nothing leaves the queue between the look and the waiting.
    pub fn poll_room(&self, cx: &mut Context<'_>) -> usize {
        let room = match (self.account.pressure(), self.bytes.load(Relaxed)) {
            (Pressure::None, queued) if queued < buffer::SIZE => buffer::BULK_SIZE,
            (_, 0) => THROTTLED_FRAME,
            _ => 0,
        };
        if room == 0 {
            self.waiting.register(cx.waker());
        }
        room
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.queue.bytes.fetch_sub(self.cost, Relaxed);
        self.queue.account.add_bytes(self.cost.wrapping_neg());
        self.queue.waiting.wake();
    }
}

impl Buf for Queued {
    fn remaining(&self) -> usize {
        self.frame.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.frame.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slots: &mut [IoSlice<'a>]) -> usize {
        self.frame.chunks_vectored(slots)
    }

    fn advance(&mut self, count: usize) {
        self.frame.advance(count);
    }
}
