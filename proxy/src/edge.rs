//! The region's health, for a global load balancer. It has a thread of its own, so no load on the node makes it late.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use causeway_model::edge::Verdict;
use causeway_wire::EDGE_PORT;
use causeway_wire::dial::bind_all;
use causeway_wire::gate::Gate;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use socket2::{Socket, Type};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::controller::Local;
use crate::node::Node;

const REVIEW: Duration = Duration::from_millis(250);
const MOST_CONNECTIONS: usize = 1024;
/// After this a connection is closed in order, and a little later whatever state it is in.
const LIFETIME: Duration = Duration::from_secs(60);

pub fn start(node: &'static Node, mut local: watch::Receiver<Local>) -> io::Result<()> {
    if node.config.region_health.is_empty() {
        return Ok(());
    }
    // At an upgrade, both proxies answer for a while.
    let socket = bind_all(EDGE_PORT, |domain| {
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_port(true).map(|()| socket)
    })
    .map_err(|error| io::Error::new(error.kind(), format!("cannot listen on port {EDGE_PORT}: {error}")))?;
    let serving = async move || {
        // Until there is a model, it knows nothing for or against.
        let _ = local.wait_for(|local| local.settings.is_some()).await.map(drop);
        socket.listen(i32::MAX)?;
        serve(node, TcpListener::from_std(socket.into())?).await
    };
    let work = move || {
        let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
        let Err(error) = runtime.and_then(|runtime| runtime.block_on(serving()));
        tracing::error!("cannot serve the region's health: {error}");
    };
    std::thread::Builder::new().name("edge".into()).spawn(work).map(drop)
}

async fn serve(node: &'static Node, listener: TcpListener) -> io::Result<!> {
    let fitness = || node.mesh.load().fitness_for(&node.config.region_health);
    let (verdict, gate) =
        (Rc::new(RefCell::new(Verdict::new(fitness()))), Gate::new(MOST_CONNECTIONS, 2 * LIFETIME));
    let followed = verdict.clone();
    spawn_local(async move {
        loop {
            sleep(REVIEW).await;
            let mut verdict = followed.borrow_mut();
            if verdict.follow(fitness(), Instant::now()) {
                match &verdict.fitness {
                    Ok(()) => tracing::info!("the region now reports itself healthy"),
                    Err(reason) => tracing::warn!("the region now reports itself unhealthy: {reason}"),
                }
            }
        }
    });
    loop {
        let Ok((socket, from)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let (Ok(turn), verdict) = (gate.enter(from.ip()), verdict.clone()) else { continue };
        spawn_local(turn.run(async move {
            let service =
                service_fn(|request| std::future::ready(Ok::<_, !>(answer(&verdict.borrow(), &request))));
            let mut connection = std::pin::pin!(
                http1::Builder::new().max_buf_size(16 << 10).serve_connection(TokioIo::new(socket), service)
            );
            if tokio::time::timeout(LIFETIME, &mut connection).await.is_err() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }));
        // Lets a connection that has lost its place close.
        tokio::task::yield_now().await;
    }
}

/// It names no Service, since anyone may be asking.
fn answer<B>(verdict: &Verdict, request: &Request<B>) -> Response<String> {
    let (status, text) = match (request.method(), request.uri().path(), &verdict.fitness) {
        (&Method::GET | &Method::HEAD, "/healthz", Ok(())) => (StatusCode::OK, "healthy\n"),
        (&Method::GET | &Method::HEAD, "/healthz", Err(_)) => {
            (StatusCode::SERVICE_UNAVAILABLE, "unhealthy\n")
        }
        _ => (StatusCode::NOT_FOUND, ""),
    };
    let mut response = Response::new(text.to_owned());
    *response.status_mut() = status;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
