# Affinity lasts 10,800 s by default, and OVN allows at most 65,535. Templates lose it, so a NodePort has a
# row on each node.
steps:
  - name: It has the default timeout
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: NodePort
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          sessionAffinity: ClientIP
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: It asks for more than OVN allows
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          sessionAffinityConfig: {clientIP: {timeoutSeconds: 70000}}
  - name: It asks for a day, which as under ovnkube means for ever
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          sessionAffinity: ClientIP
          sessionAffinityConfig: {clientIP: {timeoutSeconds: 86400}}
