//! Where ovn-kubernetes runs, and how its settings can be read.

/// The namespace that ovn-kubernetes' own chart uses.
pub const DEFAULT_NAMESPACE: &str = "ovn-kubernetes";
/// The ConfigMap with ovn-kubernetes' settings, and the key of its configuration file there.
pub const CONFIG_MAP: &str = "ovnkube-config";
pub const CONFIG_FILE_KEY: &str = "ovnkube.conf";
/// Either of these on one of ovn-kubernetes' containers turns its own egress services on.
pub const EGRESS_SERVICE_FLAG: &str = "--enable-egress-service";
pub const EGRESS_SERVICE_VARIABLE: &str = "OVN_EGRESSSERVICE_ENABLE";
