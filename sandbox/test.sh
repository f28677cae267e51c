#!/usr/bin/env bash
# test.sh FORM...
# Runs the packet tests in each form of the sandbox, such as ovnkube,local,kernel. A form is a
# network, a gateway mode, and at most one of kernel, moves, kubelet, networks, egress-ip, vlan, metallb, vrf, e2e and chaos.
# With ,openshift after that, it has OpenShift's layout. With ,on-demand at its end, the node agents program on demand.
# TESTS narrows the tests, and SKIP leaves some out.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/env.sh
trap 'sandbox/sandbox.sh down &>/dev/null' EXIT

test_form() (
  local tests=(--skip benchmark) form=${1%,on-demand} variant usual names name
  IFS=, read -r SANDBOX_NETWORK SANDBOX_GATEWAY variant <<<"${form%,openshift}"
  # Only in OpenShift's layout has ovnkube its idling, its egress services and EgressIP on.
  if [[ $form == *,openshift ]]; then export SANDBOX_LAYOUT=openshift; else tests+=(--skip openshift::); fi
  [[ $1 != *,on-demand ]] || export SANDBOX_PROGRAMMING=on-demand
  export SANDBOX_NETWORK SANDBOX_GATEWAY
  # With ovnkube at hand, its recorded answers are not needed.
  [[ $SANDBOX_NETWORK != ovnkube ]] || tests+=(--include-ignored --skip recorded)
  # On two busy cores, ovnkube-node takes about a second for each Service.
  [[ $SANDBOX_NETWORK != ovnkube ]] || export PATIENCE=${PATIENCE:-400}
  # A central NB is not open to the node agents.
  [[ $SANDBOX_NETWORK != central ]] || tests+=(--skip another_owner --skip another_proxy)
  # Nor do they write it.
  [[ $SANDBOX_NETWORK != central ]] || tests+=(--skip cost:: --skip on_demand::)
  # Only there are Services labelled, with no ovnkube-node to take them back.
  [[ $SANDBOX_NETWORK == interconnect ]] || tests+=(--skip handed_back_is_steered)
  # Asking the agents, partitions and recomputes do not depend on the gateway mode.
  [[ $SANDBOX_NETWORK != central && $SANDBOX_GATEWAY == shared ]] || tests+=(--skip doctor:: --skip ::interconnect:: --skip recompute)
  case $variant in
    # The other tests need a third node, or a faster one.
    networks) usual=networks:: && export SANDBOX_DATAPATH=kernel SANDBOX_NETWORKS=on PATIENCE=900 ;;
    kernel) usual="matrix::a_service restrictions::sctp on_the_kernel upstream::changes::a_udp" && export SANDBOX_DATAPATH=kernel PATIENCE=900 ;;
    # Guests have no cluster key, and so eject no node.
    moves)
      usual="moves:: health::a_connection traffic::a_local traffic::the_counts traffic::the_packets"
      tests+=(--skip metallb:: --skip piled --skip death_of_the_new_announcer)
      export SANDBOX_DATAPATH=kernel SANDBOX_GUESTS="1 2 3" PATIENCE=900 CONNECTIONS=${CONNECTIONS:-300}
      ;;
    kubelet) usual=chart:: && export SANDBOX_DATAPATH=kernel SANDBOX_KUBELET=on PATIENCE=900 ;;
    egress-ip) usual=egress tests+=(--skip metallb::) && export SANDBOX_EGRESS_IP=on ;;
    # The hosts' own IPv6 does not get out in this form, with or without the agent, so egress cannot.
    vlan) usual="services::external pools::two" && export SANDBOX_VLAN=on ;;
    metallb) usual=metallb:: tests=(--include-ignored --skip vrf) ;;
    vrf) usual=vrf && export SANDBOX_DATAPATH=kernel PATIENCE=900 ;;
    e2e) usual=e2e:: && export SANDBOX_E2E=on ;;
    chaos) usual=chaos:: && export SANDBOX_NODES="1 2 3 4 5" ;;
    *)
      usual=${SANDBOX_LAYOUT:+openshift:: idling:: local_with_fallback upstream::}
      tests+=(--skip egress_ips --skip restrictions::sctp --skip on_the_kernel --skip chaos:: --skip chart:: --skip e2e:: --skip metallb:: --skip networks::)
      ;;
  esac
  for name in ${SKIP:-}; do tests+=(--skip "$name"); done
  read -ra names <<<"${TESTS:-$usual}"
  echo "== $1"
  sandbox/sandbox.sh up
  cargo test --locked --test sandbox -- --test-threads 1 --nocapture "${tests[@]}" "${names[@]}"
)

for form in "$@"; do test_form "$form"; done
