# Hosts masquerade outside clients and send them to the cluster IP.
cluster: {gateway: local}
steps:
  - name: It has an ingress IP, an external IP and a NodePort
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          externalIPs: [203.0.113.1]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
