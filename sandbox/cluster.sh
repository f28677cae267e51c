# shellcheck shell=bash
# A dual-stack cluster of up to five nodes in the shape that ovn-kubernetes gives it, for the demo and
# the sandbox. Node N has the addresses 192.0.2.1N and 2001:db8::1N, and the pod subnets
# 10.244.N.0/24 and fd00:N::/64. Nodes 1 and 2 are in zone a, 3 and 4 in zone b, and 5 in zone c.

wait_for() { # DESCRIPTION COMMAND...
  local deadline=$((SECONDS + ${PATIENCE:-120})) pause=0.1
  [[ ${SANDBOX_DATAPATH:-} != kernel ]] || deadline=$((SECONDS + 900)) pause=2
  until "${@:2}" &>/dev/null; do
    ((SECONDS < deadline)) || { echo "Gave up waiting for $1." >&2; return 1; }
    sleep $pause
  done
}

chassis_id() { echo "00000000-0000-4000-8000-00000000000$1"; }

# ovnkube keeps the subnets and the number that a Node comes with, and writes the other annotations.
register_node() { # N ZONE
  kubectl apply -f - <<END
apiVersion: v1
kind: Node
metadata:
  name: n$1
  labels: {kubernetes.io/hostname: n$1, kubernetes.io/os: linux, topology.kubernetes.io/zone: $2}
  annotations:
    k8s.ovn.org/node-subnets: '{"default":["10.244.$1.0/24","fd00:$1::/64"]}'
    k8s.ovn.org/node-id: "$(($1 + 1))"
    k8s.ovn.org/zone-name: n$1
status:
  conditions: [{type: Ready, status: "True"}]
  # A kubelet that starts would otherwise find no room for the pods, and fail them.
  allocatable: {pods: "110"}
  addresses: [{type: InternalIP, address: 192.0.2.1$1}, {type: InternalIP, address: "2001:db8::1$1"}]
END
}

register_nodes() {
  local n zones=(_ a a b b c)
  for n in $SANDBOX_NODES; do register_node "$n" "${zones[n]}"; done
}

# Prints the API server's flags, and writes the keys and the kubeconfig that go with them.
prepare_api_server() { # FOLDER ADDRESS ETCD_URL
  local token
  token=$(openssl rand -hex 16)
  openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=kubernetes -addext "subjectAltName=IP:$2,IP:10.96.0.1" \
    -addext basicConstraints=CA:FALSE -keyout "$1/api.key" -out "$1/api.crt" 2>/dev/null
  echo "$token,admin,admin,system:masters" >"$1/tokens.csv"
  cat >"$1/kubeconfig" <<END
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "https://$2:6443", certificate-authority: $1/api.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
END
  printf '%s\n' "--etcd-servers=$3" "--bind-address=$2" --advertise-address=192.0.2.1 --endpoint-reconciler-type=none \
    "--tls-cert-file=$1/api.crt" "--tls-private-key-file=$1/api.key" "--token-auth-file=$1/tokens.csv" \
    "--service-account-key-file=$1/api.key" "--service-account-signing-key-file=$1/api.key" \
    --service-account-issuer=lab --service-cluster-ip-range=10.96.0.0/16,fd96::/112 --service-node-port-range=20000-32767 \
    --kubelet-preferred-address-types=InternalIP --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount
}
