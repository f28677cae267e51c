# The traps of a deleted Service go, since its addresses may be another's next.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A Service is cold
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}], type: NodePort, externalIPs: [203.0.113.1]}
  - name: It is deleted
    delete: [Service web]
