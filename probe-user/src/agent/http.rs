//! `/metrics` and `/healthz`. What a client can take is bounded: connections, bytes and time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use commprobe_views::metrics;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::board::Board;
use super::own_cost;

/// The oldest makes way for a new one, so that idle connections cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 64;
const MAX_CONNECTION: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A page is served again for this long per byte, which bounds the time spent on making pages, and
/// how many of them slow clients can hold.
const FRESH_PER_BYTE: Duration = Duration::from_micros(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Site {
    board: Arc<Board>,
    /// The last one, and when it goes stale.
    page: Mutex<Option<(Bytes, Instant)>>,
}

fn reply(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}

impl Site {
    fn page(&self) -> Option<Bytes> {
        let mut page = self.page.lock().unwrap_or_else(PoisonError::into_inner);
        if page.as_ref().is_none_or(|(_, stale)| Instant::now() >= *stale) {
            let present = self.board.metrics().clone();
            let text = metrics::text(&present, own_cost::measure().as_ref()).ok()?;
            let stale = Instant::now() + FRESH_PER_BYTE * text.len() as u32;
            *page = Some((text.into(), stale));
        }
        page.as_ref().map(|(text, _)| text.clone())
    }

    fn answer(&self, method: &Method, path: &str) -> Response<Full<Bytes>> {
        let (status, text) = match path {
            _ if !matches!(*method, Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "nothing can be changed from here\n")
            }
            "/metrics" => match self.page() {
                Some(page) => return reply(StatusCode::OK, METRICS_TYPE, page),
                None => (StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the metrics\n"),
            },
            "/healthz" if self.board.is_healthy(Instant::now()) => (StatusCode::OK, "ok\n"),
            "/healthz" => (StatusCode::SERVICE_UNAVAILABLE, "the recorder makes no progress\n"),
            _ => (StatusCode::NOT_FOUND, "there are only /metrics and /healthz\n"),
        };
        reply(status, "text/plain", text.into())
    }
}

async fn converse(stream: TcpStream, site: Arc<Site>) {
    let service = service_fn(|request| {
        future::ready(Ok::<_, Infallible>(site.answer(request.method(), request.uri().path())))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(MAX_CONNECTION, connection).await;
}

/// Never returns.
pub async fn serve(listener: TcpListener, board: Arc<Board>) {
    let site = Arc::new(Site { board, page: Mutex::default() });
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        open.push_back(tokio::spawn(converse(stream, Arc::clone(&site))));
        // A request that is already there is answered before a flood can push it out.
        tokio::task::yield_now().await;
    }
}
