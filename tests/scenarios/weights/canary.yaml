# Each named Service gets its share, whatever its number of pods and whichever proxy serves it.
steps:
  - name: A quarter goes to the canary, whose port has the same number and another name
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/backends: "stable=75,canary=25"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: stable, labels: {service.kubernetes.io/service-proxy-name: other}}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: canary, labels: {service.kubernetes.io/service-proxy-name: other}}
        spec: {clusterIP: 10.96.0.12, ports: [{name: http, port: 80}]}
      - kind: EndpointSlice
        metadata: {name: stable-1, labels: {kubernetes.io/service-name: stable}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: canary-1, labels: {kubernetes.io/service-name: canary}}
        addressType: IPv4
        ports: [{name: http, port: 9090}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
          - {addresses: [10.244.2.4], nodeName: n2}
    explain: [default/web]
  - name: A share whose Service has only a terminating pod goes to the others
    apply:
      - kind: EndpointSlice
        metadata: {name: canary-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2, conditions: {ready: false, terminating: true}}
  - name: So does a share on a dead node
    dead: [n2]
    apply:
      - kind: EndpointSlice
        metadata: {name: canary-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: The node is back
    dead: []
  - name: An invalid value leaves the last valid one, even after a restart
    restart: true
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/backends: "stable=75%"}}
  - name: A share for a Service that is gone gets an Event
    delete: [Service canary]
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/backends: "stable=75,canary=25"}}
