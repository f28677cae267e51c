# A Service of a user-defined network is on that network's switches and routers, with the endpoints of its
# mirrored slices.
cluster: {interconnect: true}
steps:
  - name: The network is created
    apply:
      - kind: Namespace
        metadata: {name: red, labels: {k8s.ovn.org/primary-user-defined-network: ""}}
      - kind: NetworkAttachmentDefinition
        metadata: {namespace: red, name: net, annotations: {k8s.ovn.org/network-id: "7"}}
        spec:
          config: '{"type":"ovn-k8s-cni-overlay","role":"primary","name":"red_net","topology":"layer3","subnets":"10.128.0.0/16/24"}'
  - name: A NodePort Service is created
    apply:
      - kind: Service
        metadata: {namespace: red, name: web}
        spec: {type: NodePort, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
      - kind: EndpointSlice
        metadata: {namespace: red, name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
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
    explain: [red/web]
