//! Worker threads. Each is a single-threaded runtime with its own tunnels, so that a stream and its tunnel
//! share a thread and many streams' frames leave in one write.

use std::cell::Cell;
use std::fmt;
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use causeway_model::placement::{choose_worker, shard};
use causeway_model::{Identity, Namespace, NodeName, Route, spread};
use causeway_wire::throttle::Throttle;
use nix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::fair::{self, Lanes};
use crate::http::Callers;
use crate::linger;
use crate::meters::{Meter, Meters};
use crate::node::Node;
use crate::tunnel::Pool;
use crate::tunnel::quic::Dialers;

const CPU_SAMPLE: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&'static Worker) + Send>;

pub struct Workers(Vec<Handle>);

// Aligned so that workers do not share a cache line.
#[repr(align(128))]
struct Handle {
    jobs: UnboundedSender<Job>,
    connections: AtomicUsize,
    /// The lane of the only namespace to have used it lately, or 0.
    sole_user: AtomicU64,
    meters: Meters,
}

/// The workers that one namespace may use however busy the others are.
pub struct Shard {
    pub namespace: Namespace,
    pub lane: u64,
    workers: Vec<usize>,
    /// Pods of one identity share a worker, and so its tunnels.
    pub home: usize,
}

pub struct Launch(Vec<UnboundedReceiver<Job>>);

/// Counts as one connection on a worker until dropped.
pub struct Seat(&'static AtomicUsize);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Workers {
    pub fn new(count: NonZeroUsize) -> (Self, Launch) {
        let channels = (0..count.get()).map(|_| unbounded_channel());
        let (handles, inboxes) = channels
            .map(|(jobs, inbox)| {
                (
                    Handle {
                        jobs,
                        connections: AtomicUsize::new(0),
                        sole_user: AtomicU64::new(0),
                        meters: Meters::default(),
                    },
                    inbox,
                )
            })
            .unzip();
        (Self(handles), Launch(inboxes))
    }

    pub fn shard(&self, node: &NodeName, caller: &Identity) -> Shard {
        let (namespace, workers) =
            (caller.namespace.clone(), shard((node, &caller.namespace), 0..self.0.len()));
        Shard {
            lane: fair::lane_id(&namespace),
            namespace,
            home: workers[spread(caller) as usize % workers.len()],
            workers,
        }
    }

    pub fn meters(&self) -> impl Iterator<Item = &Meters> {
        self.0.iter().map(|handle| &handle.meters)
    }

    pub fn idlest(&self) -> usize {
        self.connections().enumerate().min_by_key(|(_, count)| *count).map_or(0, |(index, _)| index)
    }

    pub fn idlest_for(&self, shard: &Shard) -> usize {
        let by_load = |(index, count): &(usize, usize)| (*count, *index != shard.home);
        self.open_to(shard).min_by_key(by_load).map_or(shard.home, |(index, _)| index)
    }

    /// With their counts of connections. Beyond its shard, a namespace gets only workers that no other is using.
    fn open_to(&self, shard: &Shard) -> impl Iterator<Item = (usize, usize)> + Clone {
        self.connections().enumerate().filter(|(index, count)| {
            *count == 0
                || shard.workers.contains(index)
                || self.0[*index].sole_user.load(Relaxed) == shard.lane
        })
    }

    pub fn are_idle(&self) -> bool {
        self.connections().all(|count| count == 0)
    }

    pub fn seat(&'static self, index: usize) -> Seat {
        self.0[index].connections.fetch_add(1, Relaxed);
        Seat(&self.0[index].connections)
    }

    pub fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        index: usize,
        task: impl FnOnce(&'static Worker) -> F + Send + 'static,
    ) {
        // Workers stop only with the process.
        let _ = self.0[index].jobs.send(Box::new(|worker| fair::spawn_afresh(|| task(worker))));
    }

    fn connections(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter().map(|handle| handle.connections.load(Relaxed))
    }
}

impl Launch {
    pub fn start(self, node: &'static Node) -> io::Result<()> {
        for (index, mut inbox) in self.0.into_iter().enumerate() {
            let (report, started) = std::sync::mpsc::channel();
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                // A long turn between polls lets more streams join each write.
                let runtime = match Builder::new_current_thread()
                    .enable_all()
                    .event_interval(255)
                    .on_thread_park(linger::before_sleep)
                    .on_thread_unpark(linger::after_sleep)
                    .build_local(LocalOptions::default())
                {
                    Ok(runtime) => runtime,
                    Err(error) => return drop(report.send(error)),
                };
                drop(report);
                let now = Instant::now();
                let worker = Worker {
                    node,
                    index,
                    pool: Pool::default(),
                    dialers: Dialers::default(),
                    callers: Callers::default(),
                    lanes: Lanes::new(&node.workers.0[index].sole_user),
                    cpu: Cell::new((now, Duration::ZERO, 0.0)),
                    warnings: Throttle::default(),
                };
                let worker = &*Box::leak(Box::new(worker));
                runtime.block_on(async {
                    tokio::spawn(crate::memory::give_back_when_quiet());
                    if !node.config.busy_wait.is_zero() {
                        tokio::task::spawn_local(linger::keep(node.config.busy_wait));
                    }
                    while let Some(job) = inbox.recv().await {
                        job(worker);
                    }
                });
            })?;
            if let Ok(error) = started.recv() {
                return Err(error);
            }
        }
        Ok(())
    }
}

pub fn thread_cpu() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

pub struct Worker {
    pub node: &'static Node,
    pub index: usize,
    pub pool: Pool,
    pub dialers: Dialers,
    pub callers: Callers,
    pub lanes: Lanes,
    /// When the thread's CPU time was last read, that reading, and the share of a core it showed.
    cpu: Cell<(Instant, Duration, f32)>,
    warnings: Throttle,
}

impl Worker {
    pub fn seat(&self) -> Seat {
        self.node.workers.seat(self.index)
    }

    /// The worker for a new connection from a caller whose home this is.
    pub fn place(&self, shard: &Shard) -> usize {
        let (sampled, used, mut share) = self.cpu.get();
        let elapsed = sampled.elapsed();
        if elapsed >= CPU_SAMPLE {
            let now_used = thread_cpu();
            share = now_used.saturating_sub(used).div_duration_f32(elapsed);
            self.cpu.set((sampled + elapsed, now_used, share));
        }
        choose_worker(self.index, share, self.node.workers.open_to(shard))
    }

    pub fn meter(&self, route: &Route, caller: &Shard) -> Arc<Meter> {
        self.node.workers.0[self.index].meters.of(route, caller)
    }

    /// For trouble that can come at the rate of connections.
    pub fn warn(&self, message: fmt::Arguments<'_>) {
        self.warnings.warn(message);
    }

    /// Rests after a failed `accept`, which would otherwise spin while descriptors are short.
    pub async fn rest(&self, error: io::Error) {
        self.warn(format_args!("cannot accept a connection: {error}"));
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
