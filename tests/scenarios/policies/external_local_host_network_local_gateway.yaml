# A router would have to masquerade what it sends to its own node, so the host serves a host-network endpoint
# itself.
cluster: {gateway: local}
steps:
  - name: The endpoint is n1 itself
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalTrafficPolicy: Local
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [172.18.0.1], nodeName: n1}
  - name: A pod on n1 joins it
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [172.18.0.1], nodeName: n1}
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
