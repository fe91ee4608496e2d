use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use anyhow::{Context, Result, ensure};
pub use causeway_lab::programs::scrape;
pub use causeway_lab::*;
use nix::libc;
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};

pub const BINARY: &str = env!("CARGO_BIN_EXE_causeway");
pub const HOME: usize = 0;
pub const AWAY: usize = 1;
pub const PORT: u16 = 8080;
pub const GRPC_APP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/grpc_app.py");
/// Turns a hang into a failure. No test depends on being fast.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Runs `test`, a closure written directly in a test function, in a sandbox of its own.
pub fn sandboxed<F: FnOnce() -> Result<()>>(test: F) {
    once_for_each(&["auto"], test);
}

/// The same, once for each transport between clusters.
pub fn over_both<F: FnOnce() -> Result<()>>(test: F) {
    once_for_each(&["tcp", "quic"], test);
}

pub fn transport() -> String {
    std::env::var("LAB_TRANSPORT").unwrap()
}

fn once_for_each<F: FnOnce() -> Result<()>>(transports: &[&str], test: F) {
    // Not zero, so that a filter which matched no test cannot pass for success.
    const PASSED: i32 = 42;
    if sandbox::is_inside() {
        sandbox::settle_in().unwrap();
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            eprint!("{}", recent_logs());
            std::process::exit(1);
        }));
        test().unwrap();
        std::process::exit(PASSED);
    }
    let name = std::any::type_name::<F>().trim_start_matches("lab::").trim_end_matches("::{{closure}}");
    for transport in transports {
        let mut command = sandbox::command(["--exact", name, "--nocapture"]).unwrap();
        let mut child = command
            .env("LAB_TRANSPORT", transport)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _lifeline = child.stdin.take();
        let output = child.wait_with_output().unwrap();
        print!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.status.code(), Some(PASSED), "with transport {transport}");
    }
}

pub fn plan(clusters: &[(&'static str, u8)]) -> Plan {
    Plan {
        binary: BINARY.into(),
        clusters: clusters.into(),
        peer_options: format!(",transport={}", transport()),
        ..Plan::default()
    }
}

/// Pod `web` in uksouth, and `cart-1` in eastus2 behind a global Service with these ports.
pub struct Across {
    pub lab: Lab,
    pub web: Pod,
    pub cart: Pod,
    pub service: Ipv4Addr,
}

impl Across {
    pub fn start(ports: &[u16]) -> Result<Self> {
        Self::start_with(plan(&[("uksouth", 2), ("eastus2", 1)]), ports)
    }

    pub fn start_with(plan: Plan, ports: &[u16]) -> Result<Self> {
        const WITNESS: u16 = 7;
        let mut lab = Lab::start(&plan)?;
        let web = lab.clusters[HOME].add_pod(PodSpec::new("web", 0))?;
        let cart = lab.clusters[AWAY].add_pod(PodSpec::new("cart-1", 0))?;
        let ports: Vec<_> = ports.iter().chain([&WITNESS]).map(|port| (*port, *port)).collect();
        lab.clusters[AWAY].add_service(ENROLLED, "cart", &ports, true)?;
        let service = lab.clusters[HOME].add_service(ENROLLED, "cart", &ports, true)?;
        serve_name(&cart, WITNESS);
        await_answer(&web, (service, WITNESS), &cart)?;
        Ok(Self { lab, web, cart, service })
    }
}

pub fn listen(host: &Host, port: u16) -> TcpListener {
    let listener = host.run(|| TcpListener::bind(("0.0.0.0", port))).unwrap();
    // Accepted connections inherit this.
    socket2::SockRef::from(&listener).set_write_timeout(Some(PATIENCE)).unwrap();
    listener
}

pub fn accept(listener: &TcpListener) -> TcpStream {
    socket2::SockRef::from(listener).set_read_timeout(Some(PATIENCE)).unwrap();
    listener.accept().unwrap().0
}

pub fn connect(host: &Host, to: impl Into<SocketAddr>) -> io::Result<TcpStream> {
    let to = to.into();
    let stream = host.run(|| TcpStream::connect_timeout(&to, PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_nodelay(true).map(|()| stream)
}

/// Handles each connection on a thread, until the test ends.
pub fn serve(host: &Host, port: u16, handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) {
    let (listener, handle) = (listen(host, port), Arc::new(handle));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || handle(stream));
        }
    });
}

pub fn serve_echo(host: &Host, port: u16) {
    serve(host, port, |stream| {
        stream.set_nodelay(true).and_then(|()| io::copy(&mut &stream, &mut &stream)).map(drop)
    });
}

/// Answers each request with `<host> <caller's address> <request>`.
pub fn serve_name(host: &Host, port: u16) {
    let name = host.name.clone();
    serve(host, port, move |mut stream| {
        let from = stream.peer_addr()?.ip();
        let request = io::read_to_string(&stream)?;
        write!(stream, "{name} {from} {request}")
    });
}

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub server: String,
    pub seen_as: Ipv4Addr,
}

pub fn call(host: &Host, to: impl Into<SocketAddr>) -> Result<Answer> {
    call_with(host, to, "hello")
}

/// Checks that the request arrived exactly once.
pub fn call_with(host: &Host, to: impl Into<SocketAddr>, request: &str) -> Result<Answer> {
    let mut stream = connect(host, to)?;
    stream.write_all(request.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    let text = io::read_to_string(stream)?;
    let [server, seen_as, echoed] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("a clean end after {text:?}")
    };
    assert_eq!(echoed, request);
    Ok(Answer { server: server.into(), seen_as: seen_as.parse()? })
}

pub fn await_answer(host: &Host, to: impl Into<SocketAddr> + Copy, from: &Pod) -> Result<Answer> {
    eventually(&format!("an answer from {}", from.host.name), || {
        let answer = call(host, to)?;
        ensure!(answer.server == from.host.name, "{answer:?}");
        Ok(answer)
    })
}

pub fn ping(mut stream: &TcpStream, text: &str) -> io::Result<()> {
    let mut echoed = vec![0; text.len()];
    stream.write_all(text.as_bytes())?;
    stream.read_exact(&mut echoed)?;
    assert_eq!(echoed, text.as_bytes());
    Ok(())
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    eventually(what, || holds().then_some(()).context("not yet"))
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn tunnel_count(node: &Node) -> usize {
    metric(node, &["causeway_tunnels"])
}

pub fn status_mib(proxy: &Daemon, field: &str) -> usize {
    usage::memory(proxy.id().unwrap(), field).unwrap() >> 20
}

/// The sum of a proxy's series whose lines have all of `parts`.
pub fn metric(node: &Node, parts: &[&str]) -> usize {
    let text = eventually("the metrics", || scrape(&node.proxy.host, 15020)).unwrap();
    let series =
        text.lines().filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

#[track_caller]
pub fn assert_reset(read: io::Result<usize>) {
    assert_eq!(read.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
}

/// Sets the TrafficPolicy of Service `cart`. Unless it says otherwise, traffic returns at once.
pub fn steer(cluster: &Cluster, mut spec: Value) -> Result<()> {
    spec["targetRefs"] = json!([{"kind": "Service", "name": "cart"}]);
    spec.as_object_mut()
        .context("a spec")?
        .entry("failback")
        .or_insert(json!({"after": "0s", "rampUp": "0s"}));
    put(cluster, "TrafficPolicy", "cart", spec)
}

/// Sets the HTTPRoute of Service `cart`.
pub fn route(cluster: &Cluster, rules: Value) -> Result<()> {
    put(
        cluster,
        "HTTPRoute",
        "cart",
        json!({"parentRefs": [{"group": "", "kind": "Service", "name": "cart"}], "rules": rules}),
    )
}

/// `causeway` with these words, for these clusters of the lab.
pub fn causeway(line: &str, clusters: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command
        .current_dir(DIR)
        .args(line.split(' '))
        .args(clusters.iter().map(|name| format!("--cluster-dir={name}/ca")));
    command
}

pub fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

/// An AccessPolicy's words for a service account in any cluster.
pub fn caller(account: &str) -> Value {
    json!({"cluster": "*", "namespace": ENROLLED, "serviceAccount": account})
}

/// Records every frame that a host sends or receives on anything but its loopback.
pub struct Tap(Arc<Mutex<Vec<Vec<u8>>>>);

impl Tap {
    pub fn on(host: &Host) -> Self {
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let socket = host.run(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol))).unwrap();
        socket.set_recv_buffer_size(4 << 20).unwrap();
        let frames = Arc::<Mutex<Vec<_>>>::default();
        let tap = Self(frames.clone());
        std::thread::spawn(move || {
            let mut frame = vec![0; 1 << 17];
            while let Ok(length) = (&socket).read(&mut frame) {
                // Loopback frames have no hardware addresses.
                if frame[..12] != [0; 12] {
                    frames.lock().unwrap().push(frame[..length].to_vec());
                }
            }
        });
        tap
    }

    /// Whether `bytes` have passed. A datagram from `sender` first shows that the tap works and has caught up.
    pub fn saw(&self, bytes: &[u8], sender: &Host) -> bool {
        let seen = |bytes: &[u8]| {
            self.0
                .lock()
                .unwrap()
                .iter()
                .any(|frame| frame.windows(bytes.len()).any(|window| window == bytes))
        };
        let sentinel = fastrand::u128(..).to_be_bytes();
        let send = |(from, to)| std::net::UdpSocket::bind(from)?.send_to(&sentinel, to);
        sender
            .run(|| send(("0.0.0.0:0", "10.10.1.1:9")).or_else(|_| send(("[::]:0", "[fd00:10:10:1::1]:9"))))
            .unwrap();
        until("the tap to catch up", || seen(&sentinel)).unwrap();
        seen(bytes)
    }
}
