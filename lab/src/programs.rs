//! Real servers and clients, started in a pod or on a node.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use anyhow::{Context, ensure};

use crate::{Host, Process, eventually, output, path};

/// One process, with `locations` inside its only server block.
pub fn nginx(pod: &Host, port: u16, locations: &str) -> anyhow::Result<Process> {
    let dir = path(format!("{}.nginx", pod.name));
    std::fs::create_dir_all(&dir)?;
    let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; user root; pid pid; error_log stderr; events {{ worker_connections 4096; }}
         http {{ {scratch} access_log off; keepalive_requests 1000000000; server {{ listen {port} backlog=4096; {locations} }} }}"
    );
    std::fs::write(dir.join("nginx.conf"), config)?;
    let process = pod.spawn("nginx", ["-e", "stderr", "-p", &dir.to_string_lossy(), "-c", "nginx.conf"])?;
    await_port(pod, port).map(|()| process)
}

pub fn await_port(pod: &Host, port: u16) -> anyhow::Result<()> {
    eventually(&format!("{} to listen on {port}", pod.name), || {
        Ok(pod.run(|| TcpStream::connect(("127.0.0.1", port))).map(drop)?)
    })
}

/// One request on a connection that stays open, to an nginx whose answer ends in `ok` and a new line.
pub fn ask(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(b"GET / HTTP/1.1\r\nHost: lab\r\n\r\n")?;
    let (mut answer, mut length) = ([0; 512], 0);
    while !answer[..length].ends_with(b"ok\n") {
        length +=
            NonZeroUsize::new(stream.read(&mut answer[length..])?).ok_or(ErrorKind::UnexpectedEof)?.get();
    }
    Ok(())
}

pub fn scrape(host: &Host, port: u16) -> anyhow::Result<String> {
    output(host.command("curl").args(["-sSf", "--noproxy", "*", &format!("http://127.0.0.1:{port}/metrics")]))
}

/// Has wrk print exact figures in place of its rounded ones.
const SUMMARY: &str = r#"function done(s, latency)
  local e = s.errors
  print(string.format("= %d %d %d %d %d", s.requests, s.duration, latency:percentile(50), latency:percentile(99),
    e.connect + e.read + e.write + e.status + e.timeout))
end"#;

/// Requests, microseconds taken, p50 and p99. A failed request is an error.
pub fn wrk(
    client: &Host,
    seconds: usize,
    connections: u32,
    url: &str,
    options: &[&str],
) -> anyhow::Result<[f64; 4]> {
    // Once, since another wrk may be reading it.
    static WRITTEN: LazyLock<io::Result<()>> = LazyLock::new(|| std::fs::write(path("summary.lua"), SUMMARY));
    WRITTEN.as_ref().context("cannot write wrk's script")?;
    let line = format!("-t1 --timeout 30s -c{connections} -d{seconds}s -s {}", path("summary.lua").display());
    let text = output(client.command("wrk").args(line.split(' ')).args(options).arg(url))?;
    let summary = text.lines().find_map(|line| line.strip_prefix("= ")).context("wrk gave no summary")?;
    let numbers = summary.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(numbers[4] == 0.0, "requests failed:\n{text}");
    Ok([numbers[0], numbers[1], numbers[2], numbers[3]])
}
