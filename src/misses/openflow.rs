//! The few OpenFlow 1.4 messages with which the agent hears packets at the integration bridge, and sends them on.
//!
//! The layouts are those of the OpenFlow Switch Specification 1.4.1, and of `include/openflow/nicira-ext.h` in
//! Open vSwitch. `rovs-openflow` cannot read `NXT_PACKET_IN2`, the only packet-in that says which ACL sent it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::services::on_demand::Trap;
use crate::util::net::Family;
use crate::util::openflow::{
    Header, NX_VENDOR_ID, OFPG_ANY, OFPT_ECHO_REPLY, OFPT_ECHO_REQUEST, OFPT_ERROR, OFPT_HELLO,
    OFPT_MULTIPART_REPLY, OFPT_MULTIPART_REQUEST, OFPTT_ALL, OXM_IPV4_DST, OXM_IPV6_DST,
    OXM_TCP_DST, field, message, padded_item, take, take_entry, with_id,
};

const OFPT_EXPERIMENTER: u8 = 4;
const OFPT_SET_CONFIG: u8 = 9;
const OFPT_PACKET_OUT: u8 = 13;
const OFPT_GET_CONFIG_REQUEST: u8 = 7;
const OFPT_GET_CONFIG_REPLY: u8 = 8;

const OFPMP_FLOW_MONITOR: u16 = 16;
const OFPFMF_REMOVED: u16 = 4;
const OFPFME_REMOVED: u16 = 2;
const OFP_NO_BUFFER: u32 = u32::MAX;
const OFPCML_NO_BUFFER: u16 = u16::MAX;
const OFPP_MAX: u32 = 0xffff_ff00;
const OFPP_TABLE: u32 = 0xffff_fff9;
const OFPP_CONTROLLER: u32 = 0xffff_fffd;
/// An `ofp_match` of type OXM with no field, and its padding.
const MATCH_ALL: [u8; 8] = [0, 1, 0, 4, 0, 0, 0, 0];

const OXM_IN_PORT: u32 = 0x8000_0004;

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

pub fn parse(mut bytes: Bytes) -> Result<Message, TryGetError> {
    let Header { kind, id } = Header::take_from(&mut bytes)?;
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
        let mut update = take_entry(&mut bytes)?;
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
