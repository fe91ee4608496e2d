//! Backpressure, memory and descriptors.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::support::*;

const FIREHOSE: u16 = 8081;

fn descriptors(lab: &Lab) -> Vec<usize> {
    let count = |cluster: &Cluster| {
        fs::read_dir(format!("/proc/{}/fd", cluster.nodes[0].proxy.id().unwrap())).unwrap().count()
    };
    lab.clusters.iter().map(count).collect()
}

/// In the proxy's own sockets in that pod, which its budget does not count.
fn assert_little_is_unread(pod: &Pod, filter: &str, count: usize) -> Result<()> {
    let unread = eventually("every socket to hold something", || {
        let sockets = output(pod.command("ss").args(["-Htn", "state", "established", filter]))?;
        let queue = |line: &str| line.split_whitespace().next().unwrap_or_default().parse();
        let unread = sockets.lines().map(queue).collect::<Result<Vec<usize>, _>>()?;
        ensure!(unread.len() == count && !unread.contains(&0), "{unread:?}");
        Ok(unread)
    })?;
    ensure!(unread.iter().all(|bytes| *bytes <= 1 << 20), "{unread:?}");
    Ok(())
}

#[test]
fn a_stalled_upload_leaves_little_in_the_kernel() {
    sandboxed(|| {
        let Across { lab: _lab, web, cart, service } = Across::start(&[PORT])?;
        serve(&cart, PORT, |stream| {
            std::io::copy(&mut (&stream).take(64 << 20), &mut std::io::sink())?;
            loop {
                std::thread::park();
            }
        });
        let mut stream = eventually("the Service", || Ok(connect(&web, (service, PORT))?))?;
        let block = noise(1, 1 << 20);
        stream.set_write_timeout(Some(PATIENCE))?;
        (0..64).try_for_each(|_| stream.write_all(&block))?;
        stream.set_write_timeout(Some(Duration::from_secs(2)))?;
        while stream.write_all(&block).is_ok() {}
        assert_little_is_unread(&web, "sport = :15001", 1)
    });
}

#[test]
fn stalled_readers_hold_up_nothing_and_stay_within_the_budget() {
    over_both(|| {
        const BUDGET_MIB: usize = 32;
        let plan = Plan {
            proxy_args: vec!["--buffer-budget=32", "--workers=1"],
            ..plan(&[("uksouth", 1), ("eastus2", 1)])
        };
        let Across { lab, web, cart, service } = Across::start_with(plan, &[PORT, FIREHOSE])?;
        let (sent, block) = (Arc::new(AtomicUsize::new(0)), Arc::new(noise(1, 1 << 16)));
        let (counter, payload) = (sent.clone(), block.clone());
        // Every test shares one kernel's memory for TCP, which the applications' own buffers could use up.
        web.sysctl("net/ipv4/tcp_rmem", "4096 131072 1048576")?;
        serve(&cart, FIREHOSE, move |mut stream| {
            stream.set_write_timeout(None)?;
            socket2::SockRef::from(&stream).set_send_buffer_size(256 << 10)?;
            loop {
                stream.write_all(&payload)?;
                counter.fetch_add(1, SeqCst);
            }
        });
        serve_echo(&cart, PORT);
        let beside = connect(&web, (service, PORT))?;
        ping(&beside, "before")?;
        let (reader, writer) = (&lab.clusters[HOME].nodes[0], &lab.clusters[AWAY].nodes[0]);
        let (baseline, memory) =
            (descriptors(&lab), [reader, writer].map(|node| status_mib(&node.proxy, "VmRSS:")));

        // Each reads fast at first, so that its window has grown by the time it stalls.
        let read = |mut stream: &std::net::TcpStream, blocks| {
            let mut got = vec![0; block.len()];
            for _ in 0..blocks {
                stream.read_exact(&mut got).unwrap();
                assert!(got == *block, "wrong bytes");
            }
        };
        let stalled = (0..100)
            .map(|_| connect(&web, (service, FIREHOSE)).inspect(|stream| read(stream, 64)))
            .collect::<Result<Vec<_>, _>>()?;
        until("every writer to block", || {
            let before = sent.load(SeqCst);
            std::thread::sleep(Duration::from_millis(500));
            sent.load(SeqCst) == before
        })?;

        assert_little_is_unread(&cart, &format!("dport = :{FIREHOSE}"), stalled.len())?;

        // They share one tunnel with the small stream, and nothing waits in it ahead of that stream.
        assert_eq!(tunnel_count(reader), 1);
        until("an empty tunnel", || {
            let filter = "-Htu state all ( sport = :15443 or dport = :15443 )";
            let sockets = output(writer.proxy.host.command("ss").args(filter.split(' '))).unwrap();
            let queues = |line: &str| line.split_whitespace().skip(2).take(2).eq(["0", "0"]);
            sockets
                .lines()
                .filter(|line| !line.contains("LISTEN"))
                .map(queues)
                .reduce(|one, other| one && other)
                == Some(true)
        })?;
        (0..2000).try_for_each(|round| ping(&beside, &round.to_string()))?;
        for (node, before) in [reader, writer].into_iter().zip(memory) {
            let grown = status_mib(&node.proxy, "VmHWM:").saturating_sub(before);
            println!("{} grew by {grown} MiB", node.proxy.host.name);
            assert!(grown <= BUDGET_MIB);
        }

        stalled.iter().step_by(10).for_each(|stream| read(stream, 200));
        drop(stalled);
        until("descriptors to return", || {
            descriptors(&lab).iter().zip(&baseline).all(|(now, before)| now <= before)
        })?;
        Ok(ping(&beside, "after")?)
    });
}

#[test]
fn descriptors_return_after_pods_and_connections_of_every_kind() {
    over_both(|| {
        let plan = Plan { proxy_args: vec!["--workers=1"], ..plan(&[("uksouth", 1), ("eastus2", 1)]) };
        let Across { mut lab, web, cart, service } = Across::start_with(plan, &[PORT, 8081])?;
        serve_name(&cart, PORT);
        let baseline = descriptors(&lab);
        let near = lab.clusters[HOME].add_pod(PodSpec::new("near", 0))?;
        serve_name(&near, PORT);
        for to in [(service, PORT), (near.ip, PORT)].repeat(200) {
            call(&web, to)?;
            socket2::SockRef::from(&connect(&web, to)?).set_linger(Some(Duration::ZERO))?;
            assert!(connect(&web, (to.0, 8081)).is_err());
        }
        lab.clusters[HOME].remove_pod(&near)?;
        until("descriptors to return", || {
            descriptors(&lab).iter().zip(&baseline).all(|(now, before)| now <= before)
        })
    });
}

#[test]
fn a_crowd_of_connections_spills_to_a_second_worker() {
    over_both(|| {
        let plan = Plan { proxy_args: vec!["--workers=2"], ..plan(&[("uksouth", 1), ("eastus2", 1)]) };
        let Across { lab, web, cart, service } = Across::start_with(plan, &[PORT])?;
        serve_echo(&cart, PORT);
        let open =
            |_| connect(&web, (service, PORT)).and_then(|stream| ping(&stream, "hello").map(|()| stream));
        let crowd = (0..300).map(open).collect::<Result<Vec<_>, _>>()?;
        // Each worker has its own tunnel.
        assert_eq!(tunnel_count(&lab.clusters[HOME].nodes[0]), 2);
        Ok(crowd.iter().try_for_each(|stream| ping(stream, "again"))?)
    });
}

/// How many sockets each of the proxy's threads waits on.
fn sockets_by_thread(proxy: &Daemon) -> Vec<usize> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", proxy.id().unwrap())).unwrap().flatten();
    let polled = |file: fs::DirEntry| {
        let count = fs::read_to_string(file.path()).ok()?.matches("tfd:").count();
        (count > 0).then(|| (file.file_name(), count))
    };
    // Each is listed twice, under two descriptors.
    files.filter_map(polled).collect::<BTreeMap<_, _>>().into_values().collect()
}

#[test]
fn callers_of_one_namespace_keep_to_half_of_the_workers_that_another_is_using() {
    sandboxed(|| {
        let mut lab = Lab::start(&Plan { proxy_args: vec!["--workers=2"], ..plan(&[("uksouth", 2)]) })?;
        let home = &mut lab.clusters[HOME];
        home.enrol("noisy", true)?;
        let cart = home.add_pod(PodSpec::new("cart", 1))?;
        serve_echo(&cart, PORT);
        let mut held = Vec::new();
        let mut threads_used_by = |namespace| {
            let before = sockets_by_thread(&home.nodes[1].proxy);
            for number in 0..4 {
                let name = format!("{namespace}{number}");
                let pod = home.add_pod(PodSpec { namespace, ..PodSpec::new(&name, 0) })?;
                let open =
                    || connect(&pod, (cart.ip, PORT)).and_then(|stream| ping(&stream, "hi").map(|()| stream));
                held.push(eventually("an echo", || Ok(open()?))?);
            }
            // A tunnel and its stream are two sockets, and a probe is one.
            let after = sockets_by_thread(&home.nodes[1].proxy);
            anyhow::Ok(before.iter().zip(after).filter(|(before, after)| *after >= **before + 2).count() / 2)
        };
        assert_eq!([threads_used_by(ENROLLED)?, threads_used_by("noisy")?], [2, 1]);
        Ok(())
    });
}

#[test]
fn a_worker_that_polls_between_messages_sleeps_once_they_stop() {
    sandboxed(|| {
        let proxy_args = vec!["--workers=1", "--busy-wait=1000"];
        let Across { lab, web, cart, service } =
            Across::start_with(Plan { proxy_args, ..plan(&[("uksouth", 1), ("eastus2", 1)]) }, &[PORT])?;
        serve_echo(&cart, PORT);
        let stream = connect(&web, (service, PORT))?;
        (0..2000).try_for_each(|round| ping(&stream, &round.to_string()))?;
        for cluster in &lab.clusters {
            let threads = format!("/proc/{}/task", cluster.nodes[0].proxy.id().unwrap());
            let states = || {
                fs::read_dir(&threads).unwrap().flat_map(|task| fs::read_to_string(task?.path().join("stat")))
            };
            until("the worker to sleep", || states().any(|state| state.contains("(worker-0) S")))?;
        }
        Ok(ping(&stream, "again")?)
    });
}
