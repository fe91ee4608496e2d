//! Sharing a worker's time among namespaces.
//!
//! Each task belongs to a namespace's lane, which it inherits from the task that spawned it. While more than one
//! lane is in use, each gets a quantum in every round, and its other tasks wait in its own queue and not in the
//! runtime's. So a namespace with a thousand busy connections delays another by one quantum.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use causeway_model::turns::{Contention, Credit};
use causeway_model::{Namespace, spread};
use tokio::task::{spawn_local, yield_now};

use crate::linger;

thread_local! {
    /// That of the task being polled.
    static CURRENT: Cell<Option<Rc<Lane>>> = const { Cell::new(None) };
}

/// One worker's.
pub struct Lanes {
    all: RefCell<HashMap<u64, Weak<Lane>>>,
    contention: Cell<Contention>,
    /// Tells other workers [`Contention::sole_user`].
    sole_user: &'static AtomicU64,
}

struct Lane {
    id: u64,
    lanes: &'static Lanes,
    credit: Cell<Credit>,
    waiting: RefCell<VecDeque<Waker>>,
    /// Tickets below this have been called.
    called: Cell<u64>,
    in_rounds: Cell<bool>,
}

pin_project_lite::pin_project! {
    struct Task<F> {
        #[pin]
        work: F,
        lane: Option<Rc<Lane>>,
        ticket: Option<u64>,
    }
}

pub fn spawn(work: impl Future<Output = ()> + 'static) {
    spawn_local(Task { work, lane: current(), ticket: None });
}

/// It is in no lane, unless it or `start` enters one.
pub fn spawn_afresh<F: Future<Output = ()> + 'static>(start: impl FnOnce() -> F) {
    spawn_local(Task { work: start(), lane: CURRENT.take(), ticket: None });
}

/// Whether other namespaces than the running task's have used this worker lately.
pub fn is_contended() -> bool {
    current().is_some_and(|lane| lane.lanes.contention.get().sole_user() == 0)
}

fn current() -> Option<Rc<Lane>> {
    let lane = CURRENT.take();
    CURRENT.set(lane.clone());
    lane
}

pub fn lane_id(namespace: &Namespace) -> u64 {
    spread(namespace) | 1
}

impl Lanes {
    pub fn new(sole_user: &'static AtomicU64) -> Self {
        Self { all: RefCell::default(), contention: Cell::default(), sole_user }
    }

    /// From now on the running task, and those that it spawns, use this namespace's time.
    pub fn enter(&'static self, namespace: &Namespace) {
        let (id, mut all) = (lane_id(namespace), self.all.borrow_mut());
        let lane = all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (credit, waiting, called, in_rounds) = Default::default();
            let lane = Rc::new(Lane { id, lanes: self, credit, waiting, called, in_rounds });
            all.retain(|_, lane| lane.strong_count() > 0);
            all.insert(id, Rc::downgrade(&lane));
            lane
        });
        CURRENT.set(Some(lane));
    }
}

impl Lane {
    /// The time, if this turn is to be paid for.
    fn start_clock(&self) -> Option<Instant> {
        let Lanes { contention, sole_user, .. } = self.lanes;
        let mut state = contention.get();
        let now = state.note(self.id, Instant::now);
        if contention.replace(state).sole_user() != state.sole_user() {
            sole_user.store(state.sole_user(), Relaxed);
        }
        now.or_else(|| self.in_rounds.get().then(Instant::now))
    }

    /// Returns whether the task may run now. If not, it is woken when it may.
    fn admit(self: &Rc<Self>, ticket: &mut Option<u64>, cx: &Context<'_>, now: Instant) -> bool {
        if ticket.is_some() {
            return ticket.take_if(|ticket| *ticket < self.called.get()).is_some();
        }
        let mut waiting = self.waiting.borrow_mut();
        if waiting.is_empty() {
            self.credit.update(|credit| credit.rested(now));
            if self.credit.get().is_left() {
                return true;
            }
        }
        *ticket = Some(self.called.get() + waiting.len() as u64);
        waiting.push_back(cx.waker().clone());
        self.start_rounds();
        false
    }

    fn call_next(&self) {
        if self.credit.get().is_left()
            && let Some(next) = self.waiting.borrow_mut().pop_front()
        {
            self.called.update(|called| called + 1);
            next.wake();
        }
    }

    fn start_rounds(self: &Rc<Self>) {
        if self.in_rounds.replace(true) {
            return;
        }
        let lane = self.clone();
        spawn_local(async move {
            while !lane.waiting.borrow().is_empty() {
                // It returns once all else that can run has, and the kernel has been asked for news.
                yield_now().await;
                lane.credit.update(Credit::renewed);
                lane.call_next();
            }
            lane.in_rounds.set(false);
        });
    }
}

impl<F: Future<Output = ()>> Future for Task<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let task = self.project();
        let timed = task.lane.as_ref().and_then(|lane| Some((lane.start_clock()?, lane.clone())));
        match &timed {
            Some((now, lane)) if !lane.admit(task.ticket, cx, *now) => return Poll::Pending,
            _ => *task.ticket = None,
        }
        linger::note_work();
        CURRENT.set(task.lane.take());
        let outcome = task.work.poll(cx);
        *task.lane = CURRENT.take();
        if let Some((started, lane)) = timed {
            lane.credit.update(|credit| credit.spent(started, Instant::now()));
            lane.call_next();
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A task of a flood is always ready, and each of its turns outlasts a quantum.
    #[test]
    fn a_quiet_namespace_waits_for_one_task_of_a_flood_and_the_flood_still_finishes() {
        static SOLE_USER: AtomicU64 = AtomicU64::new(0);
        let (lanes, turns) = (&*Box::leak(Box::new(Lanes::new(&SOLE_USER))), Rc::new(Cell::new(0)));
        let (finished, waits) = (Rc::new(Cell::new(0)), Rc::new(RefCell::new(Vec::new())));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build_local(Default::default())
            .unwrap();
        runtime.block_on(async {
            lanes.enter(&"quiet".parse().unwrap());
            let (seen, noted) = (turns.clone(), waits.clone());
            spawn(async move {
                loop {
                    let before = seen.get();
                    yield_now().await;
                    noted.borrow_mut().push(seen.get() - before);
                }
            });
            lanes.enter(&"flood".parse().unwrap());
            for (turns, finished) in std::iter::repeat_n((turns.clone(), finished.clone()), 200) {
                spawn(async move {
                    for _ in 0..3 {
                        std::thread::sleep(Duration::from_micros(100));
                        turns.update(|turns| turns + 1);
                        yield_now().await;
                    }
                    finished.update(|count| count + 1);
                });
            }
            while finished.get() < 200 {
                yield_now().await;
            }
        });
        // Stalls of this thread can put the quiet one in debt too, for some rounds.
        assert!(waits.borrow().iter().all(|turns| *turns < 30), "{:?}", waits.borrow().iter().max());
        assert!(waits.borrow().iter().sum::<usize>() > 500);
    }
}
