//! 1,000 checked streams and 100 new connections a second, by `tests/streams.py`: between two clusters in both
//! directions, between two nodes, and within one.

use anyhow::{Context, Result, ensure};
use causeway_lab::{ENROLLED, Lab, Pod, PodSpec, Process, eventually, programs};
use serde::Deserialize;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/streams.py");
const PORT: u16 = 7000;

pub struct Streams {
    /// Each client, and its arguments.
    clients: Vec<(Pod, String)>,
    loads: Vec<Process>,
    _servers: Vec<Process>,
}

/// Of one route.
#[derive(Debug, Deserialize)]
pub struct Outcome {
    pub calls: usize,
    /// New connections that failed with an error. They are among `errors`.
    pub resets: usize,
    errors: usize,
    longest_ms: f64,
    first: Vec<String>,
}

impl Streams {
    /// The first cluster needs two nodes. The last is its partner, and any between calls it too.
    pub fn serve(lab: &mut Lab) -> Result<Self> {
        let last = lab.clusters.len() - 1;
        // The client's cluster, the server's cluster and node, and tenths of the load.
        let routes = [(0, last, 0, 4), (1, 0, 0, 3), (0, 0, 1, 2), (0, 0, 0, 1)];
        let (mut clients, mut servers) = (Vec::new(), Vec::new());
        for (number, (from, to, node, tenths)) in routes.into_iter().enumerate() {
            let name = format!("sink{number}");
            let server = lab.clusters[to].add_pod(PodSpec::new(&name, node))?;
            servers.push(server.spawn("/usr/bin/python3", [SCRIPT, "serve", &PORT.to_string()])?);
            programs::await_port(&server, PORT)?;
            let mut service = lab.clusters[to].add_service(ENROLLED, &name, &[(PORT, PORT)], true)?;
            if from != to {
                service = lab.clusters[from].add_service(ENROLLED, &name, &[(PORT, PORT)], true)?;
            }
            let client = lab.clusters[from].add_pod(PodSpec::new(&format!("source{number}"), 0))?;
            eventually("the Service", || Ok(client.run(|| std::net::TcpStream::connect((service, PORT)))?))?;
            clients.push((client, format!("load {service} {PORT} {} {}", 100 * tenths, 10 * tenths)));
        }
        Ok(Self { clients, loads: Vec::new(), _servers: servers })
    }

    pub fn open(&mut self) -> Result<()> {
        for (client, line) in &self.clients {
            let _ =
                std::fs::remove_file(causeway_lab::path(format!("logs/{}.python3.log", client.host.name)));
            self.loads.push(client.spawn("/usr/bin/python3", [SCRIPT].into_iter().chain(line.split(' ')))?);
        }
        for load in &self.loads {
            eventually("the streams to open", || {
                load.log().contains("ready").then_some(()).context(load.log())
            })?;
        }
        Ok(())
    }

    /// Fails unless none broke and none failed. Returns each route's longest exchange, in milliseconds.
    pub fn finish(&mut self) -> Result<Vec<f64>> {
        let outcomes = self.finish_with_resets()?;
        ensure!(outcomes.iter().all(|outcome| outcome.resets == 0), "{outcomes:?}");
        Ok(outcomes.iter().map(|outcome| outcome.longest_ms).collect())
    }

    pub fn finish_with_resets(&mut self) -> Result<Vec<Outcome>> {
        self.loads.iter().try_for_each(Process::ask_to_stop)?;
        let check = |mut load: Process| {
            load.wait()?;
            let outcome: Outcome = serde_json::from_str(
                load.log().lines().find(|line| line.starts_with('{')).context(load.log())?,
            )?;
            ensure!(outcome.errors == outcome.resets && outcome.calls > 0, "{:?}", outcome.first);
            Ok(outcome)
        };
        self.loads.drain(..).map(check).collect()
    }
}
