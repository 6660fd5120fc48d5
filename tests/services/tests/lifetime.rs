//! The servers answer, and outlive neither their value nor their process.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::{env, thread};
use tambour_services::{Postgres, Redis, wait_until};

fn is_listening(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

#[test]
fn postgres_answers_until_dropped() {
    let postgres = thread::spawn(Postgres::start).join().unwrap();
    let query = [&postgres.url(), "-Atc", "select 6 * 7"];
    let output = Command::new("psql").args(query).output().unwrap();
    assert_eq!(output.stdout, b"42\n");
    let port = postgres.port();
    drop(postgres);
    assert!(!is_listening(port));
}

#[test]
fn redis_answers_until_its_owner_is_killed() {
    if env::var_os("OWN_A_SERVER").is_some() {
        let redis = Redis::start();
        eprintln!("{}", redis.port());
        let _ = std::io::stdin().read(&mut [0]);
        return;
    }
    let mut owner = Command::new(env::current_exe().unwrap())
        .args(["redis_answers", "--nocapture"])
        .env("OWN_A_SERVER", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(owner.stderr.take().unwrap()).lines();
    let port: u16 = lines.next().unwrap().unwrap().parse().unwrap();
    let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.write_all(b"PING\r\n").unwrap();
    let mut reply = [0; 7];
    client.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"+PONG\r\n");

    owner.kill().unwrap();
    owner.wait().unwrap();
    wait_until("Redis stops after its owner", || !is_listening(port));
}
