//! How a stream is opened: `CONNECT <pod UID>:<port>`, answered by a status. Over QUIC the request is lines of
//! text behind a 16-bit length, and the status is 16 bits.

use causeway_model::{Call, Refusal};
use http::{HeaderName, Method, Request, Response, StatusCode, Uri};

pub const ALPN: &[u8] = b"h2";
pub const QUIC_ALPN: &[u8] = b"causeway/1";
/// Of a request as text.
pub const LONGEST: usize = 2 << 10;

const FROM: HeaderName = HeaderName::from_static("causeway-from");
const SERVICE: HeaderName = HeaderName::from_static("causeway-service");
const SOURCE: HeaderName = HeaderName::from_static("causeway-source");
const FAMILY: HeaderName = HeaderName::from_static("causeway-family");
const TICKET: HeaderName = HeaderName::from_static("causeway-ticket");

#[derive(Debug, Clone, PartialEq)]
pub enum Open {
    Call(Call),
    /// Takes over from a stream that will end with [`crate::frame::Frame::Move`] and this ticket.
    Resume(u32),
}

impl Open {
    pub fn to_request(&self) -> Result<Request<()>, http::Error> {
        let request = Request::builder().method(Method::CONNECT);
        let request = match self {
            Self::Resume(ticket) => request.uri("resume:1").header(TICKET, *ticket),
            Self::Call(call) => {
                let uri = Uri::try_from(format!("{}:{}", call.to, call.port))?;
                let request = request.uri(uri).header(FROM, call.from.as_str());
                let request = if call.ipv6 { request.header(FAMILY, "6") } else { request };
                let request = call
                    .source
                    .iter()
                    .fold(request, |request, source| request.header(SOURCE, source.to_string()));
                call.service
                    .iter()
                    .fold(request, |request, service| request.header(SERVICE, service.to_string()))
            }
        };
        request.body(())
    }

    /// Without its length.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let mut lines = str::from_utf8(text).ok()?.lines();
        let request = Request::connect(lines.next()?);
        let headers = lines.filter_map(|line| line.split_once(' '));
        Self::from_request(
            &headers.fold(request, |request, (name, value)| request.header(name, value)).body(()).ok()?,
        )
    }

    pub fn from_request<B>(request: &Request<B>) -> Option<Self> {
        if request.method() != Method::CONNECT {
            return None;
        }
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        if let Some(ticket) = header(TICKET) {
            return ticket.parse().ok().map(Self::Resume);
        }
        let authority = request.uri().authority()?;
        Some(Self::Call(Call {
            from: header(FROM)?.parse().ok()?,
            to: authority.host().parse().ok()?,
            port: authority.port_u16()?,
            source: header(SOURCE).and_then(|source| source.parse().ok()),
            ipv6: header(FAMILY) == Some("6"),
            service: header(SERVICE).map(str::parse).transpose().ok()?,
        }))
    }
}

/// With its length.
pub fn to_text(request: &Request<()>) -> Vec<u8> {
    let mut text = format!("\0\0{}", request.uri()).into_bytes();
    for (name, value) in request.headers() {
        text.extend([b"\n", name.as_str().as_bytes(), b" ", value.as_bytes()].concat());
    }
    let length = (text.len() as u16 - 2).to_be_bytes();
    text[..2].copy_from_slice(&length);
    text
}

pub fn to_response(answer: Result<(), Refusal>) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = match answer {
        Ok(()) => StatusCode::OK,
        Err(Refusal::Closed) => StatusCode::BAD_GATEWAY,
        Err(Refusal::Denied) => StatusCode::FORBIDDEN,
        Err(Refusal::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        Err(Refusal::TooEarly) => StatusCode::TOO_EARLY,
        Err(Refusal::Full) => StatusCode::TOO_MANY_REQUESTS,
    };
    response
}

/// Every status but 200, in this version or any later one, promises that nothing was delivered.
pub fn from_status(status: u16) -> Result<(), Refusal> {
    match StatusCode::from_u16(status).map_err(|_| Refusal::Denied)? {
        StatusCode::OK => Ok(()),
        StatusCode::BAD_GATEWAY => Err(Refusal::Closed),
        StatusCode::SERVICE_UNAVAILABLE => Err(Refusal::Unavailable),
        StatusCode::TOO_EARLY => Err(Refusal::TooEarly),
        StatusCode::TOO_MANY_REQUESTS => Err(Refusal::Full),
        _ => Err(Refusal::Denied),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_and_answers_survive_the_round_trip() {
        let call = Call {
            from: "A-1".parse().unwrap(),
            to: "B_2.shop".parse().unwrap(),
            port: 8080,
            service: None,
            source: None,
            ipv6: true,
        };
        let by_service = Call {
            service: Some("shop/cart".parse().unwrap()),
            source: "10.244.0.2".parse().ok(),
            ipv6: true,
            ..call.clone()
        };
        for open in [Open::Call(call), Open::Call(by_service), Open::Resume(u32::MAX)] {
            assert_eq!(Open::from_request(&open.to_request().unwrap()), Some(open));
        }
        for answer in [Ok(()), Err(Refusal::Closed), Err(Refusal::Denied), Err(Refusal::Unavailable)] {
            assert_eq!(from_status(to_response(answer).status().as_u16()), answer);
        }
    }

    #[test]
    fn malformed_opens_are_refused() {
        let parse = |method: &str, uri: &str, from: &str| {
            Open::from_request(
                &Request::builder().method(method).uri(uri).header(FROM, from).body(()).unwrap(),
            )
        };
        assert!(parse("CONNECT", "pod:80", "web").is_some());
        assert_eq!(parse("GET", "http://pod:80/", "web"), None);
        assert_eq!(parse("CONNECT", "pod", "web"), None);
        assert_eq!(parse("CONNECT", "[::1]:80", "web"), None);
        assert_eq!(parse("CONNECT", "pod:80", "../web"), None);
    }
}
