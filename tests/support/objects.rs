//! Kubernetes objects, built so that a case reads like a sentence.

use serde_json::{Value, json};

pub const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const PHASE_LABEL: &str = "ovn-nb-agent/hand-over-phase";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Debug, Clone)]
pub struct Object(pub Value);

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        object.0
    }
}

impl From<&Object> for Value {
    fn from(object: &Object) -> Self {
        object.0.clone()
    }
}

/// Collects objects, and collections of them.
macro_rules! all {
    ($($objects:expr),* $(,)?) => {
        std::iter::empty::<serde_json::Value>()$(.chain($objects.clone()))*.collect::<Vec<_>>()
    };
}

impl IntoIterator for Object {
    type Item = Value;
    type IntoIter = std::iter::Once<Value>;

    fn into_iter(self) -> Self::IntoIter {
        std::iter::once(self.0)
    }
}

/// `name` may be `namespace/name`.
pub fn namespaced(api: &str, kind: &str, name: &str) -> Object {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    Object(
        json!({"apiVersion": api, "kind": kind, "metadata": {"namespace": namespace, "name": name}}),
    )
}

pub fn global(api: &str, kind: &str, name: &str) -> Object {
    Object(json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}}))
}

/// The starts of node `n`'s pod addresses.
pub fn subnet(n: usize) -> (String, String) {
    (format!("10.244.{n}."), format!("fd00:{n}::"))
}

/// Node `n` is Ready, in zone a, b or c by turns, and has the addresses 172.18.0.n and fc00::n.
pub fn node(n: usize) -> Object {
    let (v4, v6) = subnet(n);
    global("v1", "Node", &format!("n{n}"))
        .label(ZONE_LABEL, ["c", "a", "b"][n % 3])
        .label("kubernetes.io/hostname", &format!("n{n}"))
        .annotate("k8s.ovn.org/node-chassis-id", &format!("chassis-{n}"))
        .annotate("k8s.ovn.org/node-subnets", &format!(r#"{{"default":["{v4}0/24","{v6}/64"]}}"#))
        .annotate(
            "k8s.ovn.org/l3-gateway-config",
            &format!(r#"{{"default":{{"mode":"shared","interface-id":"breth0_n{n}"}}}}"#),
        )
        .addresses(&[&format!("172.18.0.{n}/16"), &format!("fc00::{n}/64")])
        .ready(true)
}

pub fn nodes(count: usize) -> Vec<Value> {
    (1..=count).map(|n| node(n).into()).collect()
}

/// A Service with TCP port 80, and one or two cluster IPs separated by a space.
pub fn service(name: &str, cluster_ips: &str) -> Object {
    let ips: Vec<_> = cluster_ips.split(' ').collect();
    let policy = if ips.len() == 2 { "RequireDualStack" } else { "SingleStack" };
    let spec = json!({"clusterIP": ips[0], "clusterIPs": ips, "ipFamilyPolicy": policy, "ports": [{"port": 80}]});
    namespaced("v1", "Service", name).set("spec", spec)
}

/// A slice with port 8080. An endpoint is its address and then any of: a node, `draining`,
/// `unready`, `zone=HINT` and `node=HINT`.
pub fn slice(service: &str, endpoints: &[impl AsRef<str>]) -> Object {
    let family = if endpoints.iter().any(|e| e.as_ref().contains(':')) { "IPv6" } else { "IPv4" };
    namespaced(
        "discovery.k8s.io/v1",
        "EndpointSlice",
        &format!("{service}-{}", family.to_lowercase()),
    )
    .label("kubernetes.io/service-name", service.rsplit('/').next().unwrap())
    .set("addressType", family)
    .set("ports", json!([{"name": "", "port": 8080}]))
    .set("endpoints", endpoints.iter().map(|e| endpoint(e.as_ref())).collect::<Value>())
}

fn endpoint(text: &str) -> Value {
    let mut words = text.split_whitespace();
    let mut endpoint = json!({"addresses": [words.next()], "conditions": {}});
    for word in words {
        match word.split_once('=') {
            Some(("zone", name)) => endpoint["hints"]["forZones"] = json!([{"name": name}]),
            Some((_, name)) => endpoint["hints"]["forNodes"] = json!([{"name": name}]),
            None if word == "draining" => {
                endpoint["conditions"] =
                    json!({"ready": false, "serving": true, "terminating": true})
            }
            None if word == "unready" => {
                endpoint["conditions"] = json!({"ready": false, "serving": false})
            }
            None => endpoint["nodeName"] = word.into(),
        }
    }
    endpoint
}

pub fn manifests(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

impl Object {
    /// Sets the field at a dotted path.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        let step = |at, key: &str| match key.parse::<usize>() {
            Ok(index) => std::ops::IndexMut::index_mut(at, index),
            Err(_) => std::ops::IndexMut::index_mut(at, key),
        };
        *path.split('.').fold(&mut self.0, step) = value.into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn named(self, name: &str) -> Self {
        self.set("metadata.name", name)
    }

    pub fn created(self, year: u32) -> Self {
        self.set("metadata.creationTimestamp", format!("{year}-01-01T00:00:00Z"))
    }

    pub fn addresses(self, cidrs: &[&str]) -> Self {
        self.annotate("k8s.ovn.org/host-cidrs", &json!(cidrs).to_string())
    }

    pub fn ready(self, ready: bool) -> Self {
        self.set(
            "status.conditions",
            json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}]),
        )
    }

    pub fn node_port(self, port: u16) -> Self {
        let kind = self.0["spec"]["type"].as_str().unwrap_or("NodePort").to_owned();
        self.set("spec.type", kind).set("spec.ports.0.nodePort", port)
    }

    pub fn load_balancer(self) -> Self {
        self.set("spec.type", "LoadBalancer").set("spec.allocateLoadBalancerNodePorts", false)
    }

    /// Makes it a LoadBalancer with these ingress IPs, separated by spaces.
    pub fn ingress(self, ips: &str) -> Self {
        let entries: Value = ips.split(' ').map(|ip| json!({"ip": ip})).collect();
        self.load_balancer().set("status.loadBalancer.ingress", entries)
    }

    pub fn external(self, ip: &str) -> Self {
        self.set("spec.externalIPs", json!([ip]))
    }

    pub fn handed_over(self) -> Self {
        self.label(PROXY_LABEL, "ovn-nb-agent")
    }

    pub fn local(self) -> Self {
        self.set("spec.externalTrafficPolicy", "Local")
    }

    pub fn internally_local(self) -> Self {
        self.set("spec.internalTrafficPolicy", "Local")
    }

    pub fn affinity(self, seconds: u32) -> Self {
        self.set("spec.sessionAffinity", "ClientIP")
            .set("spec.sessionAffinityConfig.clientIP.timeoutSeconds", seconds)
    }
}

pub const EGRESS: &str = "k8s.ovn.org/egress-service";
pub const EGRESS_HOST: &str = "k8s.ovn.org/egress-service-host";
pub const ANNOUNCER: &str = "ovn-nb-agent/announcer";
pub const FAILOVER_ORDER: &str = "ovn-nb-agent/failover-order";

/// A running, ready Pod with the addresses numbered `host` on node `n`.
pub fn pod(name: &str, n: usize, host: u8) -> Object {
    let (v4, v6) = subnet(n);
    let (v4, v6) = (format!("{v4}{host}"), format!("{v6}{host}"));
    namespaced("v1", "Pod", name)
        .set(
            "spec",
            json!({"nodeName": format!("n{n}"), "containers": [{"name": "main", "image": "none"}]}),
        )
        .set("status", json!({"phase": "Running", "podIP": v4, "podIPs": [{"ip": v4}, {"ip": v6}]}))
        .ready(true)
}

/// The Pod that stands for a running `node` or `cluster` part on node `n`.
pub fn agent_pod(namespace: &str, component: &str, n: usize, address: &str) -> Object {
    pod(&format!("{namespace}/{component}-{n}"), n, 0)
        .label("app.kubernetes.io/name", "ovn-nb-agent")
        .label("app.kubernetes.io/component", component)
        .set("spec.hostNetwork", true)
        .set("spec.serviceAccountName", format!("ovn-nb-agent-{component}"))
        .set("spec.containers.0.ports", json!([{"containerPort": 9480}]))
        .set("status.podIP", address)
        .set("status.podIPs", json!([{"ip": address}]))
}

/// A pool whose ranges are each a CIDR or `START-END`.
pub fn pool(name: &str, ranges: &[&str]) -> Object {
    let range = |text: &&str| {
        text.split_once('-')
            .map_or(json!({"cidr": text}), |(start, end)| json!({"start": start, "end": end}))
    };
    global("crd.antrea.io/v1beta1", "ExternalIPPool", name)
        .set("spec.ipRanges", ranges.iter().map(range).collect::<Value>())
        .set("spec.nodeSelector", json!({}))
}

/// A namespace on the primary network `NAMESPACE_net`, whose subnets have 10.128.0.0/16 and fd10::/64.
pub fn tenant(namespace: &str, topology: &str, id: usize) -> Vec<Value> {
    let label = "k8s.ovn.org/primary-user-defined-network";
    let name = format!("{namespace}_net");
    all![
        global("v1", "Namespace", namespace).label(label, ""),
        attachment(namespace, &name, topology, id)
    ]
}

pub fn attachment(namespace: &str, network: &str, topology: &str, id: usize) -> Object {
    let config = json!({
        "type": "ovn-k8s-cni-overlay", "role": "primary", "name": network, "topology": topology,
        "subnets": if topology == "layer3" { "10.128.0.0/16/24,fd10::/48/64" } else { "10.128.0.0/16,fd10::/64" },
    });
    namespaced("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", &format!("{namespace}/net"))
        .annotate("k8s.ovn.org/network-id", &id.to_string())
        .set("spec.config", config.to_string())
}

/// The slice that ovn-kubernetes mirrors for a Service of such a namespace.
pub fn mirror(service: &str, endpoints: &[&str]) -> Object {
    let (namespace, name) = service.split_once('/').unwrap();
    (slice(service, endpoints).named(&format!("{name}-mirror")))
        .set("metadata.labels", json!({"k8s.ovn.org/service-name": name}))
        .annotate("k8s.ovn.org/endpointslice-network", &format!("{namespace}_net"))
}

/// A Service's ingress IPs, with spaces between.
pub fn ingress_ips(service: &Value) -> String {
    let entries = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
    entries.filter_map(|entry| entry["ip"].as_str()).collect::<Vec<_>>().join(" ")
}

/// One of MetalLB's resources, in its namespace.
pub fn metallb(kind: &str, name: &str) -> Object {
    let version = if kind == "BGPPeer" { "v1beta2" } else { "v1beta1" };
    namespaced(&format!("metallb.io/{version}"), kind, &format!("metallb-system/{name}"))
        .set("spec", json!({}))
}

pub fn address_pool(name: &str, addresses: &[&str]) -> Object {
    metallb("IPAddressPool", name).set("spec.addresses", addresses)
}

pub fn l2_advertisement(name: &str) -> Object {
    metallb("L2Advertisement", name)
}

pub fn bgp_advertisement(name: &str) -> Object {
    metallb("BGPAdvertisement", name)
}

/// A peer in AS 64500, of nodes in AS 64512.
pub fn bgp_peer(name: &str, address: &str) -> Object {
    metallb("BGPPeer", name)
        .set("spec", json!({"myASN": 64512, "peerASN": 64500, "peerAddress": address}))
}

/// The Pod of MetalLB's `controller` or a `speaker`, labelled as by its manifests.
pub fn metallb_pod(component: &str) -> Object {
    (namespaced("v1", "Pod", &format!("metallb-system/{component}")))
        .label("app", "metallb")
        .label("component", component)
        .set("spec.containers", json!([{"name": "main", "image": "none"}]))
}

impl Object {
    /// Gives it these addresses as the agent would, from the `IPAddressPool` `p`.
    pub fn adopted(self, addresses: &str) -> Self {
        let condition = json!({"type": "ovn-nb-agent/MetalLBAddressAssigned", "message": "from p"});
        self.ingress(addresses).set("status.conditions", json!([condition]))
    }

    /// Sets one of MetalLB's annotations.
    pub fn asking(self, key: &str, value: &str) -> Self {
        self.load_balancer().annotate(&format!("metallb.io/{key}"), value)
    }

    /// Asks for an egress service on the nodes with these names, or on any.
    pub fn egress(self, nodes: &[&str]) -> Self {
        let among = json!({"nodeSelector": {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}]}});
        self.annotate(EGRESS, &if nodes.is_empty() { "{}".into() } else { among.to_string() })
    }

    pub fn in_pool(self, pool: &str) -> Self {
        self.load_balancer().annotate("service.antrea.io/external-ip-pool", pool)
    }

    /// Gives it these addresses as the agent would, from the pool `p`.
    pub fn assigned(self, addresses: &str) -> Self {
        let condition = json!([{"type": "ovn-nb-agent/AddressAssigned"}]);
        self.in_pool("p").ingress(addresses).set("status.conditions", condition)
    }

    pub fn port(self, port: u16) -> Self {
        self.set("spec.ports.0.port", port)
    }

    pub fn sharing(self, address: &str) -> Self {
        self.set("spec.loadBalancerIP", address)
            .annotate("service.antrea.io/allow-shared-load-balancer-ip", "true")
    }
}
