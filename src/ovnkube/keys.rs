//! The labels and annotations of ovn-kubernetes, but for those that `node.rs` parses.

/// This label marks a Namespace whose pods are on a user-defined network.
pub const OWN_NETWORK_LABEL: &str = "k8s.ovn.org/primary-user-defined-network";
/// These labels, ovn-kubernetes' and OpenShift's, mark a Node whose Open vSwitch runs on a DPU.
pub const DPU_HOST_LABELS: [&str; 2] =
    ["k8s.ovn.org/dpu-host", "network.operator.openshift.io/dpu-host"];
/// ovn-kubernetes writes a Pod's addresses here before the Pod runs, and so before it can send.
pub const POD_NETWORKS_ANNOTATION: &str = "k8s.ovn.org/pod-networks";

/// These name the Service and the network of an EndpointSlice that ovn-kubernetes mirrors for a user-defined network.
pub const MIRRORED_SERVICE_LABEL: &str = "k8s.ovn.org/service-name";
pub const MIRRORED_NETWORK_ANNOTATION: &str = "k8s.ovn.org/endpointslice-network";
/// This annotation of a `ClusterNetworkConnect` is JSON with a key for each network that it connects.
pub const CONNECTED_NETWORKS_ANNOTATION: &str = "k8s.ovn.org/network-connect-subnet";

/// These annotations of a Service have the request for an egress service, and its host.
pub const EGRESS_REQUEST_ANNOTATION: &str = "k8s.ovn.org/egress-service";
pub const EGRESS_HOST_ANNOTATION: &str = "k8s.ovn.org/egress-service-host";
/// What the label on an egress service's host starts with.
pub const EGRESS_HOST_LABEL_PREFIX: &str = "egress-service.k8s.ovn.org/";

/// This annotation marks a `Local` Service whose nodes without an endpoint should use the other nodes'.
pub const LOCAL_FALLBACK_ANNOTATION: &str =
    "traffic-policy.network.alpha.openshift.io/local-with-fallback";
/// `unidling.HasIdleAt` takes a Service for idled if it has an annotation of any domain that ends so.
pub const IDLED_ANNOTATION_SUFFIX: &str = "/idled-at";
