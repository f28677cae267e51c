# A Service with a slice that cannot be read is frozen. It keeps its rows and rules, but for the ports that it
# gives up.
steps:
  - name: A NodePort Service is served
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: NodePort, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: Its slice gets an address that is none
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.300], nodeName: n1}
    explain: [default/web]
  - name: The agents restart
    restart: true
  - name: It gives up its NodePort
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: ClusterIP, ports: [{port: 80}]}
  - name: The slice is mended
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
