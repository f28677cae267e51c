# A failing endpoint counts as not ready, unless all fail.
steps:
  - name: Two endpoints outside the cluster
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/health-check: tcp}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [203.0.113.1]}
          - {addresses: [203.0.113.2]}
  - name: One fails
    failing: [203.0.113.1]
    explain: [default/web]
  - name: A new leader keeps the verdict until it has its own
    restart: true
  - name: An invalid value leaves the last valid check
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/health-check: "https:/"}}
  - name: Both fail, so both stay
    failing: [203.0.113.1, 203.0.113.2]
    explain: [default/web]
  - name: One is back
    failing: [203.0.113.2]
  - name: Without the annotation the verdicts go
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/health-check: null}}
