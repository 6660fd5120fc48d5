//! Spans at any concurrency.
//!
//! `tracing-subscriber`'s registry keeps spans in a slab with one shard per thread, and panics on
//! the 4,097th live thread that uses it (the 129th on a 32-bit target). A task is a thread to it,
//! on either back end. Only two calls need a shard: `new_span` and `try_close`.
//!
//! So once there is a global subscriber, each task gets a [`Forwarder`] to it as its default. Every
//! call goes straight through, except those two in a thread that has no [`Permit`]. Those run on a
//! [`proxy`] thread while the caller waits. Span ids are the subscriber's own, so it does not
//! matter who created a span. A program with no global subscriber sees none of this.
//!
//! A subscriber also keeps state per thread, which the proxy lacks:
//!
//! - The entered spans determine a new span's parent and the result of filters such as
//!   `[request]=debug`. The proxy enters the caller's spans for the duration of its call.
//! - Per-layer filters record their results in `enabled`, and the next `new_span` or `event` on
//!   that thread consumes them. The proxy therefore repeats `enabled`. The caller's results stay
//!   unconsumed and would filter its next event, so they are overwritten first: see [`FilterState`].

mod fields;
mod global;
mod proxy;

use std::any::TypeId;
use std::cell::{Cell, OnceCell, RefCell};
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tracing_core::span::{Attributes, Current, Id, Record};
use tracing_core::{Dispatch, Event, Interest, LevelFilter, Metadata, Subscriber, dispatcher};

use fields::OwnedAttributes;
use global::GlobalSubscriber;

/// Half of the registry's shards. The rest are for the proxies and the program's own threads.
const MAX_PERMIT_COUNT: usize = if usize::BITS == 64 { 2048 } else { 64 };

static PERMIT_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static HAS_FORWARDER: Cell<bool> = const { Cell::new(false) };
    /// First used before the registry's thread-locals and so destroyed after them: the shard is
    /// free by the time that the permit is.
    static THREAD_STATE: ThreadState = const {
        ThreadState {
            permit: OnceCell::new(),
            entered_spans: RefCell::new(Vec::new()),
            filter_state: Cell::new(FilterState::Consumed),
        }
    };
}

struct ThreadState {
    permit: OnceCell<Permit>,
    /// Outermost first. Maintained only until the thread has a permit.
    entered_spans: RefCell<Vec<Id>>,
    filter_state: Cell<FilterState>,
}

/// The right to a shard. The registry keeps a shard until its thread exits, so a permit does too.
struct Permit;

/// What the subscriber's per-layer filters have recorded in this thread.
#[derive(Clone, Copy, PartialEq)]
enum FilterState {
    Consumed,
    /// The results for the span or event that is about to be dispatched.
    Pending,
    /// The results for a span that a proxy created.
    Stale,
}

/// Makes a [`Forwarder`] the calling thread's default, if the global subscriber is its default now.
#[inline]
pub(crate) fn install_forwarder() {
    if LevelFilter::current() != LevelFilter::OFF && !HAS_FORWARDER.get() {
        replace_default();
    }
}

#[cold]
fn replace_default() {
    static FORWARDER: OnceLock<Dispatch> = OnceLock::new();
    if let Some(subscriber) = dispatcher::get_default(global::get_global_subscriber) {
        let forwarder = FORWARDER.get_or_init(|| Dispatch::new(Forwarder(subscriber)));
        // The default is dropped with the thread's other thread-locals.
        mem::forget(dispatcher::set_default(forwarder));
        HAS_FORWARDER.set(true);
    }
}

/// Whether the calling thread has a permit, after taking one if any is free.
fn acquire_permit() -> bool {
    let increment = |count| (count < MAX_PERMIT_COUNT).then_some(count + 1);
    let acquire = |state: &ThreadState| {
        state.permit.get().is_some()
            || PERMIT_COUNT.try_update(Relaxed, Relaxed, increment).is_ok()
                && state.permit.set(Permit).is_ok()
    };
    THREAD_STATE.try_with(acquire).unwrap_or(false)
}

impl Drop for Permit {
    fn drop(&mut self) {
        PERMIT_COUNT.fetch_sub(1, Relaxed);
    }
}

fn replace_filter_state(new_state: FilterState) -> FilterState {
    THREAD_STATE
        .try_with(|state| state.filter_state.replace(new_state))
        .unwrap_or(FilterState::Consumed)
}

fn update_entered_spans(update: impl FnOnce(&mut Vec<Id>)) {
    let _ = THREAD_STATE.try_with(|state| {
        if state.permit.get().is_none() {
            update(&mut state.entered_spans.borrow_mut());
        }
    });
}

struct Forwarder(GlobalSubscriber);

impl Forwarder {
    /// Precedes a call that consumes this thread's filter results. `tracing` skips `enabled` for a
    /// call site that is always enabled, which would leave stale results in effect.
    fn refresh_filters(&self, metadata: &Metadata<'_>) {
        if replace_filter_state(FilterState::Consumed) == FilterState::Stale {
            self.0.enabled(metadata);
        }
    }

    #[cold]
    fn create_span_on_proxy(&self, attributes: &Attributes<'_>) -> Id {
        let subscriber = self.0;
        let filter_state = replace_filter_state(FilterState::Consumed);
        if filter_state != FilterState::Consumed {
            replace_filter_state(FilterState::Stale);
        }
        let attributes = OwnedAttributes::copy_from(attributes);
        self.call_on_proxy(move || {
            attributes.with_borrowed(|attributes| {
                if filter_state == FilterState::Pending {
                    subscriber.enabled(attributes.metadata());
                }
                subscriber.new_span(attributes)
            })
        })
    }

    /// Runs `call` on a proxy that has entered the caller's spans.
    #[cold]
    fn call_on_proxy<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> T {
        let (subscriber, mut entered_spans) = (self.0, Vec::new());
        update_entered_spans(|spans| entered_spans.clone_from(spans));
        // A span that a thread without a forwarder created is entered without our knowledge.
        if let Some(current) = subscriber.current_span().id()
            && !entered_spans.contains(current)
        {
            entered_spans.push(current.clone());
        }
        proxy::run_on_proxy(move || {
            entered_spans.iter().for_each(|id| subscriber.enter(id));
            let _exit = mem::DropGuard::new(entered_spans, |spans| {
                spans.iter().rev().for_each(|id| subscriber.exit(id));
            });
            call()
        })
    }
}

impl Subscriber for Forwarder {
    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        if !acquire_permit() {
            return self.create_span_on_proxy(attributes);
        }
        self.refresh_filters(attributes.metadata());
        self.0.new_span(attributes)
    }

    fn try_close(&self, id: Id) -> bool {
        let subscriber = self.0;
        if acquire_permit() {
            return subscriber.try_close(id);
        }
        self.call_on_proxy(move || subscriber.try_close(id))
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_enabled = self.0.enabled(metadata);
        // A global filter that rejects the call site also clears the per-layer results.
        replace_filter_state(match is_enabled {
            true => FilterState::Pending,
            false => FilterState::Consumed,
        });
        is_enabled
    }

    fn event_enabled(&self, event: &Event<'_>) -> bool {
        self.refresh_filters(event.metadata());
        self.0.event_enabled(event)
    }

    fn event(&self, event: &Event<'_>) {
        self.0.event(event);
    }

    fn enter(&self, id: &Id) {
        update_entered_spans(|spans| spans.push(id.clone()));
        self.0.enter(id);
    }

    fn exit(&self, id: &Id) {
        update_entered_spans(|spans| {
            if let Some(index) = spans.iter().rposition(|entered| entered == id) {
                spans.remove(index);
            }
        });
        self.0.exit(id);
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.0.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.0.max_level_hint()
    }

    fn record(&self, id: &Id, values: &Record<'_>) {
        self.0.record(id, values);
    }

    fn record_follows_from(&self, id: &Id, follows: &Id) {
        self.0.record_follows_from(id, follows);
    }

    fn clone_span(&self, id: &Id) -> Id {
        self.0.clone_span(id)
    }

    fn current_span(&self) -> Current {
        self.0.current_span()
    }

    /// `tracing-opentelemetry` and `tracing-error` find their layers through a span's dispatcher.
    unsafe fn downcast_raw(&self, type_id: TypeId) -> Option<*const ()> {
        // SAFETY: the subscriber is static, so what it returns outlives `self`.
        unsafe { self.0.downcast_raw(type_id) }
    }
}
