//! Getting the global subscriber out of its `Dispatch`.
//!
//! A forwarder has to pass on `downcast_raw` and `max_level_hint`, which `Dispatch` does not offer,
//! and `Dispatch` does not reveal its subscriber either, except in its `Debug` output:
//! `Dispatch::Global(Pointer { addr: 0x.., metadata: DynMetadata(0x..) })`. Formatting a pointer
//! exposes its provenance, so the reference can be rebuilt from those two addresses. Output in any
//! other format gives `None`, and tasks then use the subscriber directly.

use std::{mem, ptr};

use tracing_core::subscriber::NoSubscriber;
use tracing_core::{Dispatch, Subscriber};

pub(super) type GlobalSubscriber = &'static (dyn Subscriber + Send + Sync);

/// The subscriber of `dispatch`, if that is the one that `set_global_default` installed.
pub(super) fn get_global_subscriber(dispatch: &Dispatch) -> Option<GlobalSubscriber> {
    if dispatch.is::<NoSubscriber>() || !is_data_pointer_first() {
        return None;
    }
    let text = format!("{dispatch:?}");
    let (data, vtable) = text
        .strip_prefix("Dispatch::Global(Pointer { addr: 0x")?
        .strip_suffix(") })")?
        .split_once(", metadata: DynMetadata(0x")?;
    let parse_pointer = |digits| {
        let address = usize::from_str_radix(digits, 16).ok()?;
        Some(ptr::with_exposed_provenance::<()>(address))
    };
    let words = [parse_pointer(data)?, parse_pointer(vtable)?];
    // SAFETY: `Dispatch::Global` holds a `&'static (dyn Subscriber + Send + Sync)`. These are its
    // two words, in the order that `is_data_pointer_first` confirmed.
    Some(unsafe { mem::transmute::<[*const (); 2], GlobalSubscriber>(words) })
}

/// Whether a trait object's data pointer precedes its vtable, which the language does not promise.
fn is_data_pointer_first() -> bool {
    static SAMPLE: NoSubscriber = NoSubscriber::new();
    // SAFETY: a reference to a trait object is two initialized pointers.
    let words = unsafe { mem::transmute::<GlobalSubscriber, [*const (); 2]>(&SAMPLE) };
    ptr::addr_eq(words[0], &raw const SAMPLE)
}
