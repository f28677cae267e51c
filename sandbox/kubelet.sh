# shellcheck shell=bash
# A real kubelet and containerd on node 1, for the chart's pods. They all use the host's network.

command_of_containerd() { echo containerd --config /run/containerd.toml; }
command_of_kubelet() { echo kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --hostname-override n1 --node-ip 192.0.2.11; }
command_of_scheduler() { echo kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0; }

# The kubelet would set these for the whole machine, so it is shown copies that it is content with.
hide_kernel_settings() {
  local setting
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"/run/${setting//\//.}"
    mount --bind "/run/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
}

start_kubelet() {
  hide_kernel_settings
  mkdir -p /var/lib/{containerd,kubelet}
  mount -t tmpfs tmpfs /var/lib/containerd
  mount -t tmpfs tmpfs /var/lib/kubelet
  mount --make-rshared /
  # Where ovn-kubernetes' chart keeps it.
  ln /run/ovn/ovnnb_db.sock /run/openvswitch/
  cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/ovn-nb-agent-pause:latest"
restrict_oom_score_adj = true
disable_apparmor = true
END
  cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
END
  start containerd
  wait_for "containerd" ctr version
  ctr -n k8s.io images import /opt/bin/images.tar
  start kubelet
  start scheduler
}
