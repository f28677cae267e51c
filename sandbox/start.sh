#!/usr/bin/env bash
# What each container of the sandbox runs: start.sh ROLE [NUMBER]
set -euo pipefail
cd /
source sandbox/cluster.sh
source sandbox/chassis.sh

outside() {
  local peer
  ip link add lan address 02:00:00:00:00:01 up type bridge mcast_snooping 0
  for peer in 7 8 11 12 13; do
    wire "wire$peer" "$peer" "198.18.0.$peer"
    ip link set "wire$peer" master lan
  done
  ip address add 192.0.2.1/24 dev lan
  ip address add 2001:db8::1/64 dev lan
  # A second client, for source ranges.
  ip address add 192.0.2.2/24 dev lan
  ip address add 2001:db8::2/64 dev lan preferred_lft 0
  exec peer serve outside
}

central() {
  local db port=6641
  mkdir -p /run/ovn /run/openvswitch
  for db in nb sb; do
    ovsdb-tool create "/run/ovn/$db.db" "/usr/share/ovn/ovn-$db.ovsschema"
    ovsdb-server "/run/ovn/$db.db" "--remote=ptcp:$((port++))" --detach --no-chdir
  done
  ovn-nbctl init
  lay_out_network
  exec ovn-northd "--ovnnb-db=$OVN_NB_DB" "--ovnsb-db=$OVN_SB_DB"
}

etcd() {
  exec etcd --data-dir /tmp/etcd --unsafe-no-fsync --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://198.18.0.4:2379
}

apiserver() {
  mapfile -t flags < <(prepare_api_server /shared 198.18.0.5 http://198.18.0.4:2379)
  exec kube-apiserver "${flags[@]}"
}

# No kubelet runs, so the pods' objects are written here.
register_pod() { # N LETTER HOST_NUMBER
  kubectl run "p$1$2" --image=none --labels="app=whoami,pod=p$1$2" --overrides="{\"spec\":{\"nodeName\":\"n$1\"}}"
  kubectl patch pod "p$1$2" --subresource=status --type=merge -p "status: {phase: Running, podIP: 10.244.$1.$3,
    podIPs: [{ip: 10.244.$1.$3}, {ip: 'fd00:$1::$3'}], conditions: [{type: Ready, status: 'True'}]}"
}

controller_manager() {
  wait_for "the API server" kubectl get service kubernetes
  register_nodes
  ovn-nb-agent crds | kubectl apply -f -
  for n in 1 2 3; do register_pod "$n" a 3 && register_pod "$n" b 4; done
  exec kube-controller-manager "--kubeconfig=$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --controllers=endpointslice-controller,garbage-collector-controller
}

# Like a control plane node, it can reach the management addresses that it probes.
agent() { # NUMBER
  if ! ip link show wire &>/dev/null; then
    wire wire "$1" 198.18.0.2
    ip address add "192.0.2.$1/24" dev wire
    for n in 1 2 3; do ip route add "10.244.$n.0/24" via "192.0.2.1$n"; done
  fi
  wait_for "the API server" kubectl get node n3
  exec ovn-nb-agent run --listen 0.0.0.0:9480
}

node() { # N
  start_chassis "$1"
  wait_for "the API server" kubectl get node "n$1"
  ovn-nb-agent node --node-name "n$1" --listen 0.0.0.0:9480 &
  exec peer serve "n$1"
}

"$@"
