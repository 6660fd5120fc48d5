//! Resolving return addresses to function names, with a cache for the whole process.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::frame_origin::FrameOrigin;
use super::lock_ignoring_poison;

/// The cache is cleared when it holds this many addresses.
const MAX_CACHED_ADDRESS_COUNT: usize = 1 << 15;

/// One function in a [`Backtrace`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Its name, or its address if the program was stripped.
    pub function: String,
    /// The file and line, with the `debuginfo` feature and a program that has debug information.
    pub location: Option<(PathBuf, u32)>,
    origin: FrameOrigin,
}

/// A coroutine's stack, innermost function first, without the runtime's frames at both ends.
#[derive(Clone, Debug, Default)]
pub struct Backtrace(Vec<PhysicalFrame>);

/// The functions that were inlined at one address, followed by the function that contains it.
type PhysicalFrame = Arc<[Frame]>;

impl Backtrace {
    pub(super) fn resolve(return_addresses: &[usize]) -> Self {
        Self::trim(
            return_addresses
                .iter()
                .copied()
                .map(resolve_cached)
                .collect(),
        )
    }

    /// Removes the frames that call the program's outermost function, and those from the
    /// runtime's entry point inwards.
    fn trim(mut frames: Vec<PhysicalFrame>) -> Self {
        use FrameOrigin::{Program, Runtime, StandardLibrary};
        let origins: Vec<FrameOrigin> = frames.iter().map(get_physical_origin).collect();
        if let Some(outermost) = origins.iter().rposition(|&origin| origin == Program) {
            frames.truncate(outermost + 1);
        }
        let entry_point = origins
            .iter()
            .take_while(|origin| matches!(origin, Runtime | StandardLibrary))
            .enumerate()
            .filter(|&(_, &origin)| origin == Runtime)
            .last();
        if let Some((index, _)) = entry_point
            && index + 1 < frames.len()
        {
            frames.drain(..=index);
        }
        Self(frames)
    }

    /// The frames, including those of inlined functions. There are none if the coroutine did not
    /// run in time to walk its stack.
    pub fn frames(&self) -> impl DoubleEndedIterator<Item = &Frame> {
        self.0.iter().flat_map(|inlined| inlined.iter())
    }

    /// As [`frames`](Self::frames) without those of the standard library, unless that leaves none.
    pub(super) fn get_summary_frames(&self) -> Vec<&Frame> {
        let is_standard = |frame: &Frame| frame.origin == FrameOrigin::StandardLibrary;
        let is_all_standard = self.frames().all(is_standard);
        self.frames()
            .filter(|frame| is_all_standard || !is_standard(frame))
            .collect()
    }
}

/// A handler may be inlined into the framework's frame, which then counts as the program's.
fn get_physical_origin(inlined: &PhysicalFrame) -> FrameOrigin {
    let is_program = |frame: &Frame| frame.origin == FrameOrigin::Program;
    match inlined.last() {
        Some(outermost) if !inlined.iter().any(is_program) => outermost.origin,
        _ => FrameOrigin::Program,
    }
}

fn resolve_cached(return_address: usize) -> PhysicalFrame {
    static CACHE: Mutex<BTreeMap<usize, PhysicalFrame>> = Mutex::new(BTreeMap::new());
    let mut cache = lock_ignoring_poison(&CACHE);
    if let Some(frames) = cache.get(&return_address) {
        return frames.clone();
    }
    let frames: PhysicalFrame = resolve_uncached(return_address).into();
    if frames.is_empty() {
        // A failure is not cached: the object's file cannot be read while descriptors or memory
        // are exhausted, which is just when a dump is taken.
        let address = format!("{:#x}", return_address - 1);
        return Arc::new([Frame::new(&address, None)]);
    }
    if cache.len() == MAX_CACHED_ADDRESS_COUNT {
        cache.clear();
    }
    cache.insert(return_address, frames.clone());
    frames
}

fn resolve_uncached(return_address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    cfg_select! {
        feature = "debuginfo" => {
            ::backtrace::resolve(return_address as *mut _, |symbol| {
                let location = symbol.filename().map(PathBuf::from).zip(symbol.lineno());
                let name = symbol.name().and_then(|name| name.as_str());
                frames.extend(name.map(|name| Frame::new(name, location)));
            });
        }
        _ => {
            let name = super::symbol_table::find_symbol(return_address - 1);
            frames.extend(name.map(|name| Frame::new(&name, None)));
        }
    }
    frames
}

impl Frame {
    fn new(symbol: &str, location: Option<(PathBuf, u32)>) -> Self {
        let function = format!("{:#}", rustc_demangle::demangle(symbol));
        let origin = match &location {
            // With line tables alone, an inlined function's name does not include its crate.
            Some((file, _)) => FrameOrigin::from_file(file),
            None => FrameOrigin::from_symbol(symbol, &function),
        };
        Self {
            function,
            location,
            origin,
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.function)?;
        match &self.location {
            Some((file, line)) => write!(formatter, " at {}:{line}", file.display()),
            None => Ok(()),
        }
    }
}

/// One indented line for each frame.
impl fmt::Display for Backtrace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.frames()
            .try_for_each(|frame| writeln!(formatter, "    {frame}"))
    }
}
