# shellcheck shell=bash disable=SC2154 # layout.sh has the names.
# FRR on the router and the nodes, and the real MetalLB and frr-k8s from METALLB.

metallb=/opt/bin/metallb

start_frr() {
  sed -i -E 's/^(bgpd|bfdd)=no/\1=yes/' /etc/frr/daemons
  /usr/lib/frr/frrinit.sh start </dev/null &>>/var/log/frr.log
  wait_for "FRR" vtysh -d bgpd -c 'show version'
}

# The router is AS 64500. It takes a session from each node in each family, and spreads connections
# over equal routes.
start_bgp_router() {
  local n
  [[ ! -e /tmp/router.conf ]] || return 0
  sysctl -qw net.ipv{4,6}.fib_multipath_hash_policy=1
  start_frr
  {
    printf '%s\n' "router bgp 64500" "no bgp ebgp-requires-policy" "no bgp default ipv4-unicast"
    for n in $SANDBOX_NODES; do
      printf "neighbor %s remote-as 64512\n" "192.0.2.1$n" "2001:db8::1$n"
      printf "neighbor %s bfd\n" "192.0.2.1$n" "2001:db8::1$n"
      printf '%s\n' "neighbor 192.0.2.1$n password s3cret" \
        "address-family ipv4 unicast" "neighbor 192.0.2.1$n activate" exit-address-family \
        "address-family ipv6 unicast" "neighbor 2001:db8::1$n activate" exit-address-family
    done
  } >/tmp/router.conf
  vtysh -f /tmp/router.conf
}

# A link between the router and n1 alone, with no address, for the sessions that cannot use the nodes' network.
add_direct_link() { # REMOTE
  ip link show direct &>/dev/null || wire direct 31 "$1"
}

# Makes the link of the client viaN the node's own, in the VRF red, from which Services and pods are reached through
# the main table.
vrf_destinations=(10.96.0.0/16 10.244.0.0/16 169.254.0.0/17)
put_link_into_vrf() {
  local subnet
  ip link add red up type vrf table 200
  ip -n "via$NODE" link set via netns $$
  ip link set via master red up
  ip address add "192.0.2.2$NODE/24" dev via
  sysctl -qw net.ipv4.conf.via.arp_ignore=1
  for subnet in "${vrf_destinations[@]}"; do ip rule add priority 998 to "$subnet" lookup main; done
}

take_link_out_of_vrf() {
  local subnet
  for subnet in "${vrf_destinations[@]}"; do ip rule delete priority 998 to "$subnet"; done
  ip link delete red
  ip link set via netns "via$NODE"
  give_addresses "-n via$NODE" via "192.0.2.2$NODE" "2001:db8::2$NODE" "192.0.2.1$NODE" "2001:db8::1$NODE"
}

start_frr_k8s() {
  [[ ! -e /run/frr_k8s.pid ]] || return 0
  # A guest has no host name, and FRR refuses a configuration without one.
  [[ $SANDBOX_DATAPATH != kernel ]] || sysctl -qw "kernel.hostname=n$NODE"
  start_frr
  start reloader
  printf %s "$(</run/reloader.pid)" >/run/reloader.number
  start frr_k8s
}

command_of_reloader() { echo /sandbox/start.sh reload_frr_when_told; }
reload_frr_when_told() {
  trap '/usr/lib/frr/frr-reload.py --reload --stdout /run/frr-k8s.conf || true' HUP
  while true; do
    sleep 3600 &
    wait $! || true
  done
}

command_of_frr_k8s() {
  echo env FRR_CONFIG_FILE=/run/frr-k8s.conf FRR_RELOADER_PID_FILE=/run/reloader.number \
    $metallb/frr-k8s-controller "--node-name=n$NODE" "--namespace=$frr_k8s_namespace" "--pod-name=frr-k8s-n$NODE"
}

command_of_metallb_controller() {
  echo env METALLB_BGP_TYPE=frr-k8s $metallb/controller --namespace=metallb-system --pod-name=controller --webhook-mode=disabled
}

# Whatever an earlier test has left running.
stop_metallb() { stop_if_running speaker metallb_controller; }

# With memberlist, as its manifests have it.
command_of_speaker() {
  echo env METALLB_BGP_TYPE=frr-k8s $metallb/speaker --namespace=metallb-system "--frrk8s-namespace=$frr_k8s_namespace" \
    "--node-name=n$NODE" "--pod-name=speaker-n$NODE" "--ml-bindaddr=192.0.2.1$NODE" --ml-bindport=7946 \
    --ml-labels=app=metallb,component=speaker
}
