//! A generated tonic service, called by tonic's client and by Python's grpcio.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use axum::http::Version;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tambour::block_on;
use tambour::tower::wrap_service;
use tonic::{Request, Response, Result, Status, Streaming};

use crate::support::*;

include!(concat!(env!("OUT_DIR"), "/echo.Echo.rs"));

const STALL_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, prost::Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

/// The example's service, except that the word `wait` never completes.
#[derive(Clone, Default)]
struct EchoService(DropProbe);

impl EchoService {
    async fn echo(self, text: String) -> Result<Text> {
        match text.as_str() {
            "" => return Err(Status::invalid_argument("`text` is empty")),
            "wait" => self.0.wait_forever().await,
            _ => {}
        }
        Ok(Text { text })
    }
}

#[tonic::async_trait]
impl echo_server::Echo for EchoService {
    type SplitStream = BoxStream<'static, Result<Text>>;
    type ChatStream = Self::SplitStream;

    async fn repeat(&self, request: Request<Text>) -> Result<Response<Text>> {
        Ok(self.clone().echo(request.into_inner().text).await?.into())
    }

    async fn split(&self, request: Request<Text>) -> Result<Response<Self::SplitStream>> {
        let words: Vec<_> = request
            .get_ref()
            .text
            .split(' ')
            .map(String::from)
            .collect();
        let service = self.clone();
        let messages = stream::iter(words).then(move |word| service.clone().echo(word));
        Ok(messages.boxed().into())
    }

    async fn join(&self, request: Request<Streaming<Text>>) -> Result<Response<Text>> {
        // Read in a tokio task, as many services do.
        let words = request.into_inner().map_ok(|message| message.text);
        let words = tokio::spawn(words.try_collect::<Vec<_>>()).await.unwrap()?;
        let text = words.join(" ");
        Ok(Text { text }.into())
    }

    async fn chat(&self, request: Request<Streaming<Text>>) -> Result<Response<Self::ChatStream>> {
        let (service, messages) = (self.clone(), request.into_inner());
        let messages = messages.and_then(move |message| service.clone().echo(message.text));
        Ok(messages.boxed().into())
    }
}

fn start_server(configure: fn(tambour::Server) -> tambour::Server) -> (TestServer, DropProbe) {
    let service = EchoService::default();
    let app = wrap_service(echo_server::EchoServer::new(service.clone()));
    (TestServer::start_with(app, configure), service.0)
}

/// Runs the function `name` of `grpc_client.py`.
pub fn run_grpcio(name: &str, address: SocketAddr) {
    let script = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/ecosystem/grpc_client.py"
    );
    // Debian's interpreter, which finds Debian's `python3-grpcio`.
    let mut command = Command::new("/usr/bin/python3");
    assert_succeeds(command.args([script, name, &address.to_string()]));
}

#[test]
fn grpcio_makes_each_kind_of_call() {
    let (server, _) = start_server(|server| server);
    run_grpcio("check_calls", server.address);
    run_grpcio("check_error_after_messages", server.address);
}

#[test]
fn grpcio_deadline_and_cancellation_drop_the_future() {
    for name in [
        "check_deadline",
        "check_stream_deadline",
        "check_cancellation",
    ] {
        let (server, probe) = start_server(|server| server);
        run_grpcio(name, server.address);
        probe.wait_until_dropped();
    }
}

#[test]
fn server_enforces_the_deadline_of_a_client_that_does_not() {
    let (server, probe) = start_server(|server| server);
    let headers = [
        ("content-type", "application/grpc"),
        ("grpc-timeout", "500m"),
    ];
    let request = create_request(
        "POST",
        "/echo.Echo/Repeat",
        &headers,
        "\0\0\0\0\x06\n\x04wait",
    );
    let response = fetch(server.address, Version::HTTP_2, request);
    assert_eq!(response.headers["grpc-status"], "4");
    probe.wait_until_dropped();
}

#[test]
fn silent_request_stream_outlasts_the_stall_timeout() {
    let (server, _) = start_server(|server| server.stall_timeout(STALL_TIMEOUT));
    let words = stream::iter(["slow", "words"]).then(async |word| {
        tokio::time::sleep(3 * STALL_TIMEOUT).await;
        Text { text: word.into() }
    });
    let response = run_client(async {
        let client = echo_client::EchoClient::connect(format!("http://{}", server.address));
        client.await.unwrap().join(words).await
    });
    assert_eq!(response.unwrap().get_ref().text, "slow words");
}

#[test]
fn tonic_client_works_on_every_worker() {
    let (upstream, _) = start_server(|server| server);
    let url = format!("http://{}", upstream.address);
    let client = block_on(echo_client::EchoClient::connect(url)).unwrap();
    crate::drivers::assert_echoes_on_every_worker(move |number| {
        let text = number.to_string();
        let response = block_on(client.clone().repeat(Text { text })).unwrap();
        response.get_ref().text.parse().unwrap()
    });
}
