# shellcheck shell=bash
# A dual-stack cluster of three nodes in the shape that ovn-kubernetes gives it, for the demo and
# the sandbox. Node N has the addresses 192.0.2.1N and 2001:db8::1N, and the pod subnets
# 10.244.N.0/24 and fd00:N::/64. Nodes 1 and 2 are in zone a, node 3 in zone b.

wait_for() { # DESCRIPTION COMMAND...
  local deadline=$((SECONDS + 120))
  until "${@:2}" &>/dev/null; do
    ((SECONDS < deadline)) || { echo "Gave up waiting for $1." >&2; return 1; }
    sleep 0.1
  done
}

connect_router() { # ROUTER ROUTER_PORT SWITCH SWITCH_PORT MAC NETWORK...
  ovn-nbctl lrp-add "$1" "$2" "${@:5}" -- lsp-add "$3" "$4" -- lsp-set-type "$4" router \
    -- lsp-set-addresses "$4" router -- lsp-set-options "$4" "router-port=$2"
}

add_routes() { # N DEFAULT OUTSIDE CLUSTER SUBNET CLUSTER_ROUTER GATEWAY_ROUTER NODE
  local gateway=GR_n$1
  ovn-nbctl lr-route-add "$gateway" "$2" "$3" "rtoe-$gateway" -- lr-route-add "$gateway" "$4" "$6" \
    -- lr-nat-add "$gateway" snat "$8" "$4" -- lr-route-add ovn_cluster_router "$7" "$7" \
    -- --policy=src-ip lr-route-add ovn_cluster_router "$5" "$7"
  # The userspace datapath forgets to undo the DNAT of a reply that had to wait for ARP or NDP.
  ovn-nbctl static-mac-binding-add "rtoe-$gateway" "$3" 02:00:00:00:00:01 \
    -- static-mac-binding-add "rtoj-$gateway" "$6" 0a:58:64:40:00:01
}

add_port() { # N NAME HOST_NUMBER
  ovn-nbctl lsp-add "n$1" "$2" -- lsp-set-addresses "$2" "0a:58:0a:f4:0$1:0$3 10.244.$1.$3 fd00:$1::$3"
}

lay_out_node() { # N
  local node=n$1 gateway=GR_n$1
  ovn-nbctl ls-add "$node" -- ls-add "ext_$node" -- lr-add "$gateway" -- set Logical_Router "$gateway" \
    "options:chassis=$node" options:lb_force_snat_ip=router_ip options:snat-ct-zone=0 \
    options:dynamic_neigh_routers=true options:always_learn_from_arp_request=false
  connect_router ovn_cluster_router "rtos-$node" "$node" "stor-$node" "0a:58:0a:f4:0$1:01" "10.244.$1.1/24" "fd00:$1::1/64"
  connect_router "$gateway" "rtoj-$gateway" join "jtor-$gateway" "0a:58:64:40:00:1$1" "100.64.0.1$1/16" "fd98::1$1/64"
  connect_router "$gateway" "rtoe-$gateway" "ext_$node" "etor-$gateway" "02:00:00:00:00:1$1" "192.0.2.1$1/24" "2001:db8::1$1/64"
  ovn-nbctl lrp-set-gateway-chassis "rtos-$node" "$node" \
    -- lsp-add "ext_$node" "breth0_$node" -- lsp-set-type "breth0_$node" localnet \
    -- lsp-set-addresses "breth0_$node" unknown -- lsp-set-options "breth0_$node" network_name=physnet \
    -- acl-add "$node" to-lport 1001 "ip4.src == 10.244.$1.2 || ip6.src == fd00:$1::2" allow-related
  add_routes "$1" 0.0.0.0/0 192.0.2.1 10.244.0.0/16 "10.244.$1.0/24" 100.64.0.1 "100.64.0.1$1" "192.0.2.1$1"
  add_routes "$1" ::/0 2001:db8::1 fd00::/16 "fd00:$1::/64" fd98::1 "fd98::1$1" "2001:db8::1$1"
  add_port "$1" "k8s-$node" 2
  add_port "$1" "p$1a" 3
  add_port "$1" "p$1b" 4
}

lay_out_network() {
  ovn-nbctl lr-add ovn_cluster_router -- ls-add join
  connect_router ovn_cluster_router rtoj-ovn_cluster_router join jtor-ovn_cluster_router 0a:58:64:40:00:01 100.64.0.1/16 fd98::1/64
  lay_out_node 1 && lay_out_node 2 && lay_out_node 3
}

register_node() { # N ZONE
  kubectl apply -f - <<END
apiVersion: v1
kind: Node
metadata:
  name: n$1
  labels: {kubernetes.io/hostname: n$1, topology.kubernetes.io/zone: $2}
  annotations:
    k8s.ovn.org/node-chassis-id: n$1
    k8s.ovn.org/node-subnets: '{"default":["10.244.$1.0/24","fd00:$1::/64"]}'
    k8s.ovn.org/host-cidrs: '["192.0.2.1$1/24","2001:db8::1$1/64"]'
    k8s.ovn.org/l3-gateway-config: '{"default":{"mode":"shared","bridge-id":"breth0","interface-id":"breth0_n$1"}}'
status:
  conditions: [{type: Ready, status: "True"}]
END
}

register_nodes() { register_node 1 a && register_node 2 a && register_node 3 b; }

# Prints the API server's flags, and writes the keys and the kubeconfig that go with them.
prepare_api_server() { # FOLDER ADDRESS ETCD_URL
  local token
  token=$(openssl rand -hex 16)
  openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=kubernetes -addext "subjectAltName=IP:$2" \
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
    --service-account-issuer=lab --service-cluster-ip-range=10.96.0.0/16,fd96::/112 \
    --disable-admission-plugins=ServiceAccount --authorization-mode=RBAC
}
