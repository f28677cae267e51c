//! The few OpenFlow 1.4 messages that the agent exchanges with the integration bridge. It writes no flows.
//!
//! The layouts are those of the OpenFlow Switch Specification 1.4.1, and of `include/openflow/nicira-ext.h` in
//! Open vSwitch. `rovs-openflow` cannot read `NXT_PACKET_IN2`, the only packet-in that says which ACL sent it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::{Buf, BufMut, Bytes, TryGetError};
use tokio_util::codec::LengthDelimitedCodec;

use crate::services::on_demand::Trap;
use crate::util::net::Family;

const VERSION: u8 = 5;
const HEADER_BYTES: usize = 8;

const OFPT_HELLO: u8 = 0;
const OFPT_ERROR: u8 = 1;
const OFPT_ECHO_REQUEST: u8 = 2;
const OFPT_ECHO_REPLY: u8 = 3;
const OFPT_EXPERIMENTER: u8 = 4;
const OFPT_SET_CONFIG: u8 = 9;
const OFPT_PACKET_OUT: u8 = 13;
const OFPT_MULTIPART_REQUEST: u8 = 18;
const OFPT_MULTIPART_REPLY: u8 = 19;
const OFPT_GET_CONFIG_REQUEST: u8 = 7;
const OFPT_GET_CONFIG_REPLY: u8 = 8;

const OFPMP_FLOW_MONITOR: u16 = 16;
const OFPFMF_REMOVED: u16 = 4;
const OFPFME_REMOVED: u16 = 2;
const OFPTT_ALL: u8 = 0xff;
const OFPG_ANY: u32 = u32::MAX;
const OFP_NO_BUFFER: u32 = u32::MAX;
const OFPCML_NO_BUFFER: u16 = u16::MAX;
const OFPP_MAX: u32 = 0xffff_ff00;
const OFPP_TABLE: u32 = 0xffff_fff9;
const OFPP_CONTROLLER: u32 = 0xffff_fffd;
/// An `ofp_match` of type OXM with no field, and its padding.
const MATCH_ALL: [u8; 8] = [0, 1, 0, 4, 0, 0, 0, 0];

/// The OXM headers of fields without a mask.
const OXM_IN_PORT: u32 = 0x8000_0004;
const OXM_IPV4_DST: u32 = 0x8000_1804;
const OXM_TCP_DST: u32 = 0x8000_1c02;
const OXM_IPV6_DST: u32 = 0x8000_3610;

const NX_VENDOR_ID: u32 = 0x2320;
const NXT_SET_PACKET_IN_FORMAT: u32 = 16;
const NXT_PACKET_IN2: u32 = 30;
const NXPIF_NXT_PACKET_IN2: u32 = 2;
const NXPINT_PACKET: u16 = 0;
/// Open vSwitch adds this property only if it has cut the packet short.
const NXPINT_FULL_LEN: u16 = 1;
const NXPINT_METADATA: u16 = 6;
const NXPINT_USERDATA: u16 = 7;

/// OVN's `ACTION_OPCODE_LOG`, from `include/ovn/actions.h`.
const OVN_LOG_OPCODE: u32 = 7;
/// In the userdata, the opcode is followed by four bytes of padding, the verdict and the severity.
const BYTES_BEFORE_ACL_NAME: usize = 6;

#[derive(Debug, PartialEq)]
pub enum Message {
    /// The bridge wants this reply.
    EchoRequest(Bytes),
    /// The bridge's settings, of which only the handling of fragments must be kept.
    Config {
        flags: u16,
    },
    /// An ACL has logged a packet.
    Logged {
        acl: Bytes,
        packet: Packet,
    },
    /// The flows of these traps have gone. The first such message is empty, and confirms the monitor.
    FlowsRemoved(Vec<Trap>),
    Error {
        kind: u16,
        code: u16,
    },
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Packet {
    /// The port by which the packet entered the bridge. OVN forgets that once a packet has left its first switch.
    pub in_port: Option<u32>,
    pub frame: Bytes,
}

/// Cuts a stream into messages, each with its header.
pub fn framing() -> LengthDelimitedCodec {
    let mut builder = LengthDelimitedCodec::builder();
    builder.length_field_offset(2).length_field_length(2).num_skip(0).new_codec()
}

/// Opens a connection. The bridge answers with [`Message::Config`].
pub fn greeting() -> Vec<u8> {
    [message(OFPT_HELLO, &[]), message(OFPT_GET_CONFIG_REQUEST, &[])].concat()
}

/// Asks for packet-ins, and for word of each flow that sent packets to a controller and has gone. `flags` belong
/// to the whole bridge, so they must be those that it has.
pub fn subscription(flags: u16) -> Vec<u8> {
    let mut format = Vec::new();
    format.put_u32(NX_VENDOR_ID);
    format.put_u32(NXT_SET_PACKET_IN_FORMAT);
    format.put_u32(NXPIF_NXT_PACKET_IN2);

    let mut config = Vec::new();
    config.put_u16(flags);
    config.put_u16(OFPCML_NO_BUFFER);

    let mut monitor = Vec::new();
    monitor.put_u16(OFPMP_FLOW_MONITOR);
    monitor.put_bytes(0, 6);
    let monitor_id = 1;
    monitor.put_u32(monitor_id);
    monitor.put_u32(OFPP_CONTROLLER);
    monitor.put_u32(OFPG_ANY);
    monitor.put_u16(OFPFMF_REMOVED);
    monitor.put_u8(OFPTT_ALL);
    let add_command = 0;
    monitor.put_u8(add_command);
    monitor.put_slice(&MATCH_ALL);

    let format = message(OFPT_EXPERIMENTER, &format);
    let config = message(OFPT_SET_CONFIG, &config);
    [format, config, message(OFPT_MULTIPART_REQUEST, &monitor)].concat()
}

/// Has a frame enter the bridge again, as if by the port `in_port`. The frame must have come in a packet-in, so
/// that it fits a message.
pub fn packet_out(in_port: u32, frame: &[u8]) -> Vec<u8> {
    const OFPAT_OUTPUT: u16 = 0;
    const OUTPUT_BYTES: u16 = 16;
    let mut body = Vec::new();
    body.put_u32(OFP_NO_BUFFER);
    body.put_u32(in_port);
    body.put_u16(OUTPUT_BYTES);
    body.put_bytes(0, 6);
    body.put_u16(OFPAT_OUTPUT);
    body.put_u16(OUTPUT_BYTES);
    body.put_u32(OFPP_TABLE);
    body.put_bytes(0, 8);
    body.put_slice(frame);
    message(OFPT_PACKET_OUT, &body)
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    with_id(kind, 0, body)
}

fn with_id(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    let mut message = vec![VERSION, kind];
    message.put_u16((HEADER_BYTES + body.len()) as u16);
    message.put_u32(id);
    message.put_slice(body);
    message
}

pub fn parse(mut bytes: Bytes) -> Result<Message, TryGetError> {
    let _version = bytes.try_get_u8()?;
    let kind = bytes.try_get_u8()?;
    let _length = bytes.try_get_u16()?;
    let id = bytes.try_get_u32()?;
    Ok(match kind {
        OFPT_ECHO_REQUEST => Message::EchoRequest(with_id(OFPT_ECHO_REPLY, id, &bytes).into()),
        OFPT_GET_CONFIG_REPLY => Message::Config { flags: bytes.try_get_u16()? },
        OFPT_ERROR => Message::Error { kind: bytes.try_get_u16()?, code: bytes.try_get_u16()? },
        OFPT_EXPERIMENTER => packet_in(bytes)?,
        OFPT_MULTIPART_REPLY => flow_updates(bytes)?,
        _ => Message::Other,
    })
}

fn packet_in(mut bytes: Bytes) -> Result<Message, TryGetError> {
    if bytes.try_get_u32()? != NX_VENDOR_ID || bytes.try_get_u32()? != NXT_PACKET_IN2 {
        return Ok(Message::Other);
    }
    let mut packet = Packet { in_port: None, frame: Bytes::new() };
    let mut userdata = Bytes::new();
    while bytes.has_remaining() {
        let (kind, value) = padded_item(&mut bytes)?;
        match kind {
            NXPINT_PACKET => packet.frame = value,
            NXPINT_FULL_LEN => return Ok(Message::Other),
            NXPINT_METADATA => {
                let in_port = field(value, OXM_IN_PORT)?.map(u32::from_be_bytes);
                packet.in_port = in_port.filter(|port| (1..=OFPP_MAX).contains(port));
            }
            NXPINT_USERDATA => userdata = value,
            _ => {}
        }
    }
    if userdata.try_get_u32() != Ok(OVN_LOG_OPCODE) {
        return Ok(Message::Other);
    }
    take(&mut userdata, BYTES_BEFORE_ACL_NAME)?;
    Ok(Message::Logged { acl: userdata, packet })
}

fn flow_updates(mut bytes: Bytes) -> Result<Message, TryGetError> {
    // An `ofp_flow_update_full` has this much between its event and its match.
    const BYTES_BEFORE_MATCH: usize = 20;
    if bytes.try_get_u16()? != OFPMP_FLOW_MONITOR {
        return Ok(Message::Other);
    }
    take(&mut bytes, 6)?;
    let mut traps = Vec::new();
    while bytes.has_remaining() {
        let length = usize::from(bytes.try_get_u16()?);
        let mut update = take(&mut bytes, length.saturating_sub(2))?;
        if update.try_get_u16()? != OFPFME_REMOVED {
            continue;
        }
        take(&mut update, BYTES_BEFORE_MATCH)?;
        let (_, fields) = padded_item(&mut update)?;
        if let Some(trap) = trap_in_match(fields)? {
            traps.push(trap);
        }
    }
    Ok(Message::FlowsRemoved(traps))
}

fn trap_in_match(fields: Bytes) -> Result<Option<Trap>, TryGetError> {
    let ipv4 = field(fields.clone(), OXM_IPV4_DST)?.map(Ipv4Addr::from_octets).map(IpAddr::V4);
    let ipv6 = field(fields.clone(), OXM_IPV6_DST)?.map(Ipv6Addr::from_octets).map(IpAddr::V6);
    let Some(address) = ipv4.or(ipv6) else { return Ok(None) };
    Ok(Some(match field(fields, OXM_TCP_DST)? {
        Some(port) => Trap::NodePort(Family::of(address), u16::from_be_bytes(port)),
        None => Trap::Address(address),
    }))
}

/// The value of one field among OXM fields. The last byte of each header is the length of its value.
fn field<const N: usize>(mut fields: Bytes, wanted: u32) -> Result<Option<[u8; N]>, TryGetError> {
    while fields.has_remaining() {
        let header = fields.try_get_u32()?;
        let value = take(&mut fields, usize::from(header as u8))?;
        if header == wanted {
            return Ok(value[..].try_into().ok());
        }
    }
    Ok(None)
}

/// Takes a property or a match. Each has a type, a length that counts those two, and padding to eight bytes.
fn padded_item(bytes: &mut Bytes) -> Result<(u16, Bytes), TryGetError> {
    let kind = bytes.try_get_u16()?;
    let length = usize::from(bytes.try_get_u16()?);
    let value = take(bytes, length.saturating_sub(4))?;
    take(bytes, length.next_multiple_of(8) - length)?;
    Ok((kind, value))
}

fn take(bytes: &mut Bytes, count: usize) -> Result<Bytes, TryGetError> {
    if bytes.len() < count {
        return Err(TryGetError { requested: count, available: bytes.len() });
    }
    Ok(bytes.split_to(count))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::ip;

    // These are from Open vSwitch 3.5 under OVN 25.03.
    const PACKET_IN: &str = "\
        0504012000000000000023200000001e0000004e0a580af401010a580af4010308004500003c8bae40004006\
        98ad0af401030a60000acb560050cc29d01700000000a002ff002ec50000020405500402080a0a7591dd0000\
        00000103030a0000000300051a00000000040010000000000000000090a40746000500050100000000060079\
        800000040000000580000a02080000010004000002830001160400000010000118040000000f00011a040000\
        001400011c04000000040001d30800000021000000ff0001d40200140001f0040af401030001f2040a60000a\
        0001ee01060001f802cb560001fa020050800004080000000000000004000000000000000007001f00000007\
        0000000001066f766e2d6e622d6167656e743a636f6c6400";
    const FLOWS_REMOVED: &str = "\
        05130090000000000010000000000000004800021a020000000083e600000000000000008fbf65af00010029\
        80000a02080080001804c000020b800014010680001c02758080000408000000000000000300000000000000\
        003800021a020000000083e60000000000000000091b579d0001001e80000a020800800018040a60000a8000\
        040800000000000000030000";

    fn bytes(hex: &str) -> Vec<u8> {
        let pairs = (0..hex.len()).step_by(2);
        pairs.map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    }

    #[test]
    fn a_packet_in_gives_the_acl_the_port_and_the_frame() {
        let message = bytes(PACKET_IN);
        let packet = Packet { in_port: Some(5), frame: message[20..94].to_vec().into() };
        let expected = Message::Logged { acl: "ovn-nb-agent:cold".into(), packet };
        assert_eq!(parse(message.into()), Ok(expected));
    }

    #[test]
    fn ovns_other_packet_ins_are_left_alone() {
        let tcp_reset = PACKET_IN.replace("001f00000007", "001f0000000b");
        assert_eq!(parse(bytes(&tcp_reset).into()), Ok(Message::Other));
    }

    #[test]
    fn a_removed_flow_gives_its_trap() {
        let traps = vec![Trap::NodePort(Family::IPv4, 30080), Trap::Address(ip("10.96.0.10"))];
        assert_eq!(parse(bytes(FLOWS_REMOVED).into()), Ok(Message::FlowsRemoved(traps)));
    }

    #[test]
    fn an_echo_is_answered_with_its_id_and_data() {
        let reply = Message::EchoRequest(bytes("0503000900000007ab").into());
        assert_eq!(parse(bytes("0502000900000007ab").into()), Ok(reply));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5_000))]
        #[test]
        fn a_damaged_message_gives_no_more_than_it_holds(
            hex in prop::sample::select(&[PACKET_IN, FLOWS_REMOVED][..]),
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..6),
            length in 0..600_usize,
        ) {
            let mut message = bytes(hex);
            for (index, byte) in edits {
                *index.get_mut(&mut message) = byte;
            }
            message.truncate(length);
            if let Ok(Message::Logged { acl, packet }) = parse(message.clone().into()) {
                prop_assert!(acl.len() + packet.frame.len() < message.len());
            }
        }
    }
}
