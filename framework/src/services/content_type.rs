//! The media type of a file, by its extension.

use std::path::Path;

/// The types that `mime_guess` lacks, or for which it has an obsolete or unregistered name.
const OVERRIDES: &[(&[&str], &str)] = &[
    (&["cjs", "mjs"], "text/javascript"),
    (&["map", "topojson"], "application/json"),
    (&["jsonl", "ndjson"], "application/x-ndjson"),
    (&["yaml", "yml"], "application/yaml"),
    (&["toml"], "application/toml"),
    (&["xslt"], "application/xslt+xml"),
    (&["cbor"], "application/cbor"),
    (&["sql"], "application/sql"),
    (&["sqlite", "sqlite3"], "application/vnd.sqlite3"),
    (&["vcf"], "text/vcard"),
    (&["wgsl"], "text/wgsl"),
    (&["woff"], "font/woff"),
    (&["otf"], "font/otf"),
    (&["ico"], "image/vnd.microsoft.icon"),
    (&["psd"], "image/vnd.adobe.photoshop"),
    (&["dcm"], "application/dicom"),
    (&["m4a", "m4b", "m4p", "cmfa"], "audio/mp4"),
    (&["m4v", "cmfv"], "video/mp4"),
    (&["m4s"], "video/iso.segment"),
    (&["ts", "mts", "m2ts"], "video/mp2t"),
    (&["m3u8"], "application/vnd.apple.mpegurl"),
    (&["mkv"], "video/matroska"),
    (&["mka"], "audio/matroska"),
    (&["obj"], "model/obj"),
    (&["stl"], "model/stl"),
    (&["usdz"], "model/vnd.usdz+zip"),
    (&["mvt"], "application/vnd.mapbox-vector-tile"),
    (&["tgz"], "application/gzip"),
    (&["zst"], "application/zstd"),
    (&["rar"], "application/vnd.rar"),
    (&["deb"], "application/vnd.debian.binary-package"),
    (&["rpm"], "application/x-rpm"),
    (&["cer"], "application/pkix-cert"),
    (&["p12", "pfx"], "application/pkcs12"),
];

pub(super) fn find_media_type(path: &Path) -> &'static str {
    let extension = path.extension().unwrap_or_default();
    let is_listed = |extensions: &[&str]| {
        extensions
            .iter()
            .any(|it| extension.eq_ignore_ascii_case(it))
    };
    match OVERRIDES
        .iter()
        .find(|(extensions, _)| is_listed(extensions))
    {
        Some((_, media_type)) => media_type,
        None => mime_guess::from_path(path)
            .first_raw()
            .unwrap_or("application/octet-stream"),
    }
}
