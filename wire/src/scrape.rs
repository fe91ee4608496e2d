//! Serving Prometheus metrics. Any pod can reach their port, so it serves nothing else.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpStream;

use crate::gate::Gate;

const MOST_SCRAPES: usize = 128;
const PATIENCE: Duration = Duration::from_secs(10);

pub type Labels = Vec<(&'static str, String)>;

/// `fill` is called for each scrape.
pub async fn serve<F>(
    mut accept: impl FnMut() -> F,
    fill: impl Fn(&mut Registry) + Clone + Send + Sync + 'static,
) where
    F: Future<Output = io::Result<(TcpStream, SocketAddr)>>,
{
    let gate = Gate::new(MOST_SCRAPES, PATIENCE);
    loop {
        let Ok((socket, turn)) =
            accept().await.and_then(|(socket, from)| Ok((socket, gate.enter(from.ip())?)))
        else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let fill = fill.clone();
        let service = service_fn(move |request| std::future::ready(Ok::<_, !>(answer(&request, &fill))));
        tokio::spawn(
            turn.run(
                http1::Builder::new()
                    .keep_alive(false)
                    .max_buf_size(16 << 10)
                    .serve_connection(TokioIo::new(socket), service),
            ),
        );
        // Lets a connection that has lost its place close.
        tokio::task::yield_now().await;
    }
}

fn answer<B>(request: &Request<B>, fill: impl Fn(&mut Registry)) -> Response<String> {
    let mut response = Response::new(String::new());
    if (request.method(), request.uri().path()) != (&Method::GET, "/metrics") {
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    let mut registry = Registry::with_prefix("causeway");
    gauges(
        &mut registry,
        "build_info",
        "Always 1, with the version as a label",
        [(vec![("version", crate::VERSION.into())], 1)],
    );
    fill(&mut registry);
    // Writing to a string cannot fail.
    let _ = encode(response.body_mut(), &registry);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    response
}

/// For what is read off the state at each scrape, and so can never go stale. Values with the same labels add up.
pub fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Labels, i64)>,
) {
    let family = Family::<Labels, Gauge>::default();
    values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
    registry.register(name, help, family);
}

/// The same, for counts that only rise.
pub fn counters(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Labels, u64)>,
) {
    let family = Family::<Labels, prometheus_client::metrics::counter::Counter>::default();
    values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
    registry.register(name, help, family);
}

pub fn timestamp(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed()
}
