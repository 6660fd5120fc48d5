//! HTTP and TLS clients, against a server that answers only once every request has arrived.

use crate::{CALL_COUNT, assert_calls_share_threads};
use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{SslAcceptor, SslConnector, SslMethod};
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier};
use std::thread;

/// A self-signed certificate for 127.0.0.1, and a server side that presents it.
fn create_tls_identity() -> Result<(X509, SslAcceptor), openssl::error::ErrorStack> {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&curve)?)?;
    let mut name = X509Name::builder()?;
    name.append_entry_by_text("CN", "test")?;
    let (name, mut certificate) = (name.build(), X509::builder()?);
    certificate.set_version(2)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_not_before(&*Asn1Time::from_unix(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    certificate.set_pubkey(&key)?;
    let address = SubjectAlternativeName::new()
        .ip("127.0.0.1")
        .build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(address)?;
    certificate.sign(&key, MessageDigest::sha256())?;
    let (certificate, mut acceptor) = (
        certificate.build(),
        SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?,
    );
    acceptor.set_private_key(&key)?;
    acceptor.set_certificate(&certificate)?;
    Ok((certificate, acceptor.build()))
}

/// Answers `GET /n` with `n`.
fn serve_request(stream: &mut (impl Read + Write), barrier: &Barrier) {
    let lines = BufReader::new(&mut *stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let body = &head[0].split(' ').nth(1).unwrap()[1..];
    barrier.wait();
    let reply = format!(
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(reply.as_bytes()).unwrap();
}

fn start_server(tls: Option<SslAcceptor>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, barrier) = (
        listener.local_addr().unwrap(),
        Arc::new(Barrier::new(CALL_COUNT)),
    );
    thread::spawn(move || {
        for mut stream in listener.incoming().take(CALL_COUNT).map(Result::unwrap) {
            let (tls, barrier) = (tls.clone(), barrier.clone());
            thread::spawn(move || match tls {
                None => serve_request(&mut stream, &barrier),
                Some(tls) => {
                    let mut stream = tls.accept(stream).unwrap();
                    serve_request(&mut stream, &barrier);
                    let _ = stream.shutdown();
                }
            });
        }
    });
    address
}

fn start_tls_server() -> (SocketAddr, X509) {
    let (certificate, acceptor) = create_tls_identity().unwrap();
    (start_server(Some(acceptor)), certificate)
}

fn format_request(index: usize) -> String {
    format!("GET /{index} HTTP/1.1\r\n\r\n")
}

fn parse_reply_number(reply: &str) -> usize {
    reply.lines().last().unwrap().parse().unwrap()
}

fn fetch_number(mut stream: impl Read + Write, index: usize) -> usize {
    stream.write_all(format_request(index).as_bytes()).unwrap();
    parse_reply_number(&std::io::read_to_string(stream).unwrap())
}

#[test]
fn std_streams_overlap() {
    let address = start_server(None);
    assert_calls_share_threads(
        move |index| {
            fetch_number(
                TcpStream::connect(("localhost", address.port())).unwrap(),
                index,
            )
        },
        || (),
    );
}

#[test]
fn openssl_streams_overlap() {
    let (address, certificate) = start_tls_server();
    let mut connector = SslConnector::builder(SslMethod::tls()).unwrap();
    connector.cert_store_mut().add_cert(certificate).unwrap();
    let connector = connector.build();
    let connect = move || {
        connector
            .connect("127.0.0.1", TcpStream::connect(address).unwrap())
            .unwrap()
    };
    assert_calls_share_threads(move |index| fetch_number(connect(), index), || ());
}

#[test]
#[allow(
    deprecated,
    reason = "ring builds in seconds, and needs no post-quantum keys here"
)]
fn ureq_requests_over_rustls_overlap() {
    use ureq::tls::{Certificate, RootCerts, TlsConfig};
    let (address, certificate) = start_tls_server();
    let root = Certificate::from_der(&certificate.to_der().unwrap()).to_owned();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&[root]))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .tls_config(tls.build())
        .build()
        .new_agent();
    let get = move |index| {
        agent
            .get(format!("https://{address}/{index}"))
            .call()
            .unwrap()
    };
    assert_calls_share_threads(
        move |index| parse_reply_number(&get(index).body_mut().read_to_string().unwrap()),
        || (),
    );
}

#[test]
fn libcurl_requests_over_tls_overlap() {
    let (address, certificate) = start_tls_server();
    let call = move |index| {
        let (mut easy, mut body) = (curl::easy::Easy::new(), Vec::new());
        easy.url(&format!("https://{address}/{index}")).unwrap();
        easy.noproxy("*").unwrap();
        easy.ssl_cainfo_blob(&certificate.to_pem().unwrap())
            .unwrap();
        let mut transfer = easy.transfer();
        transfer
            .write_function(|bytes| Ok(body.write(bytes).unwrap()))
            .unwrap();
        transfer.perform().unwrap();
        drop(transfer);
        parse_reply_number(&String::from_utf8(body).unwrap())
    };
    assert_calls_share_threads(call, || ());
}

#[test]
fn blocking_reqwest_requests_overlap() {
    let (address, client) = (
        start_server(None),
        reqwest::blocking::Client::builder()
            .no_proxy()
            .build()
            .unwrap(),
    );
    let get = move |index| {
        client
            .get(format!("http://{address}/{index}"))
            .send()
            .unwrap()
    };
    assert_calls_share_threads(
        move |index| parse_reply_number(&get(index).text().unwrap()),
        || (),
    );
}

#[test]
fn private_tokio_runtimes_overlap() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let address = start_server(None);
    let call = move |index| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            let (mut stream, mut reply) = (
                tokio::net::TcpStream::connect(address).await.unwrap(),
                String::new(),
            );
            stream
                .write_all(format_request(index).as_bytes())
                .await
                .unwrap();
            stream.read_to_string(&mut reply).await.unwrap();
            parse_reply_number(&reply)
        })
    };
    assert_calls_share_threads(call, || ());
}
