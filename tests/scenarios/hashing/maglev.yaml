# Every node has the same 509 slots, and hashes the same fields.
cluster: {gateway: local}
steps:
  - name: Three backends
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.cilium.io/lb-algorithm: maglev}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.1.4], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
    explain: [10.96.0.10]
  - name: With affinity the client's address is hashed, and nothing is remembered
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], sessionAffinity: ClientIP}
  - name: One backend needs no slots
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
