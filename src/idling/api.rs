//! The annotations of a Service that is idled or waking.

use std::collections::BTreeMap;

use crate::kube::object::Metadata;
use crate::ovnkube::keys::IDLED_ANNOTATION_SUFFIX;

/// OpenShift removes its own annotation as soon as it has scaled the workload up, long before a pod is ready. So
/// the leader adds this one while the Service is idled, and removes it later.
pub const WAKE_ANNOTATION: &str = "ovn-nb-agent/wake-on-traffic";

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Idling {
    /// Whether the Service has an annotation such as `idling.alpha.openshift.io/idled-at`.
    pub is_idled: bool,
    /// Whether the Service has [`WAKE_ANNOTATION`].
    pub is_marked: bool,
}

impl Idling {
    pub fn parse(metadata: &Metadata) -> Self {
        let mut keys = metadata.annotations.iter().flat_map(BTreeMap::keys);
        Self {
            is_idled: keys.any(|key| key.ends_with(IDLED_ANNOTATION_SUFFIX)),
            is_marked: metadata.annotation(WAKE_ANNOTATION).is_some(),
        }
    }

    /// Whether a client that finds no endpoint waits and asks for pods, instead of being rejected.
    pub fn wakes_on_traffic(self) -> bool {
        self.is_idled || self.is_marked
    }
}
