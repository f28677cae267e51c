#!/usr/bin/env bash
# What each container of the sandbox runs: start.sh FUNCTION [ARGUMENT...]
# On a node, `start.sh stop PART` and `start.sh start PART` also work.
set -euo pipefail
cd /
source sandbox/cluster.sh
source sandbox/layout.sh
source sandbox/node.sh
source sandbox/kubelet.sh
source sandbox/e2e.sh
source sandbox/metallb.sh
source sandbox/networks.sh
source sandbox/bench.sh
if [[ $SANDBOX_NETWORK == ovnkube ]]; then source sandbox/ovnkube.sh; else source sandbox/imitation.sh; fi

# These settings belong to the container's own network namespace.
unlock_sysctls() {
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,rw /proc/sys/net
}

# Only the router's route to it is narrow, so that its MSS does not give the path's MTU away.
start_far_client() {
  ip netns add far
  ip link add far type veth peer name eth0 netns far
  without_offloads eth0 ip netns exec far
  give_addresses "" far 198.18.9.1 2001:db8:9::1
  give_addresses "-n far" eth0 198.18.9.2 2001:db8:9::2 198.18.9.1 2001:db8:9::1
  printf 'route add %s dev far mtu lock 1280\n' 198.18.9.2 2001:db8:9::2 | ip -batch -
  ip netns exec far peer serve far &
}

# The nodes' network, and its router.
outside() {
  local id
  unlock_sysctls
  sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0
  ip link add lan address 02:00:00:00:00:01 up type bridge mcast_snooping 0
  without_offloads lan
  for id in 5 7 8 {1,2}{1..5}; do
    wire "wire$id" "$id" "198.18.0.$((id > 20 ? id - 10 : id))"
    ip link set "wire$id" master lan
  done
  give_addresses "" lan 192.0.2.1 2001:db8::1
  # A second client, for source ranges.
  ip address add 192.0.2.2/24 dev lan
  ip address add 2001:db8::2/64 dev lan preferred_lft 0
  for id in $SANDBOX_NODES; do
    printf 'route add %s via %s\n' "198.18.$id.0/24" "192.0.2.1$id" "2001:db8:$id::/64" "2001:db8::1$id"
  done | ip -batch -
  start_far_client
  exec peer serve outside
}

central() {
  if [[ $SANDBOX_NETWORK == central ]]; then
    start_databases ptcp:6641 ptcp:6642
    lay_out_network
  fi
  exec sleep infinity
}

etcd() {
  exec etcd --data-dir /tmp/etcd --unsafe-no-fsync --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://198.18.0.4:2379
}

# It is on the nodes' network too, for its proxy to their pods.
apiserver() {
  wire wire 5 198.18.0.2
  ip address add 192.0.2.5/24 dev wire
  mapfile -t flags < <(prepare_api_server /shared 198.18.0.5 http://198.18.0.4:2379)
  # Real pods need their service accounts' tokens.
  [[ $SANDBOX_KUBELET == off ]] || flags=("${flags[@]/#--disable-admission/--enable-admission}")
  [[ $SANDBOX_E2E == off ]] || mapfile -t flags < <(e2e_api_server_flags "${flags[@]}")
  # Tests kill it, and a new container would make new keys.
  while true; do
    kube-apiserver "${flags[@]}" &
    echo $! >/run/apiserver.pid
    wait $! || sleep 1
  done
}

# No kubelet runs them, so the pods' objects are written here.
register_pod() { # N LETTER HOST_NUMBER
  kubectl run "p$1$2" --image=none --labels="app=whoami,pod=p$1$2" --overrides="{\"spec\":{\"nodeName\":\"n$1\"}}"
  await_addresses "p$1$2"
  run_pod default "p$1$2" "10.244.$1.$3" "fd00:$1::$3"
}

run_pod() { # NAMESPACE POD IPV4 IPV6
  kubectl patch pod -n "$1" "$2" --subresource=status --type=merge -p "status: {phase: Running, podIP: $3,
    podIPs: [{ip: $3}, {ip: '$4'}], conditions: [{type: Ready, status: 'True'}]}"
  # Its node waits for this file.
  kubectl get pod -n "$1" "$2" -o 'jsonpath={.metadata.uid}' >/shared/uid
  mv /shared/uid "/shared/$2"
}

controller_manager() {
  wait_for "the API server" kubectl get service kubernetes
  kubectl create serviceaccount default
  register_nodes
  # ovnkube brings its own EgressService, and under kubelets the chart brings what is missing.
  [[ $SANDBOX_NETWORK == ovnkube ]] || ovn-nb-agent crds egressservices | kubectl apply --server-side -f -
  [[ $SANDBOX_KUBELET == on ]] || ovn-nb-agent crds externalippools | kubectl apply --server-side -f -
  start_cluster_manager
  openssl rand -hex 32 >/shared/cluster.key
  touch /shared/registered
  [[ $SANDBOX_E2E == off ]] || run_e2e_control_plane
  for n in $SANDBOX_NODES; do register_pod "$n" a 3 && register_pod "$n" b 4; done
  if [[ $SANDBOX_NETWORKS == on ]]; then
    define_networks
    for n in $SANDBOX_NODES; do register_network_pods "$n"; done
  fi
  [[ $SANDBOX_KUBELET == off ]] || start scheduler
  exec kube-controller-manager "--kubeconfig=$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --root-ca-file=/shared/api.crt \
    --controllers=endpointslice,garbagecollector,daemonset,deployment,replicaset,job,root-ca-cert-publisher
}

# Like a control plane node, it can reach the management addresses that it probes.
agent() { # NUMBER
  local role=cluster
  [[ $SANDBOX_NETWORK != central ]] || role=all
  if ! ip link show wire &>/dev/null; then
    wire wire "$1" 198.18.0.2
    ip address add "192.0.2.$1/24" dev wire
    ip address add "2001:db8::$1/64" dev wire nodad
    for n in $SANDBOX_NODES; do ip route add "10.244.$n.0/24" via "192.0.2.1$n"; done
  fi
  wait_for "the cluster's objects" test -e /shared/registered
  # shellcheck disable=SC2046 # They are several words, or none.
  exec ovn-nb-agent run --role $role --listen 0.0.0.0:9480 $(shared_flags)
}

node() {
  unlock_sysctls
  wire wire "1$NODE" 198.18.0.2
  wire via "2$NODE" 198.18.0.2
  [[ $SANDBOX_DATAPATH != kernel ]] || exec /sandbox/guest.sh boot
  start_node
}

"$@"
