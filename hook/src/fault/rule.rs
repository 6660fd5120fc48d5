//! What a fault does, and to which calls.

use std::net::SocketAddr;
use std::time::Duration;

pub(super) const READ_CALLS: [&str; 6] =
    ["read", "readv", "recv", "recvfrom", "recvmsg", "recvmmsg"];
pub(super) const WRITE_CALLS: [&str; 8] = [
    "write", "writev", "send", "sendto", "sendmsg", "sendmmsg", "sendfile", "splice",
];
const OTHER_CALLS: [&str; 9] = [
    "connect",
    "accept",
    "poll",
    "ppoll",
    "select",
    "epoll_wait",
    "flock",
    "fsync",
    "fdatasync",
];

/// Whether a rule can apply to `call`. Locks and sleeps are excluded, because applying a rule
/// uses them.
pub(super) fn is_supported_call(call: &str) -> bool {
    READ_CALLS.contains(&call) || WRITE_CALLS.contains(&call) || OTHER_CALLS.contains(&call)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Delay(Duration),
    Error(i32),
    Shorten(usize),
    Switch,
}

/// One fault, and the calls that it applies to. Without a filter, those are every `connect`, read
/// and write on a network socket.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(super) action: Action,
    /// Calls that match on any descriptor.
    pub(super) calls: Vec<String>,
    /// Calls that match only on a network socket.
    pub(super) network_calls: Vec<&'static str>,
    pub(super) peer: Option<SocketAddr>,
    pub(super) route: Option<String>,
    pub(super) probability: f64,
    pub(super) skip_count: u64,
    pub(super) max_fire_count: u64,
}

impl Rule {
    fn new(action: Action) -> Rule {
        Rule {
            action,
            calls: Vec::new(),
            network_calls: Vec::new(),
            peer: None,
            route: None,
            probability: 1.0,
            skip_count: 0,
            max_fire_count: u64::MAX,
        }
    }

    /// Parks the caller for `duration` before the call. If the socket's own timeout is shorter, the call
    /// times out, as it would with a slow peer.
    pub fn delay(duration: Duration) -> Rule {
        Rule::new(Action::Delay(duration))
    }

    /// Fails the call with `errno`, such as `libc::ECONNRESET`, without making it.
    pub fn error(errno: i32) -> Rule {
        Rule::new(Action::Error(errno))
    }

    /// Lets a read or write transfer at most `bytes`. Datagrams stay whole, as do calls with ancillary
    /// data and those on a non-blocking pipe or Unix socket.
    pub fn shorten(bytes: usize) -> Rule {
        Rule::new(Action::Shorten(bytes))
    }

    /// Lets the worker's other coroutines run before the call, to expose races.
    pub fn switch() -> Rule {
        Rule::new(Action::Switch)
    }

    /// Applies to the libc call `name`, on any descriptor but standard output and error. It can be
    /// given several times.
    pub fn call(mut self, name: &str) -> Rule {
        let name = name.trim().to_ascii_lowercase();
        self.calls.push(if name == "accept4" {
            "accept".into()
        } else {
            name
        });
        self
    }

    /// Applies to reads from a network socket, whichever call the driver uses.
    pub fn reads(mut self) -> Rule {
        self.network_calls.extend(READ_CALLS);
        self
    }

    /// Applies to writes to a network socket, whichever call the driver uses.
    pub fn writes(mut self) -> Rule {
        self.network_calls.extend(WRITE_CALLS);
        self
    }

    /// Only on a socket that is connected, or connecting, to `address`.
    pub fn peer(self, address: impl Into<SocketAddr>) -> Rule {
        let address = address.into();
        let peer = Some(SocketAddr::new(address.ip().to_canonical(), address.port()));
        Rule { peer, ..self }
    }

    /// Only in the handler of `route`, written as it was given to the router: `/users/{id}`.
    pub fn route(self, route: &str) -> Rule {
        Rule {
            route: Some(route.into()),
            ..self
        }
    }

    /// Fires on this fraction of the matching calls, from 0 to 1. The seed determines which.
    pub fn probability(self, probability: f64) -> Rule {
        Rule {
            probability,
            ..self
        }
    }

    /// Skips the first `count` matching calls.
    pub fn after(self, count: u64) -> Rule {
        Rule {
            skip_count: count,
            ..self
        }
    }

    /// Fires at most `count` times.
    pub fn times(self, count: u64) -> Rule {
        Rule {
            max_fire_count: count,
            ..self
        }
    }

    /// Returns the reason if the rule is invalid.
    pub(super) fn validate(&self) -> Result<(), String> {
        let can_shorten = |call: &String| {
            READ_CALLS[..5].contains(&&**call) || WRITE_CALLS[..5].contains(&&**call)
        };
        if let Some(call) = self.calls.iter().find(|call| !is_supported_call(call)) {
            let supported = [&READ_CALLS[..], &WRITE_CALLS, &OTHER_CALLS]
                .concat()
                .join(", ");
            return Err(format!(
                "the call {call:?} does not support faults; choose from {supported}"
            ));
        }
        if !(0.0..=1.0).contains(&self.probability) {
            return Err(format!(
                "the probability is {}; use 0 to 1",
                self.probability
            ));
        }
        match self.action {
            Action::Error(errno @ ..=0) => Err(format!(
                "the error is {errno}; use one such as `libc::ECONNRESET`"
            )),
            Action::Shorten(0) => Err("the byte limit is 0; use at least 1".into()),
            Action::Shorten(_) => match self.calls.iter().find(|call| !can_shorten(call)) {
                Some(call) => Err(format!(
                    "{call} cannot be shortened; name a read or a write"
                )),
                None => Ok(()),
            },
            _ => Ok(()),
        }
    }
}
