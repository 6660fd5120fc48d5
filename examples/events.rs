//! Server-sent events: whatever is posted goes to every listener.
//!
//! `cargo run --example events`, then `curl -N localhost:8080` and `curl -d hello localhost:8080`.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use tambour::Router;
use tambour::extract::State;
use tambour::response::sse::{Event, Sse};
use tambour::routing::get;

type Listeners = State<Arc<Mutex<Vec<SyncSender<Event>>>>>;

fn listen(listeners: Listeners) -> Sse<Receiver<Event>> {
    let (sender, events) = sync_channel(64);
    listeners.lock().unwrap().push(sender);
    Sse::new(events)
}

fn publish(listeners: Listeners, text: String) -> String {
    let event = Event::default().data(text);
    let mut listeners = listeners.lock().unwrap();
    // A listener that has left, or fallen too far behind, is dropped.
    listeners.retain(|listener| listener.try_send(event.clone()).is_ok());
    format!("sent to {}", listeners.len())
}

fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get(listen).post(publish))
        .with_state(Arc::default());
    tambour_examples::serve(app)
}
