# Each network has address sets of its own, so its switches have only its own traps.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A namespace gets a network
    apply:
      - kind: Namespace
        metadata: {name: red, labels: {k8s.ovn.org/primary-user-defined-network: ""}}
      - kind: NetworkAttachmentDefinition
        metadata: {namespace: red, name: net, annotations: {k8s.ovn.org/network-id: "7"}}
        spec:
          config: '{"type":"ovn-k8s-cni-overlay","role":"primary","name":"red_net","topology":"layer3","subnets":"10.128.0.0/16/24"}'
  - name: A Service there is cold
    apply:
      - kind: Service
        metadata: {name: web, namespace: red}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: A packet warms it
    miss: [10.96.0.10]
