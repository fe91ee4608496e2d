//! HTTP/1.1, towards the caller.

mod client;

use std::cell::Cell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use causeway_model::http::{grpc, hops, is_idempotent};
use futures_util::FutureExt;
use http::header::{CONNECTION, HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;

use self::client::{Client, Received, Remains};
pub use self::client::{Pool, get};
use super::LARGEST_HEAD;
use super::body::{Download, Error, Polled};
use super::caller::Caller;
use super::downstream::Downstream;
use super::reply::Reply;
use super::request::{Answer, answer};
use crate::outbound::Place;
use crate::relay::{Local, Side};

const MOST_HEADERS: usize = 256;
/// A FIN this soon after a request only ends it. A later one means that the caller has given up.
const HALF_CLOSE: Duration = Duration::from_millis(100);

struct Served {
    caller: Rc<Caller>,
    to: SocketAddr,
    local: Local,
    had_body: Cell<bool>,
    upgraded: Cell<Option<(Remains, Option<Place>)>>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "the large one is every request's, and is not worth an allocation"
)]
enum Sent {
    Relayed(Download<Received>),
    Own(Bytes),
}

pub async fn serve(caller: Rc<Caller>, mut downstream: Downstream, to: SocketAddr) {
    let local = downstream.local.clone();
    local.start_tap();
    let served =
        Served { caller, to, local: local.clone(), had_body: Cell::new(false), upgraded: Cell::new(None) };
    let mut connection = Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true)
        .header_read_timeout(None)
        .max_buf_size(LARGEST_HEAD)
        .max_headers(MOST_HEADERS)
        .serve_connection(local, service_fn(|request| Box::pin(served.answer(request).map(Ok::<_, !>))));
    let ended = {
        let mut closing_time = pin!(served.caller.closing_time().fuse());
        let mut spoke = None;
        let serving = poll_fn(|cx| {
            if closing_time.as_mut().poll(cx).is_ready() {
                Pin::new(&mut connection).graceful_shutdown();
            }
            let ended = Pin::new(&mut connection).poll(cx).map(Some);
            if served.local.heard_data() {
                spoke = Some(Instant::now());
            }
            let gave_up =
                !served.local.takes_data() && spoke.take().is_some_and(|at| at.elapsed() > HALF_CLOSE);
            if gave_up && ended.is_pending() { Poll::Ready(None) } else { ended }
        });
        downstream.drive(serving).await.flatten()
    };
    let read_ahead = connection.into_parts().read_buf;
    let Served { caller, had_body, upgraded, .. } = served;
    drop(caller);
    match (ended, upgraded.take()) {
        (Some(Ok(())), Some((remains, place))) => {
            if let Ok((upstream, from_server)) = remains.await {
                Box::pin(upstream.join(from_server, (downstream, read_ahead), place)).await;
            }
        }
        (Some(Ok(())), None) => downstream.close(had_body.get() || !read_ahead.is_empty()).await,
        // It has been told what is wrong.
        (Some(Err(error)), _) if error.is_parse() => downstream.close(true).await,
        // What did come of a broken answer goes before the reset.
        _ => drop(downstream.flush().now_or_never()),
    }
}

impl Served {
    async fn answer(&self, request: Request<Incoming>) -> Response<Sent> {
        let (mut head, body) = request.into_parts();
        self.had_body.set(!body.is_end_stream());
        let (mut response, last) = match self.refusal(&head) {
            Some(reply) => (reply.response(grpc::is_grpc(&head.headers)).map(Sent::Own), true),
            None => {
                let is_connect = head.method == Method::CONNECT;
                let upgrades = hops::strip(&mut head.headers, head.version == Version::HTTP_11) || is_connect;
                if head.headers.contains_key(HOST) {
                    head.version = Version::HTTP_11;
                }
                let mut client = Client::new(body, is_idempotent(&head.method), upgrades);
                let response = match answer(&self.caller, self.to, head, &mut client).await {
                    Answer::Own(response) => response.map(Sent::Own),
                    Answer::Relayed(response) => self.relay(response, is_connect),
                };
                (response, self.caller.draining.initialized())
            }
        };
        if last && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    /// hyper refuses every other ambiguity by itself. This one it would settle, and hide.
    fn refusal(&self, head: &Parts) -> Option<Reply> {
        let codings = head.headers.get_all(TRANSFER_ENCODING).iter().count();
        let twice_framed = self.local.pause_tap(|raw| codings > 0 && hops::gives_length(raw));
        let is_ambiguous = twice_framed || codings > 1 || head.headers.get_all(HOST).iter().nth(1).is_some();
        is_ambiguous
            .then_some(Reply::Error(StatusCode::BAD_REQUEST, "the request's length or host is ambiguous"))
    }

    fn relay(&self, mut response: Response<Download<Received>>, is_connect: bool) -> Response<Sent> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches || (is_connect && response.status().is_success()) {
            let Download { source, exchange } = response.body_mut();
            self.upgraded.set(source.take_remains().map(|remains| (remains, exchange.place.take())));
        }
        if !switches {
            hops::strip(response.headers_mut(), true);
        }
        *response.version_mut() = Version::HTTP_11;
        response.map(Sent::Relayed)
    }
}

impl Body for Sent {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.get_mut() {
            Self::Relayed(body) => Pin::new(body).poll_frame(cx),
            Self::Own(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Relayed(body) => body.is_end_stream(),
            Self::Own(bytes) => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Relayed(body) => body.size_hint(),
            Self::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}
