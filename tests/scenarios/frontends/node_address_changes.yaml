# A NodePort's row names template variables, so a new address changes only those.
steps:
  - name: A NodePort Service is created
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: NodePort, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: n2 gets another address
    apply:
      - kind: Node
        metadata:
          name: n2
          annotations: {k8s.ovn.org/host-cidrs: '["172.18.0.22/16", "fc00::2/64"]'}
