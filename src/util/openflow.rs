//! The framing and the common structures of OpenFlow 1.4, as in the OpenFlow Switch Specification 1.4.1.
//!
//! The agent writes no flows. It hears packets (`misses`), and reads counters (`node::traffic`).

use bytes::{Buf, BufMut, Bytes, TryGetError};
use tokio_util::codec::LengthDelimitedCodec;

const VERSION: u8 = 5;
const HEADER_BYTES: usize = 8;

pub const OFPT_HELLO: u8 = 0;
pub const OFPT_ERROR: u8 = 1;
pub const OFPT_ECHO_REQUEST: u8 = 2;
pub const OFPT_ECHO_REPLY: u8 = 3;
pub const OFPT_MULTIPART_REQUEST: u8 = 18;
pub const OFPT_MULTIPART_REPLY: u8 = 19;

pub const OFPTT_ALL: u8 = 0xff;
pub const OFPG_ANY: u32 = u32::MAX;

// These are the OXM headers of fields without a mask.
pub const OXM_IPV4_DST: u32 = 0x8000_1804;
pub const OXM_TCP_DST: u32 = 0x8000_1c02;
pub const OXM_IPV6_DST: u32 = 0x8000_3610;

/// Marks the extensions of `include/openflow/nicira-ext.h` in Open vSwitch.
pub const NX_VENDOR_ID: u32 = 0x2320;

pub struct Header {
    pub kind: u8,
    pub id: u32,
}

impl Header {
    pub fn take_from(bytes: &mut Bytes) -> Result<Self, TryGetError> {
        let _version = bytes.try_get_u8()?;
        let kind = bytes.try_get_u8()?;
        let _length = bytes.try_get_u16()?;
        Ok(Self { kind, id: bytes.try_get_u32()? })
    }
}

/// Cuts a stream into messages, each with its header.
pub fn framing() -> LengthDelimitedCodec {
    let mut builder = LengthDelimitedCodec::builder();
    builder.length_field_offset(2).length_field_length(2).num_skip(0).new_codec()
}

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    with_id(kind, 0, body)
}

pub fn with_id(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    let mut message = vec![VERSION, kind];
    message.put_u16((HEADER_BYTES + body.len()) as u16);
    message.put_u32(id);
    message.put_slice(body);
    message
}

/// Takes one OXM field, and returns its header and its value. The last byte of a header is the length of the value.
pub fn take_field(fields: &mut Bytes) -> Result<(u32, Bytes), TryGetError> {
    let header = fields.try_get_u32()?;
    Ok((header, take(fields, usize::from(header as u8))?))
}

/// The value of the field with this header, among OXM fields.
pub fn field<const N: usize>(
    mut fields: Bytes,
    header: u32,
) -> Result<Option<[u8; N]>, TryGetError> {
    while fields.has_remaining() {
        let (found, value) = take_field(&mut fields)?;
        if found == header {
            return Ok(value[..].try_into().ok());
        }
    }
    Ok(None)
}

/// Takes a property, a match, an instruction or an action. Each has a type, a length that counts those two, and
/// padding to eight bytes.
pub fn padded_item(bytes: &mut Bytes) -> Result<(u16, Bytes), TryGetError> {
    let kind = bytes.try_get_u16()?;
    let length = usize::from(bytes.try_get_u16()?);
    let value = take(bytes, length.saturating_sub(4))?;
    take(bytes, length.next_multiple_of(8) - length)?;
    Ok((kind, value))
}

/// Takes an entry of a multipart reply, which starts with its own length.
pub fn take_entry(bytes: &mut Bytes) -> Result<Bytes, TryGetError> {
    let length = usize::from(bytes.try_get_u16()?);
    take(bytes, length.saturating_sub(2))
}

pub fn take(bytes: &mut Bytes, count: usize) -> Result<Bytes, TryGetError> {
    if bytes.len() < count {
        return Err(TryGetError { requested: count, available: bytes.len() });
    }
    Ok(bytes.split_to(count))
}
