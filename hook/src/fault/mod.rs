//! Fault injection: delays, fails or shortens selected calls of any driver, with no change to the
//! driver or the handler.
//!
//! Rules apply to calls made in a runtime's coroutines, and not to the server's own connections.
//!
//! ```
//! use std::{io::ErrorKind, net::TcpListener, net::TcpStream};
//! # use tambour_hook::fault;
//! use fault::{Faults, Rule};
//!
//! let database = TcpListener::bind("127.0.0.1:0")?;
//! let address = database.local_addr()?;
//! let rule = Rule::error(libc::ECONNREFUSED).call("connect").peer(address);
//! let injection = Faults::seeded(1).rule(rule).inject()?;
//!
//! let connect = move || tambour_reactor::spawn(move || TcpStream::connect(address)).join().unwrap();
//! assert_eq!(connect().unwrap_err().kind(), ErrorKind::ConnectionRefused);
//! drop(injection);
//! assert!(connect().is_ok());
//! # std::io::Result::Ok(())
//! ```

mod apply;
mod registry;
mod rule;

pub use registry::{Faults, Injection};
pub use rule::Rule;

pub(crate) use apply::{apply_connect_faults, apply_faults, find_length_limit, retrigger_edge};
