//! A chat room over WebSockets. Each member has one task that reads and one that writes.
//!
//! `cargo run --example chat`, then open the address in two windows.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use tambour::extract::ws::{Message, WebSocket, WebSocketUpgrade, close_code};
use tambour::extract::{Path, State};
use tambour::response::{Html, Response};
use tambour::{Router, routing::get};

/// How many messages a member may fall behind before being dropped.
const MAX_PENDING_MESSAGES: usize = 256;

#[derive(Clone, Default)]
struct Room(Arc<Mutex<Vec<Arc<SyncSender<Message>>>>>);

impl Room {
    fn broadcast(&self, text: String) {
        let message = Message::text(text);
        let mut members = self.0.lock().unwrap();
        members.retain(|member| member.try_send(message.clone()).is_ok());
    }

    fn serve_member(&self, name: &str, socket: WebSocket) {
        let (sender, receiver) = socket.split();
        let (inbox, pending_messages) = sync_channel(MAX_PENDING_MESSAGES);
        tambour::spawn(move || {
            pending_messages
                .iter()
                .try_for_each(|message| sender.send(message))?;
            sender.send(Message::close(close_code::AGAIN, "too far behind"))
        });
        let inbox = Arc::new(inbox);
        let weak_inbox = Arc::downgrade(&inbox);
        self.0.lock().unwrap().push(inbox);

        self.broadcast(format!("{name} joined"));
        for message in receiver.flatten() {
            if let Message::Text(text) = message {
                self.broadcast(format!("{name}: {text}"));
            }
        }
        let is_other = |member: &Arc<_>| Arc::as_ptr(member) != weak_inbox.as_ptr();
        self.0.lock().unwrap().retain(is_other);
        self.broadcast(format!("{name} left"));
    }
}

fn join(State(room): State<Room>, Path(name): Path<String>, ws: WebSocketUpgrade) -> Response {
    ws.max_message_size(4096)
        .on_upgrade(move |socket| room.serve_member(&name, socket))
}

fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get(|| Html(include_str!("index.html"))))
        .route("/room/{name}", get(join))
        .with_state(Room::default());
    tambour_examples::serve(app)
}
