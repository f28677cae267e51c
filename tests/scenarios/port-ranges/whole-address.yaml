# A whole address needs no ACL.
cluster: {gateway: local}
steps:
  - name: Cozystack's spelling, under Local
    apply:
      - kind: Service
        metadata: {name: vm, annotations: {networking.cozystack.io/wholeIP: "true"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 65535}], type: LoadBalancer, externalTrafficPolicy: Local}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: vm-1, labels: {kubernetes.io/service-name: vm}}
        addressType: IPv4
        ports: [{port: 65535}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
