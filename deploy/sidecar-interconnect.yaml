# Set the image and the address of NB, and then:
#   kubectl -n ovn-kubernetes patch daemonset ovnkube-node --patch-file sidecar-interconnect.yaml
# It has no probes, and waits for its settings, so that it can never hold up ovnkube's own pod.
spec:
  template:
    spec:
      containers:
        - name: ovn-nb-agent
          image: ovn-nb-agent:0.3.0
          args: [run, --role=nb, --listen=9480]
          env:
            - {name: OVN_NB_AGENT_NB, value: "unix:/var/run/ovn/ovnnb_db.sock"}
            - {name: OVN_NB_AGENT_CONFIG, value: /etc/ovn-nb-agent-config/config.yaml}
          ports: [{name: ovn-nb-agent, containerPort: 9480}]
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: ovn-nb-agent-socket, mountPath: /var/run/ovn}
            - {name: ovn-nb-agent-config, mountPath: /etc/ovn-nb-agent-config, readOnly: true}
      volumes:
        # ovn-kubernetes' chart keeps NB's socket beside Open vSwitch's.
        - {name: ovn-nb-agent-socket, hostPath: {path: /var/run/openvswitch}}
        - {name: ovn-nb-agent-config, configMap: {name: ovn-nb-agent, optional: true}}
