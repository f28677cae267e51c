# Set the image and the address of NB, and then:
#   kubectl -n ovn-kubernetes patch deployment ovnkube-master --patch-file sidecar-central.yaml
# It has no readiness probe, so that it can never hold up ovnkube's own pod.
spec:
  template:
    spec:
      containers:
        - name: ovn-nb-agent
          image: ovn-nb-agent:0.2.0
          args: [run, --role=nb, --services=labelled, --listen=9480]
          env:
            # Every member of NB. For ssl:, mount the certificates and add -p, -c and -C.
            - {name: OVN_NB_AGENT_NB, value: "tcp:192.0.2.10:6641"}
            # This, and all other flags under "What to serve" in --help, must be as in the chart.
            - {name: OVN_NB_AGENT_EGRESS, value: "false"}
            # The chart's key, so that dead nodes' endpoints leave NB.
            - {name: OVN_NB_AGENT_CLUSTER_KEY_FILE, value: /etc/ovn-nb-agent/key}
          volumeMounts: [{name: ovn-nb-agent-key, mountPath: /etc/ovn-nb-agent, readOnly: true}]
          livenessProbe: {httpGet: {path: /healthz, port: 9480}, timeoutSeconds: 10, failureThreshold: 18}
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      volumes: [{name: ovn-nb-agent-key, secret: {secretName: ovn-nb-agent-cluster-key}}]
