//! The loads that wrk cannot make: a fixed rate, many pods at once, and idle connections.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::ensure;
use causeway_lab::bench::percentile;
use causeway_lab::programs::ask;
use causeway_lab::{Host, usage};

use crate::contenders::{Contender, HTTP};
use crate::loads::{KEEP_ALIVE, cpu_seconds, wrk};

const PACED_CONNECTIONS: u32 = 4;
/// Between the requests of each.
const PERIOD: Duration = Duration::from_millis(2);
const IDLE_CONNECTIONS: usize = 3000;
const AFTER_A_BURST: Duration = Duration::from_secs(15);

/// Runs `work` for each route, on a thread of its own inside its client.
fn on_each<T: Send>(
    routes: &[(&Host, Ipv4Addr)],
    work: impl Fn(u32, Ipv4Addr) -> io::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    scope(|scope| {
        let (work, numbered) = (&work, (0..).zip(routes));
        let threads: Vec<_> = numbered
            .map(|(number, (client, to))| scope.spawn(move || client.run(|| work(number, *to))))
            .collect();
        threads.into_iter().map(|thread| Ok(thread.join().expect("callers do not panic")?)).collect()
    })
}

fn call(to: Ipv4Addr) -> io::Result<TcpStream> {
    TcpStream::connect((to, HTTP)).and_then(|stream| ask(&stream).map(|()| stream))
}

/// A request that has to wait for the one before it is timed from when it was due.
pub fn fixed_rate(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    let start = Instant::now() + Duration::from_millis(100);
    let routes = [(&*contender.client, contender.address); PACED_CONNECTIONS as usize];
    let before = cpu_seconds(contender)?;
    let times = on_each(&routes, |number, to| {
        let (stream, first) = (call(to)?, start + PERIOD * number / PACED_CONNECTIONS);
        let timed = |due: Instant| {
            let started = due.checked_duration_since(Instant::now()).map_or(due, |early| {
                sleep(early);
                Instant::now()
            });
            ask(&stream).map(|()| started.elapsed())
        };
        let end = start + Duration::from_secs(seconds as u64);
        (0..)
            .map(|turn| first + PERIOD * turn)
            .take_while(|due| *due < end)
            .map(timed)
            .collect::<io::Result<Vec<_>>>()
    })?;
    let times = times.concat();
    let [median, tail] = [50, 99].map(|percent| percentile(&times, percent).as_secs_f64() * 1e6);
    Ok(vec![median, tail, (cpu_seconds(contender)? - before) * 1e6 / times.len() as f64])
}

pub fn warm_pairs(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    let routes = contender.pairs();
    on_each(&routes, |_, to| call(to))?;
    let (before, end) = (cpu_seconds(contender)?, Instant::now() + Duration::from_secs(seconds as u64));
    let counts = on_each(&routes, |_, to| {
        let stream = call(to)?;
        (1..).take_while(|_| Instant::now() < end).try_fold(0, |_, count| ask(&stream).map(|()| count))
    })?;
    let requests = f64::from(counts.iter().sum::<u32>());
    Ok(vec![requests / seconds as f64, (cpu_seconds(contender)? - before) * 1e6 / requests])
}

pub fn cold_pairs(contender: &Contender, _: usize) -> anyhow::Result<Vec<f64>> {
    let routes = contender.pairs();
    on_each(&routes, |_, to| call(to))?;
    let killed = contender.kill_tunnels()?;
    ensure!(
        contender.tunnel_ends.is_empty() || killed >= routes.len(),
        "`ss --kill` found only {killed} tunnels"
    );
    let (before, start) = (cpu_seconds(contender)?, Instant::now() + Duration::from_millis(50));
    let answered = on_each(&routes, |_, to| {
        sleep(start.saturating_duration_since(Instant::now()));
        call(to).map(|_| start.elapsed())
    })?;
    let last = answered.into_iter().max().unwrap_or_default();
    Ok(vec![last.as_secs_f64() * 1e3, (cpu_seconds(contender)? - before) * 1e6 / routes.len() as f64])
}

/// Of each proxy. It means something only the first time, before any other load.
pub fn memory(contender: &Contender, seconds: usize) -> anyhow::Result<Vec<f64>> {
    if contender.proxies.is_empty() {
        return Ok(vec![0.0; 4]);
    }
    let average = |field| {
        let all =
            contender.proxies.iter().map(|id| usage::memory(*id, field)).sum::<anyhow::Result<usize>>()?;
        anyhow::Ok(all as f64 / contender.proxies.len() as f64)
    };
    let resident = |pause| {
        sleep(pause);
        average("VmRSS")
    };
    let (at_rest, data) = (resident(Duration::from_secs(2))?, average("RssAnon")?);
    let open = || (0..IDLE_CONNECTIONS).map(|_| call(contender.address)).collect::<io::Result<Vec<_>>>();
    let idle = contender.client.run(open)?;
    let each = (resident(Duration::from_secs(2))? - at_rest) / idle.len() as f64;
    drop(idle);
    wrk(contender, seconds, 1000, "/100000", KEEP_ALIVE)?;
    Ok(vec![at_rest / 1e6, data / 1e6, each / 1e3, resident(AFTER_A_BURST)? / 1e6])
}
