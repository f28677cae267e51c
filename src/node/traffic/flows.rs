//! Asks for the statistics of the flows that OVN makes for a VIP, and recognises them in the reply.
//!
//! The numbers of OVN's tables change with each release, so a flow is known by its match and its priority. Those are in
//! ovn-northd(8), under the stages Pre-stateful, LB Affinity Check, LB and DNAT.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, Bytes, TryGetError};
use etherparse::EtherType;
use serde::{Deserialize, Serialize};

use crate::topology::Side;
use crate::util::net::{Destination, Protocol};
use crate::util::openflow::{
    NX_VENDOR_ID, OFPG_ANY, OFPT_MULTIPART_REQUEST, OFPTT_ALL, OXM_IPV4_DST, OXM_IPV6_DST,
    OXM_TCP_DST, message, padded_item, take, take_entry, take_field,
};
use crate::util::ports::ANY_PORT;

const OFPMP_FLOW: u16 = 1;
const OFPMP_GROUP: u16 = 6;
const OFPP_ANY: u32 = u32::MAX;
const OFPMT_OXM: u16 = 1;
const OFPIT_APPLY_ACTIONS: u16 = 4;
const OFPAT_GROUP: u16 = 22;
const OFPAT_EXPERIMENTER: u16 = 0xffff;
const NXAST_CONTROLLER2: u16 = 37;

const OXM_METADATA: u32 = 0x8000_0408;
const OXM_ETH_TYPE: u32 = 0x8000_0a02;
const OXM_IP_PROTO: u32 = 0x8000_1401;
const OXM_UDP_DST: u32 = 0x8000_2002;
const OXM_SCTP_DST: u32 = 0x8000_2402;
// The values of these three are followed by a mask.
const NXM_REG0_MASKED: u32 = 0x0001_0108;
const NXM_REG1_MASKED: u32 = 0x0001_0308;
const NXM_CT_STATE_MASKED: u32 = 0x0001_d308;

const CT_NEW: u32 = 1;
const CT_RELATED: u32 = 4;
/// `REGBIT_CONNTRACK_NAT`, in register 0.
const GOES_TO_NAT: u32 = 4;
/// Since OVN 25.09, register 1 has a new connection's protocol and port in these bits.
const PROTOCOL_AND_PORT: u32 = 0x00ff_ffff;

const AFFINITY_CHECK_PRIORITY: u16 = 100;
/// The priorities of a VIP's flow without a port, and with one.
const VIP_PRIORITIES: [u16; 2] = [110, 120];

/// Which flows to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    /// Every flow of [`Stage::Packets`].
    Packets,
    /// Every flow of the other stages.
    NewConnections,
    /// Those of them that are for one address.
    At(IpAddr),
    /// Those that are for one port, at any address.
    OnPort(Protocol, u16),
    /// The flows of one logical flow. Open vSwitch has an index for this filter alone.
    Cookie(u64),
}

/// What a flow counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// All that a switch's clients send to the VIP.
    Packets,
    /// Every new connection of a VIP with affinity.
    AffinityCheck,
    /// The new connections that get a backend here, or are rejected. With affinity, only those of new clients do.
    Balancing,
}

/// What stays the same when ovn-controller replaces a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FlowKey {
    /// A VIP without a port has [`ANY_PORT`].
    pub destination: Destination,
    /// The tunnel key of the switch or the router.
    pub datapath: u64,
    pub stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub side: Side,
    pub cookie: u64,
    pub action: Action,
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// The flow leads to a group, which has a bucket for each entry of the VIP's list of backends.
    Group(u32),
    Reject,
    Other,
}

impl Filter {
    /// Whether a flow that a read with this filter has not found is sure to be gone.
    pub fn proves_gone(self, key: &FlowKey) -> bool {
        let Destination { socket, protocol } = key.destination;
        let is_for_connections = key.stage != Stage::Packets;
        match self {
            Self::Packets => !is_for_connections,
            Self::NewConnections => is_for_connections,
            Self::At(address) => is_for_connections && socket.ip() == address,
            Self::OnPort(asked, port) => {
                is_for_connections && (asked, port) == (protocol, socket.port())
            }
            // A flow that has lost its cookie may still be there under another.
            Self::Cookie(_) => false,
        }
    }

    pub fn requests(self) -> Vec<Vec<u8>> {
        let new = masked(NXM_CT_STATE_MASKED, CT_NEW, CT_NEW);
        let request = |fields: &[&[u8]]| flow_request(None, &fields.concat());
        let of_type = |ether_type: EtherType| exact(OXM_ETH_TYPE, &ether_type.0.to_be_bytes());
        match self {
            Self::Packets => vec![request(&[&masked(NXM_REG0_MASKED, GOES_TO_NAT, GOES_TO_NAT)])],
            Self::NewConnections => vec![request(&[&new])],
            Self::At(IpAddr::V4(address)) => {
                let address = exact(OXM_IPV4_DST, &address.octets());
                vec![request(&[&new, &of_type(EtherType::IPV4), &address])]
            }
            Self::At(IpAddr::V6(address)) => {
                let address = exact(OXM_IPV6_DST, &address.octets());
                vec![request(&[&new, &of_type(EtherType::IPV6), &address])]
            }
            Self::OnPort(protocol, port) => {
                let number = exact(OXM_IP_PROTO, &[protocol.number()]);
                let in_packet = exact(port_header(protocol), &port.to_be_bytes());
                let both = u32::from(protocol.number()) << 16 | u32::from(port);
                vec![
                    request(&[&new, &of_type(EtherType::IPV4), &number, &in_packet]),
                    request(&[&new, &of_type(EtherType::IPV6), &number, &in_packet]),
                    request(&[&new, &masked(NXM_REG1_MASKED, both, PROTOCOL_AND_PORT)]),
                ]
            }
            Self::Cookie(cookie) => vec![flow_request(Some(cookie), &[])],
        }
    }
}

fn port_header(protocol: Protocol) -> u32 {
    match protocol {
        Protocol::Tcp => OXM_TCP_DST,
        Protocol::Udp => OXM_UDP_DST,
        Protocol::Sctp => OXM_SCTP_DST,
    }
}

fn exact(header: u32, value: &[u8]) -> Vec<u8> {
    [&header.to_be_bytes(), value].concat()
}

fn masked(header: u32, value: u32, mask: u32) -> Vec<u8> {
    [header, value, mask].map(u32::to_be_bytes).concat()
}

/// An `ofp_flow_stats_request` for the flows that match at least on `fields`.
fn flow_request(cookie: Option<u64>, fields: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u16(OFPMP_FLOW);
    body.put_bytes(0, 6);
    body.put_u8(OFPTT_ALL);
    body.put_bytes(0, 3);
    body.put_u32(OFPP_ANY);
    body.put_u32(OFPG_ANY);
    body.put_bytes(0, 4);
    body.put_u64(cookie.unwrap_or(0));
    body.put_u64(if cookie.is_some() { u64::MAX } else { 0 });
    body.put_u16(OFPMT_OXM);
    body.put_u16(4 + fields.len() as u16);
    body.put_slice(fields);
    body.resize(body.len().next_multiple_of(8), 0);
    message(OFPT_MULTIPART_REQUEST, &body)
}

/// An `ofp_group_stats_request`. A group's description is never asked for, because a long one aborts ovs-vswitchd.
pub fn group_request(group: u32) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_u16(OFPMP_GROUP);
    body.put_bytes(0, 6);
    body.put_u32(group);
    body.put_bytes(0, 4);
    message(OFPT_MULTIPART_REQUEST, &body)
}

/// Takes an `ofp_group_stats`, and returns the group with the packets of each bucket.
pub fn take_group(entries: &mut Bytes) -> Result<(u32, Vec<u64>), TryGetError> {
    const BYTES_BEFORE_BUCKETS: usize = 32;
    let mut entry = take_entry(entries)?;
    take(&mut entry, 2)?;
    let group = entry.try_get_u32()?;
    take(&mut entry, BYTES_BEFORE_BUCKETS)?;
    let mut buckets = Vec::new();
    while entry.has_remaining() {
        buckets.push(entry.try_get_u64()?);
        let _bytes = entry.try_get_u64()?;
    }
    Ok((group, buckets))
}

/// Takes an `ofp_flow_stats`. Returns `None` if the flow is not one of a VIP.
pub fn take_flow(entries: &mut Bytes) -> Result<Option<(FlowKey, Flow)>, TryGetError> {
    const TABLE_AND_DURATION_BYTES: usize = 10;
    const TIMEOUTS_AND_FLAGS_BYTES: usize = 10;
    let mut entry = take_entry(entries)?;
    take(&mut entry, TABLE_AND_DURATION_BYTES)?;
    let priority = entry.try_get_u16()?;
    take(&mut entry, TIMEOUTS_AND_FLAGS_BYTES)?;
    let cookie = entry.try_get_u64()?;
    let packets = entry.try_get_u64()?;
    let bytes = entry.try_get_u64()?;
    let (_, fields) = padded_item(&mut entry)?;
    let Some(found) = Match::parse(fields)? else { return Ok(None) };
    let Some(address) = found.address else { return Ok(None) };

    let is_new = found.ct_state & CT_NEW != 0;
    let stage = if found.goes_to_nat && !is_new {
        Stage::Packets
    } else if is_new && priority == AFFINITY_CHECK_PRIORITY {
        Stage::AffinityCheck
    } else if is_new && VIP_PRIORITIES.contains(&priority) {
        Stage::Balancing
    } else {
        return Ok(None);
    };
    let (protocol, port) = found.port.unwrap_or((Protocol::Tcp, ANY_PORT));
    let destination = Destination { socket: SocketAddr::new(address, port), protocol };
    // Only a router's flows say `!ct.rel`.
    let side = if found.ct_state_mask & CT_RELATED == 0 { Side::Switch } else { Side::Router };
    let key = FlowKey { destination, datapath: found.datapath, stage };
    Ok(Some((key, Flow { side, cookie, action: action_in(entry)?, packets, bytes })))
}

#[derive(Default)]
struct Match {
    datapath: u64,
    address: Option<IpAddr>,
    port: Option<(Protocol, u16)>,
    goes_to_nat: bool,
    ct_state: u32,
    ct_state_mask: u32,
}

impl Match {
    /// Returns `None` if there is a field that no flow of a VIP has.
    fn parse(mut fields: Bytes) -> Result<Option<Self>, TryGetError> {
        let mut found = Self::default();
        while fields.has_remaining() {
            let (header, mut value) = take_field(&mut fields)?;
            match header {
                OXM_ETH_TYPE | OXM_IP_PROTO => {}
                OXM_METADATA => found.datapath = value.try_get_u64()?,
                OXM_IPV4_DST => found.address = Some(Ipv4Addr::from(value.try_get_u32()?).into()),
                OXM_IPV6_DST => found.address = Some(Ipv6Addr::from(value.try_get_u128()?).into()),
                OXM_TCP_DST => found.port = Some((Protocol::Tcp, value.try_get_u16()?)),
                OXM_UDP_DST => found.port = Some((Protocol::Udp, value.try_get_u16()?)),
                OXM_SCTP_DST => found.port = Some((Protocol::Sctp, value.try_get_u16()?)),
                NXM_CT_STATE_MASKED => {
                    found.ct_state = value.try_get_u32()?;
                    found.ct_state_mask = value.try_get_u32()?;
                }
                NXM_REG0_MASKED if value[..] == *[GOES_TO_NAT.to_be_bytes(); 2].as_flattened() => {
                    found.goes_to_nat = true;
                }
                NXM_REG1_MASKED if value.ends_with(&PROTOCOL_AND_PORT.to_be_bytes()) => {
                    let number = value.try_get_u16()? as u8;
                    let Some(protocol) = Protocol::from_number(number) else { return Ok(None) };
                    found.port = Some((protocol, value.try_get_u16()?));
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(found))
    }
}

fn action_in(mut instructions: Bytes) -> Result<Action, TryGetError> {
    while instructions.has_remaining() {
        let (kind, mut actions) = padded_item(&mut instructions)?;
        if kind != OFPIT_APPLY_ACTIONS {
            continue;
        }
        take(&mut actions, 4)?;
        while actions.has_remaining() {
            let (kind, mut action) = padded_item(&mut actions)?;
            if kind == OFPAT_GROUP {
                return Ok(Action::Group(action.try_get_u32()?));
            }
            // ovn-controller writes the TCP reset or the ICMP error.
            if kind == OFPAT_EXPERIMENTER
                && action.try_get_u32()? == NX_VENDOR_ID
                && action.try_get_u16()? == NXAST_CONTROLLER2
            {
                return Ok(Action::Reject);
            }
        }
    }
    Ok(Action::Other)
}
