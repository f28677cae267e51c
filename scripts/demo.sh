#!/usr/bin/env bash
# Runs the agent between a real API server and a real OVN, on loopback, and shows NB following a change.
set -euo pipefail
cd "$(dirname "$0")/.."
source sandbox/cluster.sh
source sandbox/topology.sh
SANDBOX_NODES="1 2 3" SANDBOX_NETWORK=central SANDBOX_GATEWAY=shared

agent=${1:?usage: demo.sh PATH_OF_THE_AGENT}
scratch=$(mktemp -d)
host=127.$((RANDOM % 200 + 20)).$((RANDOM % 250)).1
export OVN_NB_DB=unix:$scratch/nb.sock KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache
export OVS_RUNDIR=$scratch OVN_RUNDIR=$scratch

pids=()
start() { "${@:2}" &>"$scratch/$1.log" & pids+=($!); }
stop() {
  local status=$?
  ((status == 0)) || tail -n 5 "$scratch"/*.log >&2
  { kill -KILL "${pids[@]}"; wait; } 2>/dev/null || true
  rm -rf "$scratch"
}
trap stop EXIT

say() { printf '\n== %s\n' "$*"; }
show() { echo "\$ $*"; "$@"; }
nb_has() { ovn-nbctl lb-list | grep -F "$1"; }

set_endpoints() { # ADDRESS ADDRESS
  kubectl apply -f - <<END
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: 80-8080, port: 8080}]
endpoints: [{addresses: [$1]}, {addresses: [$2]}]
END
  wait_for "the endpoints to reach NB" nb_has "$1:8080,$2:8080"
  show ovn-nbctl lb-list
}

say "Starting OVN, etcd and kube-apiserver on $host"
for db in nb sb; do
  ovsdb-tool create "$scratch/$db.db" "/usr/share/ovn/ovn-$db.ovsschema"
  start "$db" ovsdb-server "$scratch/$db.db" "--remote=punix:$scratch/$db.sock"
done
start northd ovn-northd "--ovnnb-db=$OVN_NB_DB" "--ovnsb-db=unix:$scratch/sb.sock"
start etcd etcd --data-dir "$scratch/etcd" --listen-client-urls "http://$host:2379" \
  --advertise-client-urls "http://$host:2379" --listen-peer-urls "http://$host:2380"
mapfile -t flags < <(prepare_api_server "$scratch" "$host" "http://$host:2379")
start apiserver kube-apiserver "${flags[@]}"
wait_for "the database" ovn-nbctl show
wait_for "the API server" kubectl get service kubernetes

say "Laying out three nodes, and starting the agent"
lay_out_network
register_nodes
for n in $SANDBOX_NODES; do annotate_node "$n"; done
start agent "$agent" run

say "Creating two Services, and endpoints for one"
show kubectl create service clusterip web --tcp=80:8080 --clusterip=10.96.0.80
show kubectl create service nodeport shop --tcp=443:8443 --node-port=30443
set_endpoints 10.244.1.3 10.244.2.3

say "Replacing an endpoint"
set_endpoints 10.244.1.3 10.244.3.4

say "Stopping everything"
