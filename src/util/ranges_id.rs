//! The name by which frontends and pods refer to a list of subnets.

use ipnet::IpNet;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A digest of a list. Tenants write the lists, so it must be hard to find two with the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RangesId(pub u64);

impl RangesId {
    pub fn new(ranges: &[IpNet]) -> Self {
        let digest = Sha256::digest(ranges.iter().join(","));
        let (words, _) = digest.as_chunks::<8>();
        Self(u64::from_be_bytes(words[0]))
    }
}
