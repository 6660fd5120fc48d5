//! What a file's content determines about its response: the `ETag` and the charset.
//!
//! A modification time does not identify content, since reproducible builds give every version the
//! same one. A file of up to `MAX_HASHED_LEN` bytes is identified by a hash of its content, on
//! which replicas agree. A larger one is identified by its inode's change time, which no program
//! can set. Results are cached by that time, so each version of a file is read once.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, UNIX_EPOCH};

const MAX_HASHED_LEN: u64 = 4 * 1024 * 1024;
/// The size of each read. Only the first chunk is checked for UTF-8.
const CHUNK_LEN: u64 = 64 * 1024;
/// The cache is cleared when it has this many entries, which take about 2 MiB.
const MAX_CACHE_LEN: usize = 16 * 1024;

#[derive(Clone, Copy)]
pub(super) struct Fingerprint {
    pub(super) hash: u64,
    /// Whether the content is UTF-8 and does not declare another charset.
    pub(super) is_utf8: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct FileVersion {
    device: u64,
    inode: u64,
    len: u64,
    change_time: (i64, i64),
}

/// The fingerprint of `file`. It may move the file's position.
pub(super) fn get_fingerprint(file: &File, metadata: &Metadata) -> io::Result<Fingerprint> {
    static CACHE: RwLock<BTreeMap<FileVersion, Fingerprint>> = RwLock::new(BTreeMap::new());
    let version = FileVersion {
        device: metadata.dev(),
        inode: metadata.ino(),
        len: metadata.len(),
        change_time: (metadata.ctime(), metadata.ctime_nsec()),
    };
    if let Some(fingerprint) = CACHE
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(&version)
    {
        return Ok(*fingerprint);
    }
    let is_recent = is_recent_change(version);
    let fingerprint = compute_fingerprint(file, version)?;
    if is_recent {
        return Ok(fingerprint);
    }
    let mut cache = CACHE.write().unwrap_or_else(PoisonError::into_inner);
    if cache.len() >= MAX_CACHE_LEN {
        cache.clear();
    }
    cache.insert(version, fingerprint);
    Ok(fingerprint)
}

/// Whether another write could still get the same change time, which advances once a kernel tick.
fn is_recent_change(version: FileVersion) -> bool {
    const MAX_TICK: Duration = Duration::from_millis(20);
    let (seconds, nanoseconds) = version.change_time;
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    now.abs_diff(Duration::new(seconds as u64, nanoseconds as u32)) < MAX_TICK
}

fn compute_fingerprint(file: &File, version: FileVersion) -> io::Result<Fingerprint> {
    let mut content = file.take(version.len);
    let mut chunk = Vec::with_capacity(version.len.min(CHUNK_LEN) as usize);
    let mut read_chunk = |chunk: &mut Vec<u8>| {
        chunk.clear();
        content.by_ref().take(CHUNK_LEN).read_to_end(chunk)
    };
    read_chunk(&mut chunk)?;
    let is_utf8 = is_utf8(&chunk, version.len > CHUNK_LEN);
    let mut hasher = DefaultHasher::new();
    if version.len > MAX_HASHED_LEN {
        // The device is omitted, because each host that mounts a shared volume numbers it
        // differently.
        (version.inode, version.change_time).hash(&mut hasher);
    } else {
        while !chunk.is_empty() {
            hasher.write(&chunk);
            read_chunk(&mut chunk)?;
        }
    }
    Ok(Fingerprint {
        hash: hasher.finish(),
        is_utf8,
    })
}

fn is_utf8(prefix: &[u8], is_truncated: bool) -> bool {
    // ASCII is valid in most charsets, so it proves nothing against a declaration in the document.
    if prefix.is_ascii() {
        return !declares_other_charset(prefix);
    }
    match str::from_utf8(prefix) {
        Ok(_) => true,
        Err(error) => is_truncated && error.error_len().is_none(),
    }
}

/// Whether markup has a `charset=` other than UTF-8 in its first 1,024 bytes, where browsers look.
fn declares_other_charset(prefix: &[u8]) -> bool {
    let head = String::from_utf8_lossy(&prefix[..prefix.len().min(1024)]).to_ascii_lowercase();
    let label = head
        .split_once("<meta")
        .and_then(|(_, rest)| rest.split_once("charset="));
    label.is_some_and(|(_, label)| {
        !label
            .trim_start_matches(['"', '\'', ' '])
            .starts_with("utf")
    })
}
