# An idled Service's new connections ask for pods and wait, until its first pod is ready.
cluster: {nodes: 1}
steps:
  - name: It is idled, and has no pod
    apply:
      - kind: Service
        metadata:
          name: web
          annotations: {idling.alpha.openshift.io/idled-at: "2030-01-01T00:00:00Z"}
        spec:
          type: NodePort
          clusterIP: 10.96.0.10
          ports: [{port: 80, nodePort: 30080}]
    explain: [10.96.0.10]
  - name: OpenShift has scaled it up
    apply:
      - kind: Service
        metadata:
          name: web
          annotations: {idling.alpha.openshift.io/idled-at: null}
  - name: The pod is ready
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
