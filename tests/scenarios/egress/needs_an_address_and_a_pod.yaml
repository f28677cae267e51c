# A host is elected once there is an ingress IP that is no proxy's, and a pod, ready or not.
settings: {services: labelled, egress: true}
steps:
  - name: Its only address has ipMode Proxy
    apply:
      - kind: Service
        metadata: {name: web, annotations: {k8s.ovn.org/egress-service: "{}"}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1, ipMode: Proxy}]}}
      - kind: Pod
        metadata: {name: web-a}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2, conditions: {ready: false}}
    explain: [default/web]
  - name: The address becomes a VIP
    apply:
      - kind: Service
        metadata: {name: web}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
  - name: Its only pod goes
    delete: ["Pod web-a", "EndpointSlice web-1"]
