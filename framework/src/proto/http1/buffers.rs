//! Buffers that a connection borrows while it runs. Each pooled coroutine keeps one set, so an idle
//! connection has none and a request allocates none.

use std::cell::Cell;

use super::encode::{BodyLength, Persistence, write_head};
use crate::proto::common::Reply;
use crate::proto::common::date::DateCache;

/// Small, because a parked request keeps its buffers.
const INITIAL_INPUT_CAPACITY: usize = 512;
const INITIAL_OUTPUT_CAPACITY: usize = 256;

/// The input grows to this while reads fill it, and further only for a partial head.
pub(super) const INPUT_BUFFER_SIZE: usize = 16 * 1024;

/// Responses are buffered up to this size. A body that would exceed it is written without a copy.
pub(super) const OUTPUT_BUFFER_SIZE: usize = 16 * 1024;

thread_local!(static CACHED: Cell<Option<Box<Buffers>>> = const { Cell::new(None) });

pub(super) struct Buffers {
    pub(super) input: Vec<u8>,
    pub(super) output: Output,
}

/// Responses that are encoded and not yet sent.
pub(super) struct Output {
    pub(super) bytes: Vec<u8>,
    date: DateCache,
}

impl Output {
    #[inline(always)]
    pub(super) fn write_head(
        &mut self,
        reply: &Reply,
        length: BodyLength,
        persistence: Persistence,
    ) {
        write_head(
            &mut self.bytes,
            reply,
            length,
            persistence,
            self.date.get_line(),
        );
    }
}

impl Buffers {
    #[inline]
    pub(super) fn acquire() -> Box<Self> {
        CACHED.take().unwrap_or_else(Self::new)
    }

    #[cold]
    fn new() -> Box<Self> {
        let output = Output {
            bytes: Vec::with_capacity(INITIAL_OUTPUT_CAPACITY),
            date: DateCache::new(),
        };
        Box::new(Self {
            input: Vec::with_capacity(INITIAL_INPUT_CAPACITY),
            output,
        })
    }

    #[inline(always)]
    pub(super) fn release(mut self: Box<Self>) {
        self.input.clear();
        self.output.bytes.clear();
        if (INITIAL_INPUT_CAPACITY..=INPUT_BUFFER_SIZE).contains(&self.input.capacity())
            && self.output.bytes.capacity() <= 2 * OUTPUT_BUFFER_SIZE
        {
            CACHED.with(|cached| cached.set(Some(self)));
        }
    }
}
