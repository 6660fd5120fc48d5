//! A running server, and a client that sends exactly the bytes it is given.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use std::thread::{self, JoinHandle};
use std::time::Duration;

use tambour::{Router, Server, ServerHandle};
use tambour_services::wait_until;

/// Long enough for a loaded machine, and shorter than the timeouts that would hide a hang.
pub const IO_TIMEOUT: Duration = Duration::from_secs(25);

/// Whether handlers run in coroutines here. A test of what only they can do says what it expects
/// of OS threads instead.
pub fn uses_coroutines() -> bool {
    let runtime = tambour::Runtime::builder().workers(1).build();
    runtime.unwrap().uses_coroutines()
}

pub struct TestServer {
    pub address: SocketAddr,
    pub handle: ServerHandle,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl TestServer {
    pub fn start(router: Router) -> Self {
        Self::start_with(router, |server| server)
    }

    pub fn start_with(router: Router, configure: impl FnOnce(Server) -> Server) -> Self {
        Self::serve(configure(Server::bind("127.0.0.1:0").unwrap()), router)
    }

    pub fn serve(server: Server, router: Router) -> Self {
        let server = server.workers(1).handle_signals(false);
        let (address, handle) = (server.local_addr().unwrap(), server.handle());
        Self {
            address,
            handle,
            thread: Some(thread::spawn(|| server.serve(router))),
        }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    pub fn send(&self, bytes: impl AsRef<[u8]>) -> Client {
        let mut client = self.connect();
        client.send(bytes);
        client
    }

    pub fn get(&self, path: &str) -> Response {
        self.send(format_get(path)).read_response()
    }

    pub fn has_returned(&self) -> bool {
        self.thread.as_ref().unwrap().is_finished()
    }

    /// Waits for `serve` to return.
    pub fn join(mut self) {
        let thread = self.thread.take().unwrap();
        wait_until("serve returns", || thread.is_finished());
        thread.join().unwrap().unwrap();
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.handle.shutdown();
    }
}

pub fn format_get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n")
}

/// The head of a POST with one more field.
pub fn format_post_head(path: &str, field: &str) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: a\r\n{field}\r\n\r\n")
}

pub fn format_post(path: &str, body: &str) -> String {
    format_post_head(path, &format!("Content-Length: {}", body.len())) + body
}

pub fn format_chunked_post(path: &str, chunks: &str) -> String {
    format_post_head(path, "Transfer-Encoding: chunked") + chunks
}

#[derive(Debug, PartialEq)]
pub struct Response {
    pub status: u16,
    pub fields: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Response {
    /// The value of a field that may appear at most once.
    pub fn get_field(&self, name: &str) -> Option<&str> {
        let mut found = self.fields.iter().filter(|(key, _)| key == name);
        let first = found.next();
        assert_eq!(found.next(), None, "{name} appears twice");
        first.map(|(_, value)| value.as_str())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The body of a 200.
    #[track_caller]
    pub fn expect_ok(&self) -> &str {
        assert_eq!(self.status, 200, "{}", self.text());
        self.text()
    }

    pub fn has_connection_close(&self) -> bool {
        self.get_field("connection") == Some("close")
    }
}

pub struct Client(pub BufReader<TcpStream>);

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(IO_TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stream().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn shutdown_write(&mut self) -> &mut Self {
        self.stream().shutdown(Shutdown::Write).unwrap();
        self
    }

    /// Closes with a reset.
    pub fn reset(self) {
        socket2::SockRef::from(self.stream())
            .set_linger(Some(Duration::ZERO))
            .unwrap();
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        line.strip_suffix("\r\n")
            .map(str::to_owned)
            .ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn try_read_head(&mut self) -> io::Result<Response> {
        let line = self.read_line()?;
        let status = line
            .strip_prefix("HTTP/1.1 ")
            .unwrap_or_else(|| panic!("got {line:?}"));
        let (status, mut fields) = (status[..3].parse().unwrap(), Vec::new());
        loop {
            let line = self.read_line()?;
            if line.is_empty() {
                return Ok(Response {
                    status,
                    fields,
                    body: Vec::new(),
                });
            }
            let (name, value) = line.split_once(": ").unwrap();
            fields.push((name.to_owned(), value.to_owned()));
        }
    }

    /// Reads a head and no more.
    #[track_caller]
    pub fn read_head(&mut self) -> Response {
        self.try_read_head().unwrap()
    }

    /// The next chunk; empty for the last.
    pub fn read_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut data = vec![0; usize::from_str_radix(&self.read_line()?, 16).unwrap()];
        self.0.read_exact(&mut data)?;
        assert_eq!(self.read_line()?, "");
        Ok(data)
    }

    /// Fails unless the response is complete by its own framing.
    pub fn try_read_response(&mut self) -> io::Result<Response> {
        let mut response = self.try_read_head()?;
        if matches!(response.status, ..200 | 204 | 304) {
        } else if let Some(length) = response.get_field("content-length") {
            assert_eq!(response.get_field("transfer-encoding"), None);
            response.body = vec![0; length.parse().unwrap()];
            self.0.read_exact(&mut response.body)?;
        } else if response.get_field("transfer-encoding") == Some("chunked") {
            while let chunk @ [_, ..] = &self.read_chunk()?[..] {
                response.body.extend_from_slice(chunk);
            }
        } else {
            self.0.read_to_end(&mut response.body)?;
        }
        Ok(response)
    }

    #[track_caller]
    pub fn read_response(&mut self) -> Response {
        self.try_read_response().unwrap()
    }

    /// Asserts that the server closes gracefully and sends no more bytes.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        let mut rest = Vec::new();
        self.0.read_to_end(&mut rest).unwrap();
        assert_eq!(String::from_utf8_lossy(&rest), "");
    }

    /// Asserts that the connection serves another request.
    #[track_caller]
    pub fn assert_reusable(&mut self) {
        assert_eq!(
            self.send(format_get("/")).read_response().expect_ok(),
            "hello"
        );
    }

    /// Asserts a response with `status` and `Connection: close`, then the close. Returns the response.
    #[track_caller]
    pub fn assert_final_response(&mut self, status: u16) -> Response {
        let response = self.read_response();
        assert_eq!(
            (response.status, response.has_connection_close()),
            (status, true),
            "{}",
            response.text()
        );
        self.assert_closed();
        response
    }
}

/// A seeded generator, so that a failure is reproducible.
pub struct SeededRng(pub u64);

impl SeededRng {
    pub fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}
