# Weights divide the backends that the other rules have chosen.
cluster: {gateway: local}
steps:
  - name: The canary keeps its share in the zone where it has no pod
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/backends: "stable=2,canary=1"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: stable, labels: {service.kubernetes.io/service-proxy-name: other}}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: canary, labels: {service.kubernetes.io/service-proxy-name: other}}
        spec: {clusterIP: 10.96.0.12, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: stable-1, labels: {kubernetes.io/service-name: stable}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}]}}
      - kind: EndpointSlice
        metadata: {name: canary-1, labels: {kubernetes.io/service-name: canary}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.4], nodeName: n2, hints: {forZones: [{name: b}]}}
    explain: [default/web]
  - name: Under Local each node divides among the Services that it has
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], type: LoadBalancer, externalTrafficPolicy: Local}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
  - name: With affinity the host picks, and a backend has one id for all its slots
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], externalTrafficPolicy: Cluster, sessionAffinity: ClientIP}
