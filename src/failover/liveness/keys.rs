//! The secret that nodes share.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub const TAG_BYTES: usize = 32;
const MIN_KEY_LENGTH: usize = 16;
const MAX_BYTES: u64 = 4096;

/// The cluster's keys. The first key signs and each is accepted, so that a key can be rotated.
#[derive(Clone)]
pub struct Keys(Vec<Hmac<Sha256>>);

impl Keys {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "it has more than {MAX_BYTES} bytes");
            Self::parse(&bytes)
        };
        read().with_context(|| format!("cannot use --cluster-key-file {}", path.display()))
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let (text, _, is_binary) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_binary, "it is not text; make a key with `openssl rand -hex 32`");
        let keys: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let count = keys.len();
        ensure!(
            (1..=2).contains(&count),
            "it has {count} lines; give one key, or two in a rotation"
        );
        let is_long = keys.iter().all(|key| key.len() >= MIN_KEY_LENGTH);
        ensure!(is_long, "a key needs at least {MIN_KEY_LENGTH} characters");
        let keys = keys.into_iter().map(|key| Hmac::new_from_slice(key.as_bytes()));
        Ok(Self(keys.collect::<Result<_, _>>()?))
    }

    pub fn sign(&self, bytes: &[u8]) -> [u8; TAG_BYTES] {
        self.0[0].clone().chain_update(bytes).finalize().into_bytes().into()
    }

    pub fn accept(&self, bytes: &[u8], tag: &[u8]) -> bool {
        self.0.iter().any(|key| key.clone().chain_update(bytes).verify_slice(tag).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_key_however_it_was_saved() {
        let key = "0123456789abcdef";
        let utf16 =
            format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let tag = Keys::parse(key.as_bytes()).unwrap().sign(b"");
        for (file, expected_error) in [
            (format!("{key}\n").into_bytes(), None),
            (format!("\u{feff} {key} \r\n\r\n").into(), None),
            (format!("{key}\nanother key, being retired").into(), None),
            (utf16, None),
            ("".into(), Some("0 lines")),
            ([key; 3].join("\n").into(), Some("3 lines")),
            ("short".into(), Some("at least 16")),
            (vec![0x80; 32], Some("not text")),
        ] {
            match (Keys::parse(&file), expected_error) {
                (Ok(keys), None) => assert_eq!(keys.sign(b""), tag),
                (Err(error), Some(words)) => assert!(error.to_string().contains(words), "{error}"),
                _ => panic!("{file:?} should give {expected_error:?}"),
            }
        }
    }
}
