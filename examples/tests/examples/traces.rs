//! The `traces` example, between a client, a downstream service and an OTLP receiver.

use std::sync::mpsc;
use std::thread;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tambour::http::HeaderMap;
use tambour::routing::{get, post};
use tambour::{Bytes, Router, Server};
use tambour_services::TEST_TIMEOUT;

use crate::process::{ExampleProcess, get_example_command};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const CLIENT_SPAN_ID: &str = "b7ad6b7169203331";

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_trace_comes_in_goes_out_and_reaches_the_otlp_receiver() {
    let (sender, exported_spans) = mpsc::channel();
    let receive_spans = move |body: Bytes| {
        let request = ExportTraceServiceRequest::decode(body).unwrap();
        let scopes = request
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        scopes
            .flat_map(|scope| scope.spans)
            .for_each(|span| sender.send(span).unwrap());
    };
    let echo_trace_parent = |headers: HeaderMap| headers["traceparent"].as_bytes().to_vec();
    let peers = Router::new()
        .route("/v1/traces", post(receive_spans))
        .route("/items/7", get(echo_trace_parent));
    let server = Server::bind("127.0.0.1:0").unwrap().handle_signals(false);
    let (url, handle) = (
        format!("http://{}", server.local_addr().unwrap()),
        server.handle(),
    );
    thread::spawn(|| server.serve(peers));

    let example = ExampleProcess::start(
        get_example_command("traces")
            .arg(format!("{url}/items/"))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &url)
            .env("OTEL_BSP_SCHEDULE_DELAY", "50")
            .env("NO_PROXY", "127.0.0.1"),
    );
    let trace_parent = format!("00-{TRACE_ID}-{CLIENT_SPAN_ID}-01");
    let mut response = example.send("GET /stock/7", &[("traceparent", &trace_parent)], b"");
    let [query, request] = [(); 2].map(|()| exported_spans.recv_timeout(TEST_TIMEOUT).unwrap());
    assert_eq!(
        [&*request.name, &*query.name],
        ["GET /stock/{item}", "query stock"]
    );
    assert_eq!(
        [&request, &query].map(|span| encode_hex(&span.trace_id)),
        [TRACE_ID; 2]
    );
    assert_eq!(encode_hex(&request.parent_span_id), CLIENT_SPAN_ID);
    assert_eq!(query.parent_span_id, request.span_id);
    assert_eq!(
        response.body_mut().read_to_string().unwrap(),
        format!("00-{TRACE_ID}-{}-01", encode_hex(&query.span_id))
    );
    handle.shutdown();
}
