//! Keeping a worker awake between two messages, where [`causeway_model::linger`] finds that worth it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use causeway_model::linger::Linger;
use tokio::sync::Notify;

thread_local! {
    static HAS_WORKED: Cell<bool> = const { Cell::new(false) };
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

struct Watch {
    linger: Linger,
    idle_since: Instant,
    /// When it last asked the kernel for work.
    looked: Instant,
    lingers: bool,
    start: Rc<Notify>,
}

pub fn note_work() {
    HAS_WORKED.set(true);
}

pub fn note_bulk() {
    with_watch(|watch, now| watch.linger.carried_bulk(now));
}

/// For the runtime to call when it has nothing to do. It does not sleep if this wakes a task.
pub fn before_sleep() {
    if HAS_WORKED.take() {
        with_watch(|watch, now| {
            watch.linger.waited(watch.looked.saturating_duration_since(watch.idle_since), watch.lingers);
            watch.linger.worked(now - watch.looked, now);
            (watch.idle_since, watch.lingers) = (now, watch.linger.is_worth_it(now));
            if watch.lingers {
                watch.start.notify_one();
            }
        });
    }
}

pub fn after_sleep() {
    with_watch(|watch, now| watch.looked = now);
}

pub async fn keep(limit: Duration) {
    let (start, now) = (Rc::new(Notify::new()), Instant::now());
    let linger = Linger::new(limit);
    WATCH.set(Some(Watch { linger, idle_since: now, looked: now, lingers: false, start: start.clone() }));
    loop {
        start.notified().await;
        let mut is_due = false;
        loop {
            // It returns once the kernel has been asked for news, and the tasks that have any have run.
            tokio::task::yield_now().await;
            if is_due || HAS_WORKED.get() {
                break;
            }
            // The process that is to answer may be waiting for this very core.
            std::thread::yield_now();
            with_watch(|watch, now| {
                watch.linger.yielded(now - std::mem::replace(&mut watch.looked, now), now);
                is_due = now >= watch.idle_since + limit;
            });
        }
    }
}

fn with_watch(work: impl FnOnce(&mut Watch, Instant)) {
    WATCH.with_borrow_mut(|watch| watch.as_mut().map(|watch| work(watch, Instant::now())));
}
