//! A temporary certificate, and a client that never resumes a session.

use crate::client::TIMEOUT;
use anyhow::{Context, Result, ensure};
use rustls::client::Resumption;
use rustls::crypto::ring;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use work::HELLO;

/// A P-256 key and its certificate for `localhost`, made once a run.
pub fn get_pem() -> Result<String> {
    static PEM: OnceLock<String> = OnceLock::new();
    if let Some(pem) = PEM.get() {
        return Ok(pem.clone());
    }
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - \
        -subj /CN=localhost -addext subjectAltName=DNS:localhost \
        -addext basicConstraints=critical,CA:FALSE";
    let output = Command::new("openssl").args(arguments.split(' ')).output();
    let output = output.context("cannot run openssl; install it with `apt-get install openssl`")?;
    ensure!(
        output.status.success(),
        "openssl made no certificate: {output:?}"
    );
    let pem = String::from_utf8(output.stdout)?;
    Ok(PEM.get_or_init(|| pem).clone())
}

/// Makes one request on each of `count` new connections, which go through each step together.
pub fn connect(address: SocketAddr, count: u32) -> Result<u32> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(get_pem()?.as_bytes())?)?;
    #[allow(deprecated, reason = "both servers use ring too")]
    let mut provider = ring::default_provider();
    // The key share that browsers and OpenSSL send.
    provider.kx_groups = vec![ring::kx_group::X25519];
    let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    let config = Arc::new(config);

    let mut streams = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let mut connection = ClientConnection::new(config.clone(), "localhost".try_into()?)?;
        connection.write_tls(&mut socket)?;
        streams.push(StreamOwned::new(connection, socket));
    }
    for stream in &mut streams {
        let request = b"GET /plaintext HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
        stream.conn.writer().write_all(request)?;
        stream.flush()?;
    }
    for mut stream in streams {
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        let right = reply.starts_with("HTTP/1.1 200 ") && reply.ends_with(HELLO);
        ensure!(right, "a wrong reply: {reply:?}");
    }
    Ok(count)
}
