//! The gzip, brotli and zstd encoders.
//!
//! A streamed body keeps its encoder for as long as the client takes to read it, so the window,
//! which determines the encoder's memory, is limited. A buffered body is encoded at once. For a
//! small one, initializing the encoder costs more than encoding, so gzip and zstd encoders are
//! pooled. The brotli crate cannot reset an encoder.

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::{LazyLock, Mutex};

use flate2::{Compress, Compression, FlushCompress, Status};
use zstd::stream::raw::CParameter;

use super::CompressionLevel;
use crate::Body;
use crate::request::accept_encoding::Coding;

/// The base-2 logarithms of the largest windows; that of gzip is 32 KiB. At the default level, a
/// stream of 2.6 MB then takes under 4 MiB in brotli, and is 4% larger than with a 4 MiB window.
const MAX_BROTLI_WINDOW_LOG: u32 = 18;
const MAX_ZSTD_WINDOW_LOG: u32 = 20;
const MAX_ZSTD_TABLE_LOG: u32 = 18;

fn get_numeric_level(coding: Coding, level: CompressionLevel) -> u8 {
    [[1, 6, 9], [1, 4, 11], [1, 3, 19]][coding as usize][level as usize]
}

/// The limits of a zstd encoder. Without a pledged size, level 19 would allocate tens of MiB for
/// tables.
fn list_zstd_limits(level: CompressionLevel) -> impl Iterator<Item = CParameter> {
    let table_limits = [
        CParameter::HashLog(MAX_ZSTD_TABLE_LOG),
        CParameter::ChainLog(MAX_ZSTD_TABLE_LOG),
    ];
    let table_limits = table_limits
        .into_iter()
        .filter(move |_| level == CompressionLevel::Best);
    table_limits.chain([CParameter::WindowLog(MAX_ZSTD_WINDOW_LOG)])
}

/// Idle encoders for one level, at most one for each CPU.
struct EncoderPool<T>(LazyLock<Box<[PoolSlot<T>]>>);

/// Aligned, so that workers that use adjacent slots do not share a cache line.
#[repr(align(128))]
struct PoolSlot<T>(Mutex<Option<T>>);

impl<T> EncoderPool<T> {
    const fn new() -> Self {
        Self(LazyLock::new(|| {
            let slot_count = std::thread::available_parallelism().map_or(1, NonZero::get);
            (0..slot_count)
                .map(|_| PoolSlot(Mutex::new(None)))
                .collect()
        }))
    }

    /// Calls `encode` with the encoder in the slot of the caller's worker. It never waits: if a
    /// preempted request holds the slot, `create` makes a temporary encoder.
    fn with_encoder(
        &self,
        create: impl FnOnce() -> io::Result<T>,
        encode: impl FnOnce(&mut T) -> io::Result<Vec<u8>>,
    ) -> io::Result<Vec<u8>> {
        let worker_index = tambour_reactor::get_worker_id().unwrap_or(0) as usize;
        let Ok(mut slot) = self.0[worker_index % self.0.len()].0.try_lock() else {
            return encode(&mut create()?);
        };
        // An encoder that fails is dropped, so its state cannot affect another response.
        let mut encoder = slot.take().map_or_else(create, Ok)?;
        let output = encode(&mut encoder)?;
        *slot = Some(encoder);
        Ok(output)
    }
}

pub(super) fn encode_buffer(
    input: &[u8],
    coding: Coding,
    level: CompressionLevel,
) -> io::Result<Vec<u8>> {
    static GZIP_POOLS: [EncoderPool<Compress>; 3] = [const { EncoderPool::new() }; 3];
    static ZSTD_POOLS: [EncoderPool<zstd::bulk::Compressor<'static>>; 3] =
        [const { EncoderPool::new() }; 3];

    let numeric_level = get_numeric_level(coding, level);
    match coding {
        Coding::Gzip => GZIP_POOLS[level as usize].with_encoder(
            || {
                Ok(Compress::new_gzip(
                    Compression::new(numeric_level.into()),
                    15,
                ))
            },
            |encoder| encode_gzip_buffer(encoder, input),
        ),
        Coding::Zstd => ZSTD_POOLS[level as usize].with_encoder(
            || {
                let mut encoder = zstd::bulk::Compressor::new(numeric_level.into())?;
                list_zstd_limits(level).try_for_each(|limit| encoder.set_parameter(limit))?;
                Ok(encoder)
            },
            // The output is allocated for the worst case, and a slow client would keep all of it.
            |encoder| {
                encoder
                    .compress(input)
                    .map(|output| output.into_boxed_slice().into_vec())
            },
        ),
        Coding::Brotli => {
            let mut output = Vec::with_capacity(input.len() / 4 + 64);
            let write_input = |encoder: &mut dyn Write| encoder.write_all(input);
            encode_brotli(
                write_input,
                Some(input.len() as u64),
                numeric_level,
                &mut output,
            )?;
            Ok(output)
        }
    }
}

fn encode_gzip_buffer(encoder: &mut Compress, input: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::with_capacity(input.len() / 4 + 64);
    loop {
        let remaining = &input[encoder.total_in() as usize..];
        if encoder.compress_vec(remaining, &mut output, FlushCompress::Finish)? == Status::StreamEnd
        {
            encoder.reset();
            return Ok(output);
        }
        output.reserve(output.len());
    }
}

/// Writes `body` to `writer` in `coding`. If the body fails, or its length is not `expected_len`,
/// the coding's trailer is not written, so that the client sees the error.
pub(super) fn encode_stream(
    body: Body,
    expected_len: Option<u64>,
    coding: Coding,
    level: CompressionLevel,
    writer: &mut dyn Write,
) -> io::Result<()> {
    let write_body = |encoder: &mut dyn Write| match expected_len {
        Some(expected_len) => write_exact_len(body, expected_len, encoder),
        None => body.write_to(encoder),
    };
    let numeric_level = get_numeric_level(coding, level);
    match coding {
        Coding::Gzip => {
            let level = Compression::new(numeric_level.into());
            let mut encoder = flate2::write::GzEncoder::new(AbortableWriter(Some(writer)), level);
            write_body(&mut encoder).inspect_err(|_| encoder.get_mut().abort())?;
            encoder.try_finish()
        }
        Coding::Brotli => encode_brotli(write_body, expected_len, numeric_level, writer),
        Coding::Zstd => {
            let mut encoder = zstd::Encoder::new(writer, numeric_level.into())?;
            list_zstd_limits(level).try_for_each(|limit| encoder.set_parameter(limit))?;
            // With a known length, the encoder sizes its tables to the body.
            encoder.set_pledged_src_size(expected_len)?;
            write_body(&mut encoder)?;
            encoder.do_finish()
        }
    }
}

fn encode_brotli(
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    input_len: Option<u64>,
    quality: u8,
    writer: &mut dyn Write,
) -> io::Result<()> {
    // The encoder clears tables in proportion to its window, so a short body gets a small one.
    let window_log = input_len.map_or(MAX_BROTLI_WINDOW_LOG, |len| {
        (len.max(1).ilog2() + 1).clamp(10, MAX_BROTLI_WINDOW_LOG)
    });
    let parameters = brotli::enc::BrotliEncoderParams {
        quality: quality.into(),
        lgwin: window_log as i32,
        // Without a hint, or with one of 1 MiB or more, the encoder may select a 4 MiB hash table.
        size_hint: 1 << window_log,
        ..Default::default()
    };
    let mut encoder =
        brotli::CompressorWriter::with_params(AbortableWriter(Some(writer)), 8192, &parameters);
    write_input(&mut encoder).inspect_err(|_| encoder.get_mut().abort())?;
    // `into_inner` writes the trailer and discards any error, which `flush` then gets again.
    encoder.into_inner().flush()
}

/// Writes `body`, and fails unless it has `expected_len` bytes. The server cannot check this,
/// because the compressed response has no `Content-Length`.
fn write_exact_len(body: Body, expected_len: u64, writer: &mut dyn Write) -> io::Result<()> {
    let mut writer = LengthCheckedWriter {
        writer,
        remaining_len: expected_len,
    };
    body.write_to(&mut writer)?;
    match writer.remaining_len {
        0 => Ok(()),
        len => Err(io::Error::other(format!(
            "response body ended {len} bytes short of Content-Length ({expected_len})"
        ))),
    }
}

struct LengthCheckedWriter<'a> {
    writer: &'a mut dyn Write,
    remaining_len: u64,
}

impl Write for LengthCheckedWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() as u64 > self.remaining_len {
            return Err(io::Error::other(format!(
                "response body exceeds Content-Length: write of {} bytes with {} bytes remaining",
                bytes.len(),
                self.remaining_len
            )));
        }
        let count = self.writer.write(bytes)?;
        self.remaining_len -= count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// Rejects writes after `abort` and during a panic. A dropped encoder writes its trailer, which
/// would make a truncated body look complete.
struct AbortableWriter<'a>(Option<&'a mut dyn Write>);

impl AbortableWriter<'_> {
    fn abort(&mut self) {
        self.0 = None;
    }
}

impl Write for AbortableWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let writer = self.0.as_mut().filter(|_| !std::thread::panicking());
        writer.ok_or(io::ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush)
    }
}
