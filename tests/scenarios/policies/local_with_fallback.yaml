# With OpenShift's annotation, a node without an endpoint serves a Local Service's outside clients as under Cluster.
steps:
  - name: Only n1 has a pod
    apply:
      - kind: Service
        metadata:
          name: web
          annotations: {traffic-policy.network.alpha.openshift.io/local-with-fallback: ""}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalTrafficPolicy: Local
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [198.51.100.1]
  - name: n2 gets a pod too
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
