#!/usr/bin/env bash
# run.sh HARNESS [STEP...]
# Starts a sandbox of one node, and runs the benchmark's harness in it. With KEEP=on the sandbox is
# left running, and used again if it is there.
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/env.sh

export PROGRAM=${PROGRAM:-${CARGO_TARGET_DIR:-target}/release/ovn-nb-agent} SANDBOX_NODES=1 SANDBOX_NETWORK=interconnect
[[ -z ${OVNKUBE:-} ]] || SANDBOX_NETWORK=ovnkube
[[ ${KEEP:-} == on ]] || trap 'sandbox/sandbox.sh down &>/dev/null' EXIT

if [[ ${KEEP:-} != on || ! -e target/sandbox/state ]]; then
  sandbox/sandbox.sh up 2>/dev/null
  # The harness writes the slices itself, and these would only take the node's cores.
  grep -E '^(agent2?|controller-manager)=' target/sandbox/state | cut -d= -f2 | xargs docker stop >/dev/null
fi
cp -fL "$PROGRAM" target/sandbox/ovn-nb-agent
cp -fL "$1" target/sandbox/bench
cp -fL "$(command -v kube-proxy)" target/sandbox/
# kube-proxy spends most of its time in nft, so it gets the one that NFT names, with that one's libraries.
rm -rf target/sandbox/for-kube-proxy
if [[ -n ${NFT:-} ]]; then
  mkdir target/sandbox/for-kube-proxy
  ldd "$NFT" | awk '$2 == "=>" && $1 !~ /^libc\./ { print $3 }' | xargs cp -L -t target/sandbox/for-kube-proxy "$NFT"
fi
mapfile -t settings < <(env | grep -E '^(RUNS|SAMPLES|CHANGES|COLD_CONNECTIONS)=')
mapfile -t steps < <(printf '%s\n' "${@:2}" | grep '^[a-z]')
sandbox/sandbox.sh n1 env PATIENCE=1800 "${settings[@]}" bench "${steps[@]}"
