# A family with no range is closed, since the user asked for a restriction.
steps:
  - name: A dual-stack Service has only an IPv4 range
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIPs: [10.96.0.10, "fd96::10"]
          ports: [{port: 80}]
          loadBalancerSourceRanges: [128.0.0.0/1]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}, {ip: "2001:db8:f::1"}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv6
        ports: [{port: 8080}]
        endpoints:
          - {addresses: ["fd00:1::3"], nodeName: n1}
  - name: IPv6 is opened
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {loadBalancerSourceRanges: [128.0.0.0/1, "::/0"]}
