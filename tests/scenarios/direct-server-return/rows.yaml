# With direct server return, each node's router serves the ingress IP from its own pods. The NodePort stays as it was.
steps:
  - name: Only n1 has a pod
    apply:
      - kind: Service
        metadata:
          name: web
          annotations: {service.cilium.io/forwarding-mode: dsr}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [198.51.100.1]
  - name: An endpoint is on no node, so the Service falls back
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [203.0.113.7]}
