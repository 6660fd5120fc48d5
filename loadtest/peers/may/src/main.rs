//! may_minihttp. It has no blocking pool, so it serves only the routes that do not block.

use bytes::BufMut;
use may_minihttp::{HttpServer, HttpService, Request, Response};
use std::{io, thread};

#[derive(Clone)]
struct Service {
    download: &'static str,
}

impl HttpService for Service {
    fn call(&mut self, request: Request, response: &mut Response) -> io::Result<()> {
        match request.path() {
            "/plaintext" => {
                response.header("Content-Type: text/plain; charset=utf-8");
                response.body(work::HELLO);
            }
            "/json" => {
                response.header("Content-Type: application/json");
                serde_json::to_writer(response.body_mut().writer(), &work::MESSAGE)?;
            }
            "/upload" => {
                let length = io::copy(&mut request.body(), &mut io::sink())?;
                response.body_vec(length.to_string().into_bytes());
            }
            "/download" => {
                response.header("Content-Type: application/octet-stream");
                response.body(self.download);
            }
            _ => {
                response.status_code(404, "Not Found");
            }
        }
        Ok(())
    }
}

fn main() -> io::Result<()> {
    may::config().set_workers(thread::available_parallelism()?.get());
    let download = str::from_utf8(work::download()).map_err(io::Error::other)?;
    let server = HttpServer(Service { download }).start(work::address())?;
    server.wait();
    Ok(())
}
