//! HTTP/2, on the `h2` crate and with no async runtime.
//!
//! The connection is a session that polls `h2`, and whose waker schedules it again. It never blocks.
//! Each stream is a task of its own, which calls its handler and queues frames in `h2`; a task that
//! must wait for data or for the client's window parks on its own waker. Tasks run in order of
//! arrival, so the responses to one read are all queued before the connection writes, once.

mod admission;
mod connection;
mod exchange;
mod flow_control;
mod io;
mod request_body;
mod request_head;
mod response_body;
mod stream;
mod upload;
mod upload_timer;

pub(super) use connection::Connection;
