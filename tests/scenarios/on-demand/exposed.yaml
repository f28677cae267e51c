# Each address and NodePort has a trap. A packet for any of them warms the whole Service.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A LoadBalancer is cold
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}], type: LoadBalancer, externalIPs: [203.0.113.1]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
  - name: It gives up an address and changes its NodePort
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30081}], externalIPs: null}
  - name: A packet for its NodePort warms it
    miss: ["30081"]
