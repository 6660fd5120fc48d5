use std::time::Duration;

use serde::Serialize;

/// One server-sent event. No input text can inject another field or event.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Event {
    /// Complete lines, without the blank line that terminates the event.
    lines: String,
}

impl Event {
    /// Adds the event's data. Line breaks of any kind reach the client as `\n`, and the data of two
    /// calls is joined with `\n`.
    pub fn data(self, data: impl AsRef<str>) -> Self {
        self.append_lines("data", data.as_ref())
    }

    /// Adds `data` as JSON.
    pub fn json_data(self, data: impl Serialize) -> Result<Self, serde_json::Error> {
        Ok(self.data(serde_json::to_string(&data)?))
    }

    /// Adds a comment, which clients ignore.
    pub fn comment(self, comment: impl AsRef<str>) -> Self {
        self.append_lines("", comment.as_ref())
    }

    /// Names the event, for `addEventListener`. A line break becomes a space.
    pub fn event(self, name: impl AsRef<str>) -> Self {
        self.append_single_line("event", name.as_ref())
    }

    /// Sets what the client sends as `Last-Event-ID` when it reconnects. A line break becomes a
    /// space.
    pub fn id(self, id: impl AsRef<str>) -> Self {
        self.append_single_line("id", id.as_ref())
    }

    /// Sets how long the client waits before it reconnects.
    pub fn retry(self, delay: Duration) -> Self {
        self.append_single_line("retry", &delay.as_millis().to_string())
    }

    fn append_single_line(self, field: &str, text: &str) -> Self {
        self.append_lines(field, &text.replace(['\r', '\n', '\0'], " "))
    }

    fn append_lines(mut self, field: &str, text: &str) -> Self {
        self.lines.reserve(field.len() + text.len() + 3);
        let mut rest = Some(text);
        while let Some(text) = rest {
            let (line, after) =
                text.split_at(memchr::memchr2(b'\r', b'\n', text.as_bytes()).unwrap_or(text.len()));
            self.lines.extend([field, ": ", line, "\n"]);
            rest = after.strip_prefix("\r\n").or(after.get(1..));
        }
        self
    }

    pub(super) fn write_to(&self, writer: &mut dyn std::io::Write) -> std::io::Result<()> {
        writer.write_all(self.lines.as_bytes())?;
        writer.write_all(b"\n")
    }
}
