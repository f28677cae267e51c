# shellcheck shell=bash
# The rows that ovnkube makes for nodes and pods, and what it writes in their Nodes.

connect_router() { # ROUTER ROUTER_PORT SWITCH SWITCH_PORT MAC NETWORK...
  ovn-nbctl lrp-add "$1" "$2" "${@:5}" -- lsp-add "$3" "$4" -- lsp-set-type "$4" router \
    -- lsp-set-addresses "$4" router -- lsp-set-options "$4" "router-port=$2"
}

# Sets these names to node N's addresses of one family.
use_addresses() { # N 4|6
  local id=$(($1 + 1))
  read -r anywhere outside cluster subnet management host second join router transit masquerade next_hop < <(
    if (($2 == 4)); then
      echo 0.0.0.0/0 192.0.2.1 10.244.0.0/16 "10.244.$1."{0/24,2} "192.0.2.1$1" "198.18.$1.1" \
        100.64.0.{$id,1} 100.88.0.$id 169.254.0.{0/17,4}
    else
      echo ::/0 2001:db8::1 fd00::/16 "fd00:$1::"{/64,2} "2001:db8::1$1" "2001:db8:$1::1" \
        fd98::{$id,1} fd97::$id fd69::{/112,4}
    fi
  )
}

add_routes() { # N 4|6
  local gateway=GR_n$1 way_out
  use_addresses "$@"
  way_out=$join
  [[ $SANDBOX_GATEWAY == shared ]] || way_out=$management
  ovn-nbctl lr-route-add "$gateway" "$anywhere" "$outside" "rtoe-$gateway" \
    -- lr-route-add "$gateway" "$masquerade" "$next_hop" "rtoe-$gateway" -- lr-route-add "$gateway" "$cluster" "$router" \
    -- lr-nat-add "$gateway" snat "$host" "$cluster" -- lr-nat-add "$gateway" snat "$host" "$join" \
    -- lr-route-add ovn_cluster_router "$join" "$join" -- --policy=src-ip lr-route-add ovn_cluster_router "$subnet" "$way_out" \
    -- lr-policy-add ovn_cluster_router 1004 "inport == \"rtos-n$1\" && ip$2.dst == {$host, $second}" reroute "$management" \
    -- acl-add "n$1" to-lport 1001 "ip$2.src == $management" allow-related \
    -- static-mac-binding-add "rtoe-$gateway" "$next_hop" 0a:58:a9:fe:00:04
  # The userspace datapath forgets to undo the DNAT of a reply that had to wait for ARP or NDP.
  ovn-nbctl static-mac-binding-add "rtoe-$gateway" "$outside" 02:00:00:00:00:01
}

add_port() { # N NAME HOST_NUMBER
  ovn-nbctl lsp-add "n$1" "$2" -- lsp-set-addresses "$2" "0a:58:0a:f4:0$1:0$3 10.244.$1.$3 fd00:$1::$3"
}

lay_out_node() { # N
  local node=n$1 gateway=GR_n$1 id=$(($1 + 1))
  ovn-nbctl ls-add "$node" -- ls-add "ext_$node" -- lr-add "$gateway" -- set Logical_Router "$gateway" \
    "options:chassis=$(chassis_id "$1")" options:lb_force_snat_ip=router_ip options:snat-ct-zone=0 \
    options:always_learn_from_arp_request=false
  connect_router ovn_cluster_router "rtos-$node" "$node" "stor-$node" "0a:58:0a:f4:0$1:01" "10.244.$1.1/24" "fd00:$1::1/64"
  connect_router "$gateway" "rtoj-$gateway" join "jtor-$gateway" "0a:58:64:40:00:0$id" "100.64.0.$id/16" "fd98::$id/64"
  connect_router "$gateway" "rtoe-$gateway" "ext_$node" "etor-$gateway" "02:00:00:00:00:1$1" "192.0.2.1$1/24" "2001:db8::1$1/64"
  ovn-nbctl lrp-set-gateway-chassis "rtos-$node" "$(chassis_id "$1")" \
    -- set Logical_Router_Port "rtos-$node" options:gateway_mtu=1400 -- set Logical_Router_Port "rtoj-$gateway" options:gateway_mtu=1400 \
    -- lsp-add "ext_$node" "breth0_$node" -- lsp-set-type "breth0_$node" localnet \
    -- lsp-set-addresses "breth0_$node" unknown -- lsp-set-options "breth0_$node" network_name=physnet
  add_routes "$1" 4
  add_routes "$1" 6
  add_port "$1" "k8s-$node" 2
  add_port "$1" "p$1a" 3
  add_port "$1" "p$1b" 4
}

lay_out_cluster_router() {
  ovn-nbctl lr-add ovn_cluster_router -- ls-add join
  connect_router ovn_cluster_router rtoj-ovn_cluster_router join jtor-ovn_cluster_router 0a:58:64:40:00:01 100.64.0.1/16 fd98::1/64
}

# All nodes in one NB.
lay_out_network() {
  local n
  lay_out_cluster_router
  for n in $SANDBOX_NODES; do lay_out_node "$n"; done
}

add_remote_node() { # N
  local id=$(($1 + 1)) chassis family
  chassis=$(chassis_id "$1")
  ovn-sbctl chassis-add "$chassis" geneve "192.0.2.1$1" -- set Chassis "$chassis" other_config:is-remote=true
  ovn-nbctl lsp-add transit_switch "tstor-n$1" -- lsp-set-type "tstor-n$1" remote \
    -- lsp-set-addresses "tstor-n$1" "0a:58:64:58:00:0$id 100.88.0.$id/16 fd97::$id/64" \
    -- lsp-set-options "tstor-n$1" "requested-chassis=$chassis" "requested-tnl-key=$id"
  for family in 4 6; do
    use_addresses "$1" "$family"
    ovn-nbctl lr-route-add ovn_cluster_router "$subnet" "$transit" -- lr-route-add ovn_cluster_router "$join" "$transit"
  done
}

# One node in an NB of its own, with a transit switch to the others.
lay_out_zone() { # N
  local id=$(($1 + 1)) n
  lay_out_cluster_router
  lay_out_node "$1"
  ovn-nbctl ls-add transit_switch \
    -- set Logical_Switch transit_switch other_config:{interconn-ts=transit_switch,requested-tnl-key=16711683}
  connect_router ovn_cluster_router "rtots-n$1" transit_switch "tstor-n$1" "0a:58:64:58:00:0$id" "100.88.0.$id/16" "fd97::$id/64"
  ovn-nbctl set Logical_Switch_Port "tstor-n$1" "options:requested-tnl-key=$id" \
    -- --id=@all create Load_Balancer_Group name=clusterLBGroup \
    -- --id=@switches create Load_Balancer_Group name=clusterSwitchLBGroup \
    -- --id=@routers create Load_Balancer_Group name=clusterRouterLBGroup \
    -- add Logical_Switch "n$1" load_balancer_group @all @switches -- add Logical_Router "GR_n$1" load_balancer_group @all @routers
  for n in $SANDBOX_NODES; do ((n == $1)) || add_remote_node "$n"; done
}

annotate_node() { # N
  local id=$(($1 + 1)) addresses="\"192.0.2.1$1/24\",\"2001:db8::1$1/64\"" transit=()
  [[ $SANDBOX_NETWORK == central ]] ||
    transit=("k8s.ovn.org/node-transit-switch-port-ifaddr={\"ipv4\":\"100.88.0.$id/16\",\"ipv6\":\"fd97::$id/64\"}")
  kubectl annotate --overwrite node "n$1" "${transit[@]}" "k8s.ovn.org/node-chassis-id=$(chassis_id "$1")" \
    "k8s.ovn.org/host-cidrs=[$addresses,\"198.18.$1.1/24\",\"2001:db8:$1::1/64\"]" \
    'k8s.ovn.org/node-masquerade-subnet={"ipv4":"169.254.0.0/17","ipv6":"fd69::/112"}' \
    "k8s.ovn.org/l3-gateway-config={\"default\":{\"mode\":\"$SANDBOX_GATEWAY\",\"bridge-id\":\"breth0\",
      \"interface-id\":\"breth0_n$1\",\"ip-addresses\":[$addresses],\"next-hops\":[\"192.0.2.1\"]}}"
}
