//! Cuts the server's byte stream into JSON messages, which have no delimiter between them.

use bytes::{Buf, BytesMut};
use tokio_util::codec::Decoder;

use super::Error;

/// The largest message accepted.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// Past this size, the buffer is given back once its message has been cut out.
const KEPT_CAPACITY: usize = 1 << 20;

/// Finds where a message ends, looking at each byte once however the stream is split.
#[derive(Debug)]
pub struct Frames {
    limit: usize,
    scanned: usize,
    depth: usize,
    in_string: bool,
}

impl Frames {
    pub fn new(limit: usize) -> Self {
        Self { limit, scanned: 0, depth: 0, in_string: false }
    }

    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        while let Some(&byte) = bytes.get(self.scanned) {
            self.scanned += 1;
            match byte {
                b'"' => self.in_string = !self.in_string,
                b'\\' if self.in_string => self.scanned += 1,
                _ if self.in_string => {
                    // Only a quote or a backslash matters inside a string, so skip ahead to the next one.
                    let rest = &bytes[self.scanned..];
                    self.scanned += memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
                }
                b'{' => self.depth += 1,
                b'}' => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Some(std::mem::take(&mut self.scanned));
                    }
                }
                _ => {}
            }
        }
        None
    }
}

impl Decoder for Frames {
    type Item = BytesMut;
    type Error = Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<BytesMut>, Error> {
        if self.scanned == 0 {
            buffer.advance(buffer.len() - buffer.trim_ascii_start().len());
            if buffer.first().is_some_and(|&byte| byte != b'{') {
                return Err(Error::Protocol("the server does not speak JSON-RPC".into()));
            }
        }
        let end = self.find_end(buffer);
        if end.unwrap_or(self.scanned) > self.limit {
            return Err(Error::TooLarge(self.limit));
        }
        let Some(end) = end else { return Ok(None) };
        let frame = buffer.split_to(end);
        if end > KEPT_CAPACITY {
            *buffer = BytesMut::from(&buffer[..]);
        }
        Ok(Some(frame))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<BytesMut>, Error> {
        self.decode(buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cut(stream: &[u8], step: usize, limit: usize) -> Result<Vec<BytesMut>, Error> {
        let mut frames = Frames::new(limit);
        let mut buffer = BytesMut::new();
        let mut found = Vec::new();
        for chunk in stream.chunks(step) {
            buffer.extend_from_slice(chunk);
            while let Some(frame) = frames.decode(&mut buffer)? {
                found.push(frame);
            }
        }
        Ok(found)
    }

    #[test]
    fn a_message_past_the_limit_is_refused_before_it_ends() {
        assert!(matches!(cut(br#"{"a":"0123456789"#, 4, 10), Err(Error::TooLarge(10))));
        assert_eq!(cut(br#"{"a":"01"}{"a":"01"}"#, 20, 10).unwrap().len(), 2);
    }

    proptest! {
        #[test]
        fn messages_come_out_whole_however_they_are_split(
            texts in prop::collection::vec(r#"[{}"\\a é]{0,8}"#, 1..5),
            step in 1..20_usize,
        ) {
            let message = |text: &String| serde_json::json!({text: {"k": text}}).to_string();
            let sent: Vec<_> = texts.iter().map(message).collect();
            let found = cut(sent.join("\n").as_bytes(), step, MAX_MESSAGE_BYTES).unwrap();
            prop_assert_eq!(found, sent);
        }
    }
}
