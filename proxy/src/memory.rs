//! Giving memory back after a burst. The allocator does that by itself only while a thread goes on allocating.

use std::time::Duration;

use crate::buffer;
use crate::worker::thread_cpu;

const REVIEW: Duration = Duration::from_secs(2);
/// A thread that uses less than this between two reviews is quiet.
const QUIET: Duration = Duration::from_millis(100);

/// For the calling thread.
pub async fn give_back_when_quiet() {
    loop {
        let before = thread_cpu();
        tokio::time::sleep(REVIEW).await;
        if thread_cpu().saturating_sub(before) < QUIET {
            buffer::drop_spares();
            mimalloc::collect(true);
        }
    }
}
