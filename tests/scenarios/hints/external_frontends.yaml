# Hints apply to an ingress IP and a NodePort too. Under externalTrafficPolicy: Local, they apply only to pods
# and nodes.
steps:
  - name: Each pod is hinted for the other node's zone
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: b}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: a}]}}
  - name: The external policy becomes Local
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {externalTrafficPolicy: Local}
    explain: ["198.51.100.1:80"]
