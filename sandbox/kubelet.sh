# shellcheck shell=bash
# A real kubelet and containerd in each guest, for the chart's pods. They all use the host's network.

command_of_containerd() { echo containerd --config /run/containerd.toml; }
command_of_kubelet() {
  echo kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --hostname-override "n$NODE" --node-ip "192.0.2.1$NODE,2001:db8::1$NODE"
  # A cloud's kubelet leaves the Node's addresses as they are.
  [[ $SANDBOX_E2E == off ]] || echo --cloud-provider=external
}
command_of_scheduler() { echo kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0; }

start_kubelet() {
  local folder
  modprobe overlay
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  for folder in /var/lib/{containerd,kubelet,ovn-nb-agent} /dev/shm; do mkdir -p "$folder" && mount -t tmpfs tmpfs "$folder"; done
  mount --make-rshared /
  # Where ovn-kubernetes' chart keeps it.
  ln /run/ovn/ovnnb_db.sock /run/openvswitch/
  # The API server has no EndpointSlice here, so ovnkube cannot serve its cluster IP.
  nft -f - <<END
add table ip api
add chain ip api destination { type nat hook output priority -150; }
add rule ip api destination ip daddr 10.96.0.1 tcp dport 443 dnat to 198.18.0.5:6443
add chain ip api source { type nat hook postrouting priority 50; }
add rule ip api source ip daddr 198.18.0.5 masquerade
END
  cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/ovn-nb-agent-pause:latest"
END
  configure_kubelet
  start containerd
  wait_for "containerd" ctr version
  ctr -n k8s.io images import /opt/bin/images.tar
  start kubelet
}

configure_kubelet() {
  cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
END
}
