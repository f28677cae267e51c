# shellcheck shell=bash
# A cluster for Kubernetes' own e2e suite: a kubelet and containerd in each node's container, whose pods get their
# network from ovnkube, and all of Kubernetes' controllers.

# The suite takes the usual range of NodePorts for granted. An admission policy gives its Services to the agent.
e2e_api_server_flags() { # USUAL_FLAG...
  printf '%s\n' "$@" | grep -v -e ^--disable-admission -e ^--service-node-port-range
  printf '%s\n' --allow-privileged --feature-gates=MutatingAdmissionPolicy=true \
    --runtime-config=admissionregistration.k8s.io/v1beta1=true
}

run_e2e_control_plane() {
  local n
  # The suite asks NodePorts at the nodes' external addresses.
  for n in $SANDBOX_NODES; do
    kubectl patch node "n$n" --subresource status --type json \
      -p "[{op: add, path: /status/addresses/-, value: {type: ExternalIP, address: 192.0.2.1$n}}]"
  done
  start scheduler
  exec kube-controller-manager "--kubeconfig=$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --root-ca-file=/shared/api.crt --service-account-private-key-file=/shared/api.key
}

command_of_dns() { echo coredns -conf /run/Corefile; }
command_of_web_server() { echo /opt/bin/image/agnhost netexec --http-port 80; }

# The suite runs on the router. So does the cluster's DNS, which thus depends on neither proxy.
prepare_router_for_e2e() {
  # Some specs start only once they have fetched google.com. No question may leave the sandbox, so the router answers.
  echo "127.0.0.1 google.com" >>/etc/hosts
  echo "nameserver 192.0.2.1" >/etc/resolv.conf
  start web_server
  cat >/run/Corefile <<END
. {
  bind 192.0.2.1
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG
  }
}
END
  start dns
}

# The CNI plugin: ovnkube's, and then what the userspace datapath needs of a port.
plug_container() {
  ovn-k8s-cni-overlay
  [[ $CNI_COMMAND == ADD ]] || return 0
  without_offloads eth0 nsenter "--net=$CNI_NETNS"
  leave_to_ovs "${CNI_CONTAINERID:0:15}"
}

start_e2e_kubelet() {
  unshare --cgroup /sandbox/start.sh start_nested_kubelet
}

# In a new cgroup namespace, the container's own cgroups are the roots, and the pods get theirs beneath them.
mount_own_cgroups() {
  local type target options
  findmnt -rn -t cgroup,cgroup2 -o FSTYPE,TARGET,FS-OPTIONS >/run/cgroups
  while read -r type target options; do
    umount --lazy "$target"
    mount -t "$type" -o "rw,${options#r[ow],}" "$type" "$target"
  done </run/cgroups
}

# A kubelet reads the kernel's log and sets some sysctls. Those are the whole machine's, so it gets stand-ins.
keep_kubelet_from_machine() {
  local name stand_in
  ln -sf null /dev/kmsg
  for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    stand_in=$(mktemp)
    cat "/proc/sys/$name" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/$name"
  done
}

start_nested_kubelet() {
  local folder image
  mount_own_cgroups
  for folder in /var/lib/{containerd,kubelet}; do mkdir -p "$folder" && mount -t tmpfs tmpfs "$folder"; done
  mount --make-rshared /
  keep_kubelet_from_machine
  printf '#!/bin/sh\nexec /sandbox/start.sh plug_container\n' | install /dev/stdin /usr/lib/cni/ovn-k8s-cni-overlay
  # This containerd does not know version 1.1 of CNI.
  sed 's/"1.1.0"/"1.0.0"/' /run/cni/*.conf | install -D /dev/stdin /run/cni-1.0/ovn.conf
  # Docker allows a container neither pivot_root nor a keyring, nor to lower an OOM score.
  cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/ovn-nb-agent-agnhost:latest"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/run/cni-1.0"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {NoPivotRoot = true, NoNewKeyring = true}
END
  configure_kubelet
  cat >>/run/kubelet.yaml <<END
failSwapOn: false
imageGCHighThresholdPercent: 100
clusterDNS: [192.0.2.1]
clusterDomain: cluster.local
resolvConf: ""
END
  start containerd
  wait_for "containerd" ctr version
  ctr -n k8s.io images import /opt/bin/images.tar
  for image in $(e2e.test --list-images | grep -e /agnhost: -e /pause:); do
    ctr -n k8s.io images tag docker.io/library/ovn-nb-agent-agnhost:latest "$image"
  done
  start kubelet
}
