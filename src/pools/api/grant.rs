//! The record that a Service's addresses are from one of the agent's pools.
//!
//! The record is a condition in the Service's status, which tenants cannot write. Other controllers write
//! `status.loadBalancer`, so the record and not that list says which addresses the agent granted.

use std::net::IpAddr;

use itertools::Itertools;

use super::pool::PoolApi;
use crate::util::Text;
use crate::util::net::parse_address;

const ANTREA_CONDITION: &str = "ovn-nb-agent/AddressAssigned";
const METALLB_CONDITION: &str = "ovn-nb-agent/MetalLBAddressAssigned";
/// What the message says in place of a pool if the Service named none.
const UNNAMED_POOL: &str = "an ExternalIPPool";
/// A copy of the addresses, for when another controller has replaced the whole status. Tenants can write
/// it, so it only asks for them, as `loadBalancerIP` would.
pub const GRANTED_ANNOTATION: &str = "ovn-nb-agent/granted-addresses";

#[derive(Debug, Clone, PartialEq)]
pub struct GrantRecord {
    pub api: PoolApi,
    /// The `IPAddressPool` that has the addresses, or the `ExternalIPPool` that the Service named.
    pub pool: Option<Text>,
    /// A record of 0.2.0 or earlier lists no addresses, and stands for those of the status.
    pub addresses: Vec<IpAddr>,
}

impl GrantRecord {
    pub fn parse(condition_type: &str, message: &str) -> Option<Self> {
        let api = match condition_type {
            ANTREA_CONDITION => PoolApi::Antrea,
            METALLB_CONDITION => PoolApi::MetalLb,
            _ => return None,
        };
        let (subject, source) = message.rsplit_once("from ").unwrap_or_default();
        let last_word = source.rsplit(' ').next().filter(|word| !word.is_empty());
        let pool = if source == UNNAMED_POOL { None } else { last_word.map(Text::from) };
        let addresses = subject.split([' ', ',']).filter_map(parse_address).collect();
        Some(Self { api, pool, addresses })
    }

    pub fn condition_type(&self) -> &'static str {
        match self.api {
            PoolApi::Antrea => ANTREA_CONDITION,
            PoolApi::MetalLb => METALLB_CONDITION,
        }
    }

    pub fn message(&self) -> String {
        let source = match (self.api, &self.pool) {
            (PoolApi::Antrea, Some(pool)) => format!("the ExternalIPPool {pool}"),
            (PoolApi::MetalLb, Some(pool)) => format!("the IPAddressPool {pool}"),
            (_, None) => UNNAMED_POOL.into(),
        };
        format!("The ingress IPs {} are from {source}", self.addresses.iter().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    #[test]
    fn a_record_is_read_as_written_and_as_earlier_formats_have_it() {
        let both = || vec![ip("192.0.2.1"), ip("2001:db8::1")];
        for (api, pool, earlier) in [
            (PoolApi::Antrea, None, Some("The ingress IPs are from an ExternalIPPool")),
            (PoolApi::Antrea, Some("10.0.0.1"), None),
            (PoolApi::MetalLb, Some("p"), Some("The ingress IPs are from the IPAddressPool p")),
        ] {
            let record = GrantRecord { api, pool: pool.map(Text::from), addresses: both() };
            let read =
                |message: &str| GrantRecord::parse(record.condition_type(), message).unwrap();
            assert_eq!(read(&record.message()), record);
            if let Some(message) = earlier {
                assert_eq!(read(message), GrantRecord { addresses: Vec::new(), ..record.clone() });
            }
        }
    }
}
