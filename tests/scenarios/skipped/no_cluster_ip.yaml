# A headless Service and an ExternalName need no load balancer.
steps:
  - name: Both are created
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: "None", ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: Service
        metadata: {name: alias}
        spec: {type: ExternalName, ports: [{port: 80}], externalName: example.com}
    explain: [default/web]
