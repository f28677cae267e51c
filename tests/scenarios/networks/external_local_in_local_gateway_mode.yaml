# The host cannot translate to such a network's pods. It sends a Local Service's clients to a VIP on the
# network's router, which needs a NodePort.
cluster: {interconnect: true, gateway: local}
steps:
  - name: It has a NodePort
    apply:
      - kind: Namespace
        metadata: {name: red, labels: {k8s.ovn.org/primary-user-defined-network: ""}}
      - kind: NetworkAttachmentDefinition
        metadata: {namespace: red, name: net, annotations: {k8s.ovn.org/network-id: "7"}}
        spec:
          config: '{"type":"ovn-k8s-cni-overlay","role":"primary","name":"red_net","topology":"layer3","subnets":"10.128.0.0/16/24"}'
      - kind: Service
        metadata: {namespace: red, name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          externalTrafficPolicy: Local
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata:
          namespace: red
          name: web-mirror
          labels: {k8s.ovn.org/service-name: web}
          annotations: {k8s.ovn.org/endpointslice-network: red_net}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.128.1.3], nodeName: n1}
  - name: Without one, the source cannot be kept
    apply:
      - kind: Service
        metadata: {namespace: red, name: web}
        spec: {ports: [{port: 80}]}
