# OVN's affinity flows do not name the port. So the routers have no affinity for a Cluster Service that shares
# its address and pods with a Local one.
steps:
  - name: The Cluster Service is alone
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalIPs: [203.0.113.1]
          selector: {app: web}
          sessionAffinity: ClientIP
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: The Local one comes
    apply:
      - kind: Service
        metadata: {name: mail}
        spec:
          clusterIP: 10.96.0.11
          ports: [{port: 25}]
          externalIPs: [203.0.113.1]
          selector: {app: web}
          externalTrafficPolicy: Local
          sessionAffinity: ClientIP
      - kind: EndpointSlice
        metadata: {name: mail-1, labels: {kubernetes.io/service-name: mail}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
