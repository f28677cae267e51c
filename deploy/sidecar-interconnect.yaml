# Set the image and the address of NB, and then:
#   kubectl -n ovn-kubernetes patch daemonset ovnkube-node --patch-file sidecar-interconnect.yaml
# It has no readiness probe, so that it can never hold up ovnkube's own pod.
spec:
  template:
    spec:
      containers:
        - name: ovn-nb-agent
          image: ovn-nb-agent:0.3.0
          args: [run, --role=nb, --services=labelled, --listen=9480]
          env:
            - {name: OVN_NB_AGENT_NB, value: "unix:/var/run/ovn/ovnnb_db.sock"}
            # This, and all other flags under "What to serve" in --help, must be as in the chart.
            - {name: OVN_NB_AGENT_EGRESS, value: "false"}
          livenessProbe: {httpGet: {path: /healthz, port: 9480}, timeoutSeconds: 10, failureThreshold: 18}
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts: [{name: ovn-nb-agent-socket, mountPath: /var/run/ovn}]
      # ovn-kubernetes' chart keeps NB's socket beside Open vSwitch's.
      volumes: [{name: ovn-nb-agent-socket, hostPath: {path: /var/run/openvswitch}}]
