# Each family has its own rows and its own slices.
steps:
  - name: A dual-stack NodePort Service is created
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: NodePort
          clusterIPs: [10.96.0.10, "fd96::10"]
          ports: [{port: 80, nodePort: 30080}]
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
