//! Lists a set's elements with their counters, over netlink. `nft` would take a process for each set.
//!
//! The attributes are those of `linux/netfilter/nf_tables.h`.

use std::io::{self, Read, Write};

use nix::libc;
use rtnetlink::packet_core::{DefaultNla, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};

use super::script::Table;
use crate::util::netfilter::{self, FAMILY_HEADER_BYTES, attribute, attributes_in};

const GET_ELEMENTS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETSETELEM) as u16;
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_COUNTER_BYTES: u16 = 1;
const NFTA_COUNTER_PACKETS: u16 = 2;

pub struct CountingElement {
    pub key: Vec<u8>,
    pub packets: u64,
    pub bytes: u64,
}

/// Returns `None` if there is no such set.
pub fn list(table: Table, set: &str) -> io::Result<Option<Vec<CountingElement>>> {
    let mut socket = netfilter::socket()?;
    socket.write_all(&request(table, set))?;
    let mut elements = Vec::new();
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let size = socket.read(&mut datagram)?;
        let mut rest = &datagram[..size];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(&rest).map_err(io::Error::other)?;
            let payload = message.payload();
            if [NLMSG_DONE, NLMSG_ERROR].contains(&message.message_type()) {
                return Ok(if netfilter::has_found(payload)? { Some(elements) } else { None });
            }
            let attributes = payload.get(FAMILY_HEADER_BYTES..).unwrap_or_default();
            let listed = attribute(attributes, NFTA_SET_ELEM_LIST_ELEMENTS).unwrap_or_default();
            elements
                .extend(attributes_in(listed).filter_map(|(_, element)| parse_element(element)));
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn request(table: Table, set: &str) -> Vec<u8> {
    let family = if table.is_netdev() { libc::NFPROTO_NETDEV } else { libc::NFPROTO_INET };
    let text = |kind, text: &str| DefaultNla::new(kind, format!("{text}\0").into_bytes());
    let attributes =
        [text(NFTA_SET_ELEM_LIST_TABLE, table.base_name()), text(NFTA_SET_ELEM_LIST_SET, set)];
    netfilter::request(GET_ELEMENTS, NLM_F_DUMP, family, &attributes)
}

fn parse_element(element: &[u8]) -> Option<CountingElement> {
    let key = attribute(attribute(element, NFTA_SET_ELEM_KEY)?, NFTA_DATA_VALUE)?;
    let counter = attribute(attribute(element, NFTA_SET_ELEM_EXPR)?, NFTA_EXPR_DATA)?;
    let number = |kind| Some(u64::from_be_bytes(*attribute(counter, kind)?.first_chunk()?));
    Some(CountingElement {
        key: key.to_vec(),
        packets: number(NFTA_COUNTER_PACKETS)?,
        bytes: number(NFTA_COUNTER_BYTES)?,
    })
}
