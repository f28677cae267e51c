//! Finds manifest files and reads them as text, whatever their encoding.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use itertools::Itertools;

const SIZE_LIMIT_MIB: u64 = 256;

/// The files that a path stands for: itself, or the manifests in and below a folder. Hidden
/// entries are passed over, which also reads a mounted ConfigMap only once.
pub fn expand(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    let mut files = Vec::new();
    for entry in entries.iter().sorted_by_key(|entry| entry.file_name()) {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.starts_with('.') {
            continue;
        }
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(expand(&entry.path())?);
        } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
            files.push(entry.path());
        }
    }
    Ok(files)
}

/// The text of a file, or of standard input for `-`.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let limit = SIZE_LIMIT_MIB << 20;
    let too_large = || format!("it is larger than the limit of {SIZE_LIMIT_MIB} MiB; split it");
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= limit, too_large());
        Box::new(file)
    };
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    decode(&bytes)
}

fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        // Every field that the agent reads is ASCII, so a legacy code page can only garble
        // comments.
        _ if str::from_utf8(bytes).is_err() => (WINDOWS_1252, 0),
        _ => (UTF_8, 0),
    });
    match encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]) {
        // Files that were joined together have byte order marks in the middle.
        Some(text) if !text.contains('\0') => {
            Ok(text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
        }
        _ => bail!("it is not text; save it as UTF-8 or UTF-16"),
    }
}
