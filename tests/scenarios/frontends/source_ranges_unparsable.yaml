# If no source range parses, the ingress IP is closed to all, since the user asked for a restriction.
steps:
  - name: Both entries are bad
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerSourceRanges: [office, 192.0.2.0/33]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
