use std::sync::Arc;

use tambour::extract::ClientCertificate;
use tambour::routing::get;
use tambour::tls::Tls;
use tambour::tls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tambour::tls::rustls::server::WebPkiClientVerifier;
use tambour::tls::rustls::{RootCertStore, ServerConfig};
use tambour::{Router, Server};

use crate::app::CertificateDirectory;
use crate::support::TestServer;

fn read_certificate(directory: &CertificateDirectory, name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_file(directory.path(&format!("{name}.pem"))).unwrap()
}

/// `ada` and `bob` have certificates from a trusted authority, and `eve` a self-signed one.
fn start_server() -> (CertificateDirectory, TestServer) {
    let directory = CertificateDirectory::new();
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:FALSE";
    for (name, options) in [("ca", ""), ("ada", signed), ("bob", signed), ("eve", "")] {
        directory.run(&format!(
            "openssl req -x509 -newkey ed25519 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} {options}"
        ));
    }
    let mut roots = RootCertStore::empty();
    roots.add(read_certificate(&directory, "ca")).unwrap();
    #[allow(deprecated)]
    let provider = Arc::new(tambour::tls::rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(directory.path("key.pem")).unwrap();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.allow_unauthenticated().build().unwrap())
        .with_single_cert(vec![read_certificate(&directory, "cert")], key);

    let known = ["ada", "bob"].map(|name| (name, read_certificate(&directory, name)));
    let identify = move |certificate: ClientCertificate| {
        let (name, _) = known
            .iter()
            .find(|(_, der)| *der == certificate.der())
            .unwrap();
        format!("{name}+{};", certificate.intermediates().count())
    };
    let check_presence = |certificate: Option<ClientCertificate>| certificate.is_some().to_string();
    let router = Router::new()
        .route("/", get(identify))
        .route("/optional", get(check_presence));
    let server = Server::bind("127.0.0.1:0")
        .unwrap()
        .tls(Tls::from_config(config.unwrap()));
    (directory, TestServer::serve(server, router))
}

#[test]
fn each_request_has_its_connections_verified_certificate_or_none() {
    let (directory, server) = start_server();
    directory.run("cat ca.pem >> bob.pem");
    let url = format!("https://{}", server.address);
    for version in ["--http1.1 --tls-max 1.2", "--http1.1", "--http2"] {
        let curl = format!("curl -sS --cacert cert.pem {version}");
        for (name, expected) in [("ada", "ada+0;trueada+0;"), ("bob", "bob+1;truebob+1;")] {
            let command =
                format!("{curl} --cert {name}.pem --key {name}.key {url} {url}/optional {url}");
            assert_eq!(directory.run(&command), expected);
        }
        let output = directory.run(&format!(
            "{curl} -w ' %{{http_code}} ' {url} {url}/optional"
        ));
        assert_eq!(
            output,
            "`/` requires a TLS client certificate 403 false 200 "
        );
        let output = directory.run_for_output(
            &format!("{curl} --cert eve.pem --key eve.key {url}/optional"),
            b"",
        );
        assert!(!output.status.success() && output.stdout.is_empty());
    }
}

#[test]
fn a_resumed_session_keeps_its_certificate() {
    let (directory, server) = start_server();
    for (options, expected) in [
        ("-cert ada.pem -key ada.key -sess_out", "New, "),
        ("-sess_in", "Reused, "),
    ] {
        let command = format!(
            "openssl s_client -connect {} -ign_eof {options} session",
            server.address
        );
        let output = directory.run_with_input(&command, "GET / HTTP/1.0\r\n\r\n");
        assert!(
            output.contains(expected) && output.contains("ada+0;"),
            "{output}"
        );
    }
}
