# shellcheck shell=bash
# The network without ovnkube: what that makes on a node, apart from its rules for Services.
source sandbox/topology.sh

start_cluster_manager() {
  local n
  for n in $SANDBOX_NODES; do annotate_node "$n"; done
}

await_addresses() { :; }

# The host and its gateway router have the same addresses, so each reaches the other under a
# masquerade address: the host is .2, and the router .1. userspace/ovs-ofctl says why table 5 has nat(src).
masquerade_flows() { # ROUTER_PORT MAC MATCH FIELD PREFIX SERVICES HOST SECOND
  local router=$1 mac=$2 ip=$3 field=$4 prefix=$5 services=$6 host=$7 second=$8
  cat <<END
priority=50,in_port=LOCAL,$ip,${field}_dst=$services,actions=ct(commit,zone=64001,nat(src=${prefix}2),table=2)
priority=50,in_port=$router,$ip,${field}_src=$services,${field}_dst=${prefix}2,actions=ct(zone=64001,nat,table=3)
priority=50,in_port=$router,$ip,${field}_src=$host,${field}_dst=${prefix}2,actions=ct(commit,zone=64001,nat(dst=$host),table=4)
priority=50,in_port=$router,$ip,${field}_src=$host,${field}_dst=$second,actions=ct(commit,zone=64001,table=4)
priority=50,in_port=LOCAL,$ip,${field}_dst=${prefix}1,actions=ct(zone=64002,nat,table=5)
priority=40,in_port=$router,$ip,${field}_dst=$services,actions=drop
table=2,$ip,actions=set_field:$mac->eth_dst,$router
table=3,$ip,actions=move:eth_dst->eth_src,set_field:$mac->eth_dst,LOCAL
table=4,$ip,actions=ct(commit,zone=64002,nat(src=${prefix}1),table=3)
table=5,$ip,actions=ct(commit,zone=64001,nat(src),table=2)
END
}

# A connection from outside goes to the host. Only replies to the gateway router's own go to that.
# shellcheck disable=SC2153 # NODE comes from the environment.
program_bridge() {
  local router=patch-breth0_n$NODE-to-br-int mac=02:00:00:00:00:1$NODE ip
  router=$(ovs-vsctl --timeout=120 wait-until Interface "$router" 'ofport>0' -- get Interface "$router" ofport)
  {
    masquerade_flows "$router" "$mac" ip nw 169.254.0. 10.96.0.0/16 "192.0.2.1$NODE" "198.18.$NODE.1"
    masquerade_flows "$router" "$mac" ipv6 ipv6 fd69:: fd96::/112 "2001:db8::1$NODE" "2001:db8:$NODE::1"
    echo "priority=30,in_port=wire,udp,tp_dst=6081,actions=LOCAL"
    echo "priority=30,in_port=LOCAL,udp,tp_dst=6081,actions=wire"
    echo "priority=30,icmp6,icmp_type=135,actions=FLOOD"
    echo "priority=30,icmp6,icmp_type=136,actions=FLOOD"
    for ip in ip ipv6; do
      echo "priority=20,in_port=$router,$ip,actions=ct(commit,zone=64000,exec(set_field:1->ct_mark)),wire"
      echo "priority=20,in_port=LOCAL,$ip,actions=ct(commit,zone=64000,exec(set_field:2->ct_mark)),wire"
      echo "priority=20,in_port=wire,$ip,actions=ct(zone=64000,table=1)"
    done
    echo "priority=10,in_port=LOCAL,actions=wire"
    echo "priority=0,actions=FLOOD"
    echo "table=1,priority=10,ct_state=+trk+rpl,ct_mark=1,actions=$router"
    echo "table=1,priority=0,actions=LOCAL"
  } | ovs-ofctl -O OpenFlow15 replace-flows breth0 -
}

route_host() { # -4|-6 MASQUERADE_PREFIX MASQUERADE_LENGTH SERVICES PODS POD_GATEWAY HOST
  ip "$1" -batch - <<END
address add ${2}2/$3 dev breth0
neighbour add ${2}1 dev breth0 lladdr 0a:58:a9:fe:00:01
neighbour add ${2}4 dev breth0 lladdr 0a:58:a9:fe:00:04
route add ${2}1 dev breth0 src $7
route add $4 via ${2}4 dev breth0 src ${2}2 mtu 1400
route add $5 via $6
route add $4 via $6 table 7
rule add fwmark 0x1745ec table 7 priority 30
END
}

masquerade_on_host() {
  nft -f - <<END
add table inet imitation
add chain inet imitation source { type nat hook postrouting priority srcnat; }
add rule inet imitation source oifname ovn-k8s-mp0 snat ip to 10.244.$NODE.2
add rule inet imitation source oifname ovn-k8s-mp0 snat ip6 to fd00:$NODE::2
END
  [[ $SANDBOX_GATEWAY == shared ]] || nft -f - <<END
add rule inet imitation source ip saddr { 10.244.0.0/16, 169.254.0.1 } masquerade
add rule inet imitation source ip6 saddr { fd00::/16, fd69::1 } masquerade
END
}

start_network() {
  local interconnect=false
  [[ $SANDBOX_NETWORK == central ]] || { interconnect=true && lay_out_zone "$NODE"; }
  ovs-vsctl set Open_vSwitch . external_ids:ovn-{encap-type=geneve,"encap-ip=192.0.2.1$NODE",bridge-mappings=physnet:breth0} \
    "external_ids:ovn-is-interconn=$interconnect" \
    -- add-port br-int ovn-k8s-mp0 -- set Interface ovn-k8s-mp0 type=internal mtu_request=1400 \
    "mac=\"0a:58:0a:f4:0$NODE:02\"" "external_ids:iface-id=k8s-n$NODE"
  give_addresses "" ovn-k8s-mp0 "10.244.$NODE.2" "fd00:$NODE::2"
  route_host -4 169.254.0. 17 10.96.0.0/16 10.244.0.0/16 "10.244.$NODE.1" "192.0.2.1$NODE"
  route_host -6 fd69:: "112 nodad" fd96::/112 fd00::/16 "fd00:$NODE::1" "2001:db8::1$NODE"
  masquerade_on_host
  program_bridge
}

# Prints the name of the host's port.
plug_pod() { # POD HOST_NUMBER
  ip link add "$1" mtu 1400 up type veth peer name eth0 address "0a:58:0a:f4:0$NODE:0$2" mtu 1400 netns "$1"
  give_addresses "-n $1" eth0 "10.244.$NODE.$2" "fd00:$NODE::$2" "10.244.$NODE.1" "fd00:$NODE::1"
  ovs-vsctl add-port br-int "$1" -- set Interface "$1" "external_ids:iface-id=$1"
  echo "$1"
}
