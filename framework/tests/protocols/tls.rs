use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use tambour::tls::Tls;
use tambour::tls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tambour::tls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::app::{CertificateDirectory, TestSite};
use crate::support::{IO_TIMEOUT, format_get};

type Client = StreamOwned<ClientConnection, TcpStream>;

fn connect(site: &TestSite) -> Client {
    let mut roots = RootCertStore::empty();
    let certificate = CertificateDer::from_pem_file(site.directory.path("cert.pem"));
    roots.add(certificate.unwrap()).unwrap();
    #[allow(deprecated)]
    let config = ClientConfig::builder().with_root_certificates(roots);
    let config = Arc::new(config.with_no_client_auth());
    let socket = TcpStream::connect(site.server.address).unwrap();
    socket.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
    socket.set_nodelay(true).unwrap();
    let name = "127.0.0.1".try_into().unwrap();
    StreamOwned::new(ClientConnection::new(config, name).unwrap(), socket)
}

fn read_until(client: &mut Client, end: &str) {
    let mut received = Vec::new();
    while !received.ends_with(end.as_bytes()) {
        let mut byte = [0];
        client.read_exact(&mut byte).unwrap();
        received.extend(byte);
    }
}

fn assert_hello(client: &mut Client) {
    client.write_all(format_get("/").as_bytes()).unwrap();
    read_until(client, "hello");
}

#[test]
fn curl_speaks_each_version_of_tls_and_http() {
    let site = TestSite::start();
    for tls in ["--tls-max 1.2", "--tlsv1.3"] {
        for version in ["1.1", "2"] {
            let line = format!(
                "{tls} --http{version} -w ' %{{http_version}}' {}",
                site.https
            );
            assert_eq!(site.run_curl(&line), format!("hello {version}"));
        }
    }
}

#[test]
fn openssl_negotiates_resumes_and_sees_close_notify() {
    let site = TestSite::start();
    let request = "GET / HTTP/1.0\r\n\r\n";
    for (option, version) in [("-tls1_2", "TLSv1.2"), ("-tls1_3", "TLSv1.3")] {
        for (session, kind) in [("-sess_out", "New"), ("-sess_in", "Reused")] {
            let line = format!(
                "openssl s_client -connect {} -CAfile cert.pem -verify_return_error -ign_eof \
                 -groups X25519:P-384:P-256 -alpn http/1.1 {option} {session} session",
                site.server.address
            );
            let output = site.directory.run_with_input(&line, request);
            assert!(
                kind == "Reused" || output.contains("Key: X25519"),
                "{output}"
            );
            for expected in [
                &format!("{kind}, {version}"),
                "ALPN protocol: http/1.1",
                "hello",
                "closed",
            ] {
                assert!(output.contains(expected), "no {expected:?} in {output}");
            }
        }
    }
}

#[test]
fn keys_are_read_in_every_common_form() {
    let traditional = "openssl pkey -traditional -in key.pem";
    let cases = [
        ("rsa:2048", "cat key.pem cert.pem".to_owned()),
        ("rsa:2048", format!("cat cert.pem; {traditional}")),
        ("ed25519", "cat cert.pem key.pem | sed 's/$/\\r/'".into()),
        (
            "ed25519",
            "printf '\\357\\273\\277'; cat cert.pem key.pem | sed 's/^/  /'".into(),
        ),
        (
            "ed25519",
            "printf %s \"$(cat cert.pem)\"; cat key.pem".into(),
        ),
        (
            "ed25519",
            "cat other.pem; openssl x509 -text -in cert.pem; cat key.pem".into(),
        ),
        (
            "ec -pkeyopt ec_paramgen_curve:P-384",
            format!("openssl ecparam -name secp384r1; {traditional}; cat cert.pem"),
        ),
    ];
    for (kind, command) in cases {
        let directory = CertificateDirectory::new();
        directory.run("mv cert.pem other.pem");
        directory.issue_certificate(kind, "second");
        directory.run(&format!("({command}) > both.pem"));
        let tls = Tls::from_pem_file(directory.path("both.pem")).expect(&command);
        let site = TestSite::serve(directory, tls, |server| server);
        assert_eq!(site.run_curl(&site.https), "hello", "{command}");
    }
}

#[test]
fn a_bad_file_is_named_with_its_error() {
    let directory = CertificateDirectory::new();
    directory.run(
        "openssl genpkey -algorithm ed25519 -out other.pem; head -3 cert.pem > cut.pem
         openssl pkey -in key.pem -aes128 -passout pass:secret -out locked.pem
         openssl pkey -in key.pem -outform der -out key.der; openssl genrsa -out weak.pem 1024",
    );
    for (chain, key, expected) in [
        ("cert.pem", "absent.pem", "absent.pem: No such file"),
        (
            "cert.pem",
            "other.pem",
            "other.pem is not the key of any certificate in",
        ),
        ("cert.pem", "locked.pem", "locked.pem is encrypted"),
        ("cert.pem", "key.der", "key.der holds no private key as PEM"),
        ("cert.pem", "weak.pem", "weak.pem holds no usable key"),
        ("cut.pem", "key.pem", "cut.pem is cut short"),
        (
            "key.pem",
            "cert.pem",
            "key.pem holds no certificate; give the certificate chain first",
        ),
    ] {
        let error = Tls::from_pem_files(directory.path(chain), directory.path(key)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_reload_keeps_connections_and_a_failed_one_keeps_the_certificate() {
    let directory = CertificateDirectory::new();
    let tls = directory.load_tls();
    let site = TestSite::serve(directory, tls.clone(), |server| server);
    let mut old = connect(&site);
    assert_hello(&mut old);
    site.directory.issue_certificate("ed25519", "second");
    assert!(connect(&site).write_all(b"G").is_err());
    tls.reload().unwrap();
    assert_hello(&mut connect(&site));
    let key = site.directory.read("key.pem");
    fs::write(site.directory.path("key.pem"), &key[..40]).unwrap();
    assert!(tls.reload().is_err());
    assert_hello(&mut connect(&site));
    assert_hello(&mut old);
}

#[test]
fn idle_and_half_open_connections_hold_no_coroutine() {
    let site = TestSite::start_with(|server| server.max_coroutines(2));
    let _half_open: Vec<_> = (0..20).map(|_| site.server.send([22, 3, 1])).collect();
    let mut idle: Vec<_> = (0..20).map(|_| connect(&site)).collect();
    idle.iter_mut().for_each(assert_hello);
    idle.iter_mut().for_each(assert_hello);
}

#[test]
fn a_handshake_has_a_deadline() {
    let site = TestSite::start_with(|server| server.head_timeout(Duration::from_millis(50)));
    site.server.connect().assert_closed();
    site.server.send([22, 3, 1]).assert_closed();
}

#[test]
fn plain_http_is_refused_with_the_cause() {
    let site = TestSite::start();
    assert_eq!(
        site.server.get("/").text(),
        "This port speaks TLS: use https.\n"
    );
}

#[test]
fn a_pipelined_response_does_not_wait_for_the_next_handler() {
    let site = TestSite::start();
    let mut client = connect(&site);
    let requests = format_get("/")
        + &format_get("/panic")
        + &format_get("/hold")
        + &format_get("/").repeat(2000);
    client.write_all(requests.as_bytes()).unwrap();
    read_until(&mut client, "hello");
    read_until(&mut client, "Error\r\n");
    site.run_curl(&format!("{}/open", site.http));
    read_until(&mut client, "held");
    (0..2000).for_each(|_| read_until(&mut client, "hello"));
    client.conn.refresh_traffic_keys().unwrap();
    assert_hello(&mut client);
}

#[test]
fn a_corrupt_record_gets_an_alert() {
    let site = TestSite::start();
    let mut client = connect(&site);
    assert_hello(&mut client);
    client
        .sock
        .write_all(&[&[23, 3, 3, 0, 32][..], &[0; 32]].concat())
        .unwrap();
    let error = client.read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains("BadRecordMac"), "{error}");
}

#[test]
fn shutdown_ends_idle_connections_gracefully() {
    let site = TestSite::start();
    let mut client = connect(&site);
    assert_hello(&mut client);
    let _silent = site.server.connect();
    site.server.handle.shutdown();
    let reader = thread::spawn(move || client.read(&mut [0]).unwrap());
    site.server.join();
    assert_eq!(reader.join().unwrap(), 0);
}

#[test]
fn a_key_on_one_line_loads() {
    let directory = CertificateDirectory::new();
    let [chain, key] = ["cert.pem", "key.pem"].map(|name| directory.read(name));
    for separator in [r"\n", r"\r\n", r"\\n", " ", ""] {
        let [chain, key] =
            [&chain, &key].map(|pem| format!("\"{}\"", pem.replace('\n', separator)));
        let result = Tls::from_pem(chain, key);
        assert!(result.is_ok(), "{separator:?}: {result:?}");
    }
}

#[test]
fn no_error_or_debug_output_holds_key_material() {
    let directory = CertificateDirectory::new();
    let [chain, key] = ["cert.pem", "key.pem"].map(|name| directory.read(name));
    let body: String = key.lines().filter(|line| !line.starts_with('-')).collect();
    let encoded_key = directory.run("base64 -w0 key.pem");
    let secrets = [&body[50..60], &encoded_key[110..120]];
    for text in [
        key.clone(),
        key.replace('\n', r"\n"),
        key.replace("KEY-----\n", "KEY").replace('\n', "") + "\n",
        key.replacen("-----\n", "", 1),
        key.replace(&body[40..44], "!!!!"),
        key[..150].to_owned(),
        body.clone(),
        encoded_key.clone(),
    ] {
        for result in [
            Tls::from_pem(&chain, &text),
            Tls::from_pem(&text, &chain),
            // The key itself, where its path belongs.
            Tls::from_pem_files(directory.path("cert.pem"), &text),
        ] {
            let output = format!(
                "{result:?} {:?}",
                result.as_ref().map_err(ToString::to_string)
            );
            for secret in secrets {
                let decimal = format!("{:?}", secret.as_bytes());
                let has_secret =
                    output.contains(secret) || output.contains(decimal.trim_matches(['[', ']']));
                assert!(!has_secret, "{output}");
            }
        }
    }
}

/// rustls keeps every record of a message until the message is complete, with any padding.
#[test]
fn a_handshake_message_in_too_many_records_ends_the_connection() {
    let site = TestSite::start_with(|server| server.head_timeout(Duration::MAX));
    let mut stream = TcpStream::connect(site.server.address).unwrap();
    // All but the end of a ClientHello of 65,000 bytes, at one byte a record.
    let message = [1, 0, 0xfd, 0xe8].into_iter().chain([0; 64_000]);
    let records: Vec<u8> = message.flat_map(|byte| [22, 3, 3, 0, 1, byte]).collect();
    let _ = stream.write_all(&records);
    stream.set_nonblocking(true).unwrap();
    tambour_services::wait_until("the server closes the connection", || {
        !(stream.peek(&mut [0])).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
}

#[test]
fn a_client_that_pads_every_record_is_served() {
    let site = TestSite::start();
    let line = format!(
        "openssl s_client -connect {} -CAfile cert.pem -ign_eof -tls1_3 -record_padding 16384",
        site.server.address
    );
    let output = site
        .directory
        .run_with_input(&line, "GET / HTTP/1.0\r\n\r\n");
    assert!(output.contains("hello"), "{output}");
}

#[test]
fn a_tcp_server_speaks_tls() {
    let directory = CertificateDirectory::new();
    let server = tambour::TcpServer::bind("127.0.0.1:0")
        .unwrap()
        .workers(1)
        .handle_signals(false);
    let (address, handle, tls) = (
        server.local_addr().unwrap(),
        server.handle(),
        directory.load_tls(),
    );
    thread::spawn(|| {
        server.serve_tls(tls, |mut connection| {
            let mut word = [0; 4];
            connection.read_exact(&mut word)?;
            connection.write_all(&word.to_ascii_uppercase())
        })
    });
    let _silent = TcpStream::connect(address).unwrap();
    let command = format!(
        "openssl s_client -connect {address} -CAfile cert.pem -verify_return_error -ign_eof -alpn imap"
    );
    let output = directory.run_with_input(&command, "ping");
    // "closed" is how openssl reports `close_notify`.
    assert!(
        output.contains("PING") && output.contains("closed"),
        "{output}"
    );
    handle.shutdown();
    handle.wait();
}
