# The internal policy is not meant for the outside clients that a host forwards to the cluster IP. So the
# routers have the Cluster set, and the host gives the Local set to those who ask for the cluster IP itself.
steps:
  - name: A NodePort Service has a pod on n1
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: NodePort
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
          internalTrafficPolicy: Local
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
