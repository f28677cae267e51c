# shellcheck shell=bash disable=SC2154 # layout.sh has the names.
# The network as a real ovnkube makes it, in interconnect mode.

cni_configuration=/run/cni/10-ovn-kubernetes.conf

# The masquerade subnets are those of ovn-kubernetes' chart.
ovnkube_flags() {
  echo --k8s-kubeconfig "$KUBECONFIG" --cluster-subnets 10.244.0.0/16/24,fd00::/16/64 \
    --k8s-service-cidrs 10.96.0.0/16,fd96::/112 --gateway-mode "$SANDBOX_GATEWAY" --nodeport \
    --host-network-namespace "$host_network_namespace" --enable-svc-template-support \
    --gateway-v4-masquerade-subnet 169.254.0.0/17 --gateway-v6-masquerade-subnet fd69::/112
  [[ $SANDBOX_EGRESS_IP == off ]] || echo --enable-egress-ip
  [[ $SANDBOX_NETWORKS == off ]] || echo --enable-multi-network --enable-network-segmentation --enable-network-connect
  [[ $SANDBOX_LAYOUT != openshift ]] || openshift_ovnkube_flags
  [[ $SANDBOX_VLAN == off ]] || echo --gateway-vlanid 100
  # Newer versions have only interconnect, and no flags for it.
  ! grep -q -- --enable-interconnect /opt/bin/ovnkube.help || echo --enable-interconnect ${NODE:+--zone "n$NODE"}
}

# It insists on a token, though it has a kubeconfig.
command_of_ovnkube() {
  [[ $SANDBOX_DATAPATH == kernel ]] || echo env "PATH=/sandbox/userspace:$PATH"
  echo ovnkube --init-ovnkube-controller "n$NODE" --init-node "n$NODE" --gateway-interface "$bridge" \
    --cni-conf-dir "$(dirname $cni_configuration)" --k8s-token unused
  ovnkube_flags
}

command_of_manager() {
  echo ovnkube --init-cluster-manager manager
  ovnkube_flags
}

start_cluster_manager() {
  kubectl create namespace "$ovnkube_namespace"
  kubectl create namespace "$host_network_namespace"
  [[ $SANDBOX_LAYOUT != openshift ]] || write_openshift_config
  kubectl apply --server-side -f /opt/bin/crds
  [[ $SANDBOX_NETWORKS == off ]] || define_attachments
  start manager
}

# ovnkube gives out a node's addresses in order.
await_addresses() { # POD
  wait_for "the addresses of $1" kubectl wait pod "$1" '--for=jsonpath={.metadata.annotations.k8s\.ovn\.org/pod-networks}'
}

# ovnkube writes the CNI configuration last.
start_network() {
  ovn-nbctl set NB_Global . "name=n$NODE" "options:name=n$NODE"
  rm -f $cni_configuration
  start ovnkube
  wait_for "ovnkube" test -e $cni_configuration
}

call_cni() { # NAMESPACE POD COMMAND
  CNI_COMMAND=$3 CNI_CONTAINERID=$(sha256sum <<<"$2" | cut -c-64) CNI_NETNS=/run/netns/$2 CNI_IFNAME=eth0 CNI_PATH=/opt/bin \
    CNI_ARGS="K8S_POD_NAMESPACE=$1;K8S_POD_NAME=$2;K8S_POD_UID=$(<"/shared/$2")" ovn-k8s-cni-overlay <$cni_configuration >&2
}

# As a container runtime would.
attach_pod() { # NAMESPACE POD
  test -e "/shared/$2" || return
  call_cni "$@" ADD || { call_cni "$@" DEL && false; }
}

# Prints the name of the host's port.
plug_pod() { # POD HOST_NUMBER
  wait_for "the network of $1" attach_pod default "$1" || return
  ip -n "$1" address show eth0 | grep -F " 10.244.$NODE.$2/" >&2 || return
  sha256sum <<<"$1" | cut -c-15
}
