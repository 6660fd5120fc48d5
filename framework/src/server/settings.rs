//! The builder methods that the HTTP, TCP and UDP servers share.

/// For a server with `new()` and the field `listeners: Vec<Listener>`.
macro_rules! define_listener_methods {
    () => {
        /// Listens on every address that `address` resolves to. Connections queue from now on.
        ///
        /// # Errors
        ///
        /// If the address is in use, also by another Tambour, or is not permitted. The error names the
        /// address.
        pub fn bind(
            address: impl std::net::ToSocketAddrs + std::fmt::Debug,
        ) -> std::io::Result<Self> {
            Self::new()?.also_bind(address)
        }

        /// Uses a socket that is already listening, such as a `TcpListener` or a `UnixListener`.
        pub fn from_listener(listener: impl Into<std::os::fd::OwnedFd>) -> std::io::Result<Self> {
            Self::new()?.also_from_listener(listener)
        }

        /// Adds a listener, as [`Self::bind`] makes one.
        pub fn also_bind(
            mut self,
            address: impl std::net::ToSocketAddrs + std::fmt::Debug,
        ) -> std::io::Result<Self> {
            super::listener::bind_all(address, &mut self.listeners)?;
            Ok(self)
        }

        /// Adds a listener, as [`Self::from_listener`] takes one.
        pub fn also_from_listener(
            mut self,
            listener: impl Into<std::os::fd::OwnedFd>,
        ) -> std::io::Result<Self> {
            self.listeners
                .push(super::listener::adopt_listener(listener.into())?);
            Ok(self)
        }

        /// The first TCP address, which gives the port after binding port 0.
        pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            let none = || {
                std::io::Error::new(
                    std::io::ErrorKind::NotFound,
                    "the server has no TCP listener",
                )
            };
            self.local_addrs().first().copied().ok_or_else(none)
        }

        /// Every TCP address, in the order they were added.
        pub fn local_addrs(&self) -> Vec<std::net::SocketAddr> {
            self.listeners
                .iter()
                .filter_map(|listener| listener.address)
                .collect()
        }
    };
}

/// For a server with the field `lifecycle: Lifecycle`.
macro_rules! define_lifecycle_methods {
    () => {
        /// A handle that stops the server from any thread or handler.
        pub fn handle(&self) -> crate::ServerHandle {
            self.lifecycle.handle.clone()
        }

        /// The number of workers. Default: one for each usable core.
        pub fn workers(mut self, count: usize) -> Self {
            self.lifecycle.runtime = self.lifecycle.runtime.workers(count);
            self
        }

        /// How long a handler may compute before it is preempted.
        pub fn slice(mut self, slice: std::time::Duration) -> Self {
            self.lifecycle.runtime = self.lifecycle.runtime.slice(slice);
            self
        }

        /// The stack that each handler gets, in bytes.
        pub fn stack_size(mut self, bytes: usize) -> Self {
            self.lifecycle.runtime = self.lifecycle.runtime.stack_size(bytes);
            self
        }

        /// Tells `listener` of every change of a coroutine's state.
        pub fn listener(mut self, listener: impl crate::coroutine::Listener) -> Self {
            self.lifecycle.runtime = self.lifecycle.runtime.listener(listener);
            self
        }

        /// How long handlers and tasks get to finish at shutdown. Default: 30 s. Past it, `serve` logs
        /// what it abandons and returns.
        pub fn shutdown_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.lifecycle.shutdown_timeout = timeout;
            self
        }

        /// Whether SIGTERM and SIGINT shut the server down. Default: they do.
        pub fn handle_signals(mut self, handle: bool) -> Self {
            self.lifecycle.handles_signals = handle;
            self
        }

        /// How long the server keeps serving after shutdown is requested, before `shutdown_timeout`
        /// starts. Default: zero. Meanwhile [`ServerHandle::is_shutting_down`] is true, so a readiness
        /// probe can fail, and a balancer can stop sending traffic.
        ///
        /// [`ServerHandle::is_shutting_down`]: crate::ServerHandle::is_shutting_down
        pub fn drain_delay(mut self, delay: std::time::Duration) -> Self {
            self.lifecycle.drain_delay = delay;
            self
        }

        /// Serves `router` on `server` for as long as this server runs, including its shutdown. Use it
        /// for probes and metrics. `server` gets one worker, and ignores signals.
        pub fn admin(mut self, server: crate::Server, router: crate::Router) -> Self {
            self.lifecycle
                .companions
                .push(server.into_companion(router));
            self
        }
    };
}

pub(super) use {define_lifecycle_methods, define_listener_methods};
