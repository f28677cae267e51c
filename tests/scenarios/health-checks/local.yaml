# Under Local, a node whose endpoints all fail draws no traffic.
steps:
  - name: A pod on each node
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/health-check: "http:/healthz"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 31000}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: The pod on n1 fails
    failing: [10.244.1.3]
