//! The drain delay, the admin server, waiting on a handle, and notifications to systemd.

use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;
use std::{env, thread};

use tambour::http::StatusCode;
use tambour::{Server, routing};
use tambour_services::{run_in_subprocess, wait_until};

use crate::app;
use crate::support::{Client, IO_TIMEOUT, TestServer, format_get};

#[test]
fn readiness_fails_during_the_drain_delay_while_requests_are_served() {
    let server = Server::bind("127.0.0.1:0")
        .unwrap()
        .drain_delay(Duration::from_secs(3));
    let handle = server.handle();
    let ready = move || match handle.is_shutting_down() {
        true => StatusCode::SERVICE_UNAVAILABLE,
        false => StatusCode::OK,
    };
    let server = TestServer::serve(
        server,
        app::create_router().route("/ready", routing::get(ready)),
    );
    assert_eq!(server.get("/ready").status, 200);
    server.handle.shutdown();
    // Longer than a listener stays open without the delay.
    thread::sleep(Duration::from_millis(200));
    assert_eq!(server.get("/ready").status, 503);
    assert!(!server.get("/").has_connection_close());
    server.join();
}

#[test]
fn the_admin_server_and_the_handle_outlast_the_drain() {
    let admin = Server::bind("127.0.0.1:0").unwrap();
    let admin_address = admin.local_addr().unwrap();
    let (router, latch) = app::create_latched_router();
    let server = TestServer::start_with(router, |server| server.admin(admin, app::create_router()));
    let handles = [(); 2].map(|()| server.handle.clone());
    let [shutdown_handle, stop_handle] = handles;
    let shutdown_waiter = thread::spawn(move || shutdown_handle.wait_for_shutdown());
    let stop_waiter = thread::spawn(move || stop_handle.wait());
    let mut client = server.send(format_get("/latch"));
    latch.wait_for_arrivals(1);
    assert!(!shutdown_waiter.is_finished());

    server.handle.shutdown();
    wait_until("the first waiter returns", || shutdown_waiter.is_finished());
    wait_until("connections are refused", || {
        TcpStream::connect(server.address).is_err()
    });
    Client::connect(admin_address).assert_reusable();
    assert!(!stop_waiter.is_finished());

    latch.open();
    client.assert_final_response(200);
    drop(client);
    wait_until("the second waiter returns", || stop_waiter.is_finished());
    assert!(TcpStream::connect(admin_address).is_err());
    server.join();
}

#[test]
fn systemd_is_notified_of_readiness_and_of_shutdown() {
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("NOTIFY_SOCKET={}/notify", directory.path().display());
    run_in_subprocess(&[&variable], || {
        let systemd = UnixDatagram::bind(env::var("NOTIFY_SOCKET").unwrap()).unwrap();
        systemd.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        let receive_message = || {
            let mut buffer = [0; 64];
            let len = systemd.recv(&mut buffer).unwrap();
            String::from_utf8(buffer[..len].to_vec()).unwrap()
        };
        let server = Server::bind("127.0.0.1:0").unwrap().workers(1);
        let handle = server.handle();
        thread::spawn(|| server.serve(app::create_router()));
        assert_eq!(receive_message(), "READY=1");
        handle.shutdown();
        assert_eq!(receive_message(), "STOPPING=1");
        // The subprocess exits without dropping its own, unused directory.
        std::fs::remove_dir(directory.path()).unwrap();
    });
}
