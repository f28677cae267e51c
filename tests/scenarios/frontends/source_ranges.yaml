# Source ranges guard only the ingress IP. Entries are trimmed, and one that does not parse is ignored.
steps:
  - name: It has a good entry and a bad one
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          loadBalancerSourceRanges: [" 128.0.0.0/2 ", office]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
  - name: The ranges are removed
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {loadBalancerSourceRanges: null}
