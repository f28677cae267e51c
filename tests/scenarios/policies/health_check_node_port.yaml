# The health port counts the node's ready endpoints, and a dual-stack pod is one.
steps:
  - name: n1 has a dual-stack pod
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIPs: [10.96.0.10, "fd96::10"]
          ports: [{port: 80}]
          healthCheckNodePort: 32000
          externalTrafficPolicy: Local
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
  - name: The pod is terminating
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - addresses: [10.244.1.3]
            nodeName: n1
            conditions: {ready: false, serving: true, terminating: true}
      - kind: EndpointSlice
        metadata: {name: web-2}
        endpoints:
          - addresses: ["fd00:1::3"]
            nodeName: n1
            conditions: {ready: false, serving: true, terminating: true}
