# Set the image and the address of NB, and then:
#   kubectl -n ovn-kubernetes patch deployment ovnkube-master --patch-file sidecar-central.yaml
# Nothing here can hold up ovnkube's own pod: there are no probes, the volumes are optional, and the
# agent waits for what is missing.
spec:
  template:
    spec:
      containers:
        - name: ovn-nb-agent
          image: ovn-nb-agent:0.4.0
          args: [run, --role=nb, --listen=9480]
          env:
            # Every member of NB. For ssl:, mount the certificates and add -p, -c and -C.
            - {name: OVN_NB_AGENT_NB, value: "tcp:192.0.2.10:6641"}
            - {name: OVN_NB_AGENT_CONFIG, value: /etc/ovn-nb-agent-config/config.yaml}
            # The chart's key, so that dead nodes' endpoints leave NB.
            - {name: OVN_NB_AGENT_CLUSTER_KEY_FILE, value: /etc/ovn-nb-agent/key}
          ports: [{name: ovn-nb-agent, containerPort: 9480}]
          volumeMounts:
            - {name: ovn-nb-agent-config, mountPath: /etc/ovn-nb-agent-config, readOnly: true}
            - {name: ovn-nb-agent-key, mountPath: /etc/ovn-nb-agent, readOnly: true}
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
      volumes:
        - {name: ovn-nb-agent-config, configMap: {name: ovn-nb-agent, optional: true}}
        - {name: ovn-nb-agent-key, secret: {secretName: ovn-nb-agent-cluster-key, optional: true}}
