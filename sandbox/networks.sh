# shellcheck shell=bash
# Two primary user-defined networks on one subnet: red of layer 3, and blue of layer 2. Each is in
# a namespace of that name, with the pods r1a, r1b and r2b, or b1a, b1b and b2b.

network_pods() { # NODE
  if (($1 == 1)); then echo r1a r1b b1a b1b; else echo r2b b2b; fi
}

namespace_of() { # POD
  case $1 in
    r*) echo red ;;
    b*) echo blue ;;
    g*) echo green ;;
  esac
}

# Multus would bring this CRD.
define_attachments() {
  kubectl apply -f - <<END
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: network-attachment-definitions.k8s.cni.cncf.io}
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names: {kind: NetworkAttachmentDefinition, plural: network-attachment-definitions}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
END
}

define_namespace() { # NAME
  kubectl apply -f - <<END
apiVersion: v1
kind: Namespace
metadata: {name: $1, labels: {k8s.ovn.org/primary-user-defined-network: ""}}
END
}

define_layer3_network() { # NAMESPACE IPV4_SUBNET IPV6_SUBNET
  define_namespace "$1"
  kubectl apply -f - <<END
apiVersion: k8s.ovn.org/v1
kind: UserDefinedNetwork
metadata: {name: tenant-net, namespace: $1}
spec:
  topology: Layer3
  layer3: {role: Primary, subnets: [{cidr: $2, hostSubnet: 24}, {cidr: "$3", hostSubnet: 64}]}
END
}

# Blue is cluster-wide.
define_networks() {
  define_layer3_network red 10.128.0.0/16 fd10::/48
  define_namespace blue
  kubectl apply -f - <<END
apiVersion: k8s.ovn.org/v1
kind: ClusterUserDefinedNetwork
metadata: {name: blue}
spec:
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: blue}}
  network:
    topology: Layer2
    layer2: {role: Primary, subnets: [10.128.0.0/16, "fd10::/64"]}
END
}

# A test adds this one, of layer 3. Its subnets are its own, so it can be connected to red.
define_green_network() {
  define_layer3_network green 10.129.0.0/16 fd11::/48
}

register_network_pods() { # NODE
  local pod
  for pod in $(network_pods "$1"); do register_network_pod "$pod"; done
}

# A Pod's status has its addresses on the default network, where ovnkube sometimes skips one.
register_network_pod() { # POD
  local namespace addresses
  namespace=$(namespace_of "$1")
  kubectl run -n "$namespace" "$1" --image=none --labels="pod=p${1:1}" --overrides="{\"spec\":{\"nodeName\":\"n${1:1:1}\"}}"
  wait_for "the addresses of $1" sh -c "kubectl get pod -n $namespace $1 -o yaml | grep '10\.12[89]\.' | grep -F 10.244."
  mapfile -t addresses < <(kubectl get pod -n "$namespace" "$1" -o yaml |
    grep -oP '"default":\{"ip_addresses":\[\K[^]]*' | grep -oP '[^"]+(?=/)')
  run_pod "$namespace" "$1" "${addresses[@]}"
}

# In local gateway mode, ovnkube v1.3.0 routes these networks' Local IPv6 traffic to the default
# network, which sends it back until its hop limit is spent. That load would stall a guest.
drop_looping_packets() {
  nft -f - <<END
table ip6 sandbox_loop {
  chain forward {
    type filter hook forward priority -10
    iifname ovn-k8s-mp0 oifname ovn-k8s-mp0 ip6 daddr fd69::3 drop
  }
}
END
}

start_network_pods() {
  local pod
  drop_looping_packets
  for pod in $(network_pods "$NODE"); do start_network_pod "$pod"; done
}

start_network_pod() { # POD
  ip netns add "$1"
  ip -n "$1" link set lo up
  wait_for "the network of $1" attach_pod "$(namespace_of "$1")" "$1"
  setsid ip netns exec "$1" peer serve "$1" </dev/null &>/dev/null &
}
