#!/usr/bin/env bash
# Installs what is missing on Debian or Ubuntu.
#   setup.sh            what the demo and the tests need
#   setup.sh NAME...    also these extras: docker, kube-proxy, lint, ovnkube
set -euo pipefail
# shellcheck source=scripts/env.sh
source "$(dirname "$0")/env.sh"

kubernetes_version=1.34.3
helm_versions=(3.19.0 4.2.0)
actionlint_version=1.7.12

has() { command -v "$1" >/dev/null; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# The packages' own services must not start: the tests run theirs in scratch folders.
install_packages() {
  has apt-get || { echo "Install these, then try again: $*" >&2; exit 1; }
  local policy=/usr/sbin/policy-rc.d
  if [[ ! -e $policy ]]; then
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
    trap 'as_root rm -f /usr/sbin/policy-rc.d' EXIT
  fi
  as_root apt-get update -qq || echo "Some package lists could not be updated; going on." >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
  local package
  for package in "$@"; do
    case $package in
      ovn-central) as_root systemctl disable ovn-central &>/dev/null || true ;;
      openvswitch-switch) as_root systemctl disable openvswitch-switch &>/dev/null || true ;;
      prometheus) as_root systemctl disable prometheus &>/dev/null || true ;;
      etcd-server) as_root systemctl disable etcd &>/dev/null || true ;;
    esac
  done
}

from_conda_forge() { # FOLDER PACKAGE...
  local manager
  for manager in micromamba mamba conda; do
    has "$manager" || continue
    "$manager" create -q -y -p "$tools/$1" --override-channels -c conda-forge "${@:2}" && return
  done
  return 1
}

# The checksum file has one bare checksum, or a line with a checksum and a name for each file.
download() { # URL FILE CHECKSUM_URL
  local checksum
  curl -fsSL --retry 3 -o "$2.part" "$1"
  checksum=$(curl -fsSL --retry 3 "$3" | awk -v name="${1##*/}" 'NF == 1 || $2 == name {print $1}')
  echo "$checksum  $2.part" | sha256sum --check --quiet
  mv "$2.part" "$2"
}

from_official_releases() {
  local arch program url
  arch=$(dpkg --print-architecture)
  mkdir -p "$tools/bin"
  for program in kube-apiserver kube-controller-manager kube-proxy kube-scheduler kubelet kubectl; do
    has "$program" && continue
    url=https://dl.k8s.io/release/v$kubernetes_version/bin/linux/$arch/$program
    download "$url" "$tools/bin/$program" "$url.sha256"
    chmod +x "$tools/bin/$program"
  done
}

# The chart is tested with both major versions, as helm3 and helm4.
install_helm() { # VERSION
  local name=helm${1%%.*} arch url
  has "$name" && return
  mkdir -p "$tools/bin"
  if ! from_conda_forge "$name" "kubernetes-helm=$1"; then
    arch=$(dpkg --print-architecture)
    url=https://get.helm.sh/helm-v$1-linux-$arch.tar.gz
    download "$url" "$tools/helm.tar.gz" "$url.sha256sum"
    mkdir -p "$tools/$name/bin"
    tar -xzf "$tools/helm.tar.gz" -C "$tools/$name/bin" --strip-components=1 "linux-$arch/helm"
  fi
  ln -sf "$tools/$name/bin/helm" "$tools/bin/$name"
}

install_actionlint() {
  local url=https://github.com/rhysd/actionlint/releases/download/v$actionlint_version/actionlint_$actionlint_version
  has actionlint && return
  mkdir -p "$tools/bin"
  if from_conda_forge actionlint "actionlint=$actionlint_version"; then
    ln -sf "$tools/actionlint/bin/actionlint" "$tools/bin/actionlint"
  else
    download "${url}_linux_$(dpkg --print-architecture).tar.gz" "$tools/actionlint.tar.gz" "${url}_checksums.txt"
    tar -xzf "$tools/actionlint.tar.gz" -C "$tools/bin" actionlint
  fi
}

missing=()
need() { has "$1" || missing+=("${@:2}"); }
need cc build-essential
need curl curl ca-certificates
need openssl openssl
need ovn-northd ovn-central
need ovn-nbctl ovn-common
need ovs-pki openvswitch-common
need etcd etcd-server
need promtool prometheus
for extra in "$@"; do
  case $extra in
    lint) need shellcheck shellcheck ;;
    ovnkube) # It does not start without these programs.
      need ip iproute2
      need sysctl procps
      need ovs-vsctl openvswitch-switch
      ;;
    kube-proxy)
      need ip iproute2
      need nft nftables
      need conntrack conntrack
      ;;
    docker)
      need docker docker.io
      need debootstrap debootstrap debian-archive-keyring
      docker compose version &>/dev/null || need docker-compose docker-compose
      ;;
    *) echo "Unknown extra: $extra" >&2; exit 2 ;;
  esac
done
((${#missing[@]} == 0)) || install_packages "${missing[@]}"

has cargo || curl -fsSL https://sh.rustup.rs | sh -s -- -y --no-modify-path
if ! { has kube-apiserver && has kube-controller-manager && has kube-proxy && has kubectl; }; then
  from_conda_forge conda "kubernetes-server=$kubernetes_version" "kubernetes-client=$kubernetes_version" || from_official_releases
fi
for version in "${helm_versions[@]}"; do install_helm "$version"; done
if [[ " $* " == *" lint "* ]]; then install_actionlint; fi
