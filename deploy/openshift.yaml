# The chart's values for OpenShift. Install it in the namespace openshift-ovn-kubernetes; see docs/openshift.md.

node:
  nbSocketFolder: /var/run/ovn-ic
  nb: unix:/var/run/ovn/ovnnb_db.sock
  # A DPU host has no Open vSwitch.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: network.operator.openshift.io/dpu-host, operator: DoesNotExist}]

cluster:
  tolerations:
    - {key: node-role.kubernetes.io/master, effect: NoSchedule}
    - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}

# OpenShift cannot turn ovnkube's egress services off, and a hand-over hides a Service from them.
egress:
  enabled: true
config:
  egressBesideOvnkube: true

metallb:
  frrK8sNamespace: openshift-frr-k8s
