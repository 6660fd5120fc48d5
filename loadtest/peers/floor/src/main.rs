//! The kernel's floor: one edge-triggered epoll loop that answers each blank line with canned bytes.
//!
//! It parses and routes nothing, and relies on requests arriving whole and replies fitting the
//! socket's buffer. The load test's checks would fail it if either were untrue.

use memchr::memmem::Finder;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{RecvFlags, SendFlags, SocketFlags, accept_with, listen, recv, send, sockopt};
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{env, io};

const HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/plain; charset=utf-8\r\n\
    content-length: 13\r\ndate: Thu, 01 Jan 1970 00:00:00 GMT\r\n";
const LISTENER: u64 = u64::MAX;

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(env::var("ADDRESS").map_err(io::Error::other)?)?;
    listen(&listener, 4096)?;
    listener.set_nonblocking(true)?;
    sockopt::set_tcp_nodelay(&listener, true)?;
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    let interest = EventFlags::IN | EventFlags::ET;
    epoll::add(&poller, &listener, EventData::new_u64(LISTENER), interest)?;

    let mut input = [0; 4096];
    let reply = format!("{HEAD}\r\nHello, World!");
    let replies = reply.repeat(input.len() / 4);
    let last_reply = format!("{HEAD}connection: close\r\n\r\nHello, World!");
    let blank_line = Finder::new("\r\n\r\n");
    let mut sockets: Vec<Option<OwnedFd>> = Vec::new();
    let mut events = Vec::with_capacity(1024);
    loop {
        events.clear();
        epoll::wait(&poller, spare_capacity(&mut events), None)?;
        for event in &events {
            if event.data.u64() == LISTENER {
                while let Ok(socket) = accept_with(&listener, SocketFlags::NONBLOCK) {
                    let key = socket.as_raw_fd() as usize;
                    epoll::add(&poller, &socket, EventData::new_u64(key as u64), interest)?;
                    sockets.resize_with(sockets.len().max(key + 1), || None);
                    sockets[key] = Some(socket);
                }
                continue;
            }
            let slot = &mut sockets[event.data.u64() as usize];
            let Some(socket) = slot else { continue };
            let keep = match recv(&*socket, &mut input, RecvFlags::empty()) {
                Ok((length @ 1.., _)) => {
                    let requests = &input[..length];
                    let keep = !requests.ends_with(b"close\r\n\r\n");
                    let count = blank_line.find_iter(requests).count();
                    let output = if keep {
                        &replies[..count * reply.len()]
                    } else {
                        &last_reply
                    };
                    send(&*socket, output.as_bytes(), SendFlags::NOSIGNAL).is_ok() && keep
                }
                result => result == Err(rustix::io::Errno::AGAIN),
            };
            if !keep {
                *slot = None;
            }
        }
    }
}
