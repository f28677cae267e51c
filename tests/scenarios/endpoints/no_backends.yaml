# With no backend, a connection is rejected at once, in OVN and on the host.
steps:
  - name: A LoadBalancer has no slice
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
    explain: [default/web]
  - name: It gets a pod
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
