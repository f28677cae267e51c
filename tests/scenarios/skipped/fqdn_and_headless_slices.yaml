# A slice of type FQDN, or one labelled headless, gives no backends.
steps:
  - name: Only the first slice counts
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: FQDN
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [db.example.com]}
      - kind: EndpointSlice
        metadata:
          name: web-3
          labels: {kubernetes.io/service-name: web, service.kubernetes.io/headless: ""}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
