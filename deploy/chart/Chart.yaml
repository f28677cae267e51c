apiVersion: v2
name: ovn-nb-agent
description: Services, egress services and LoadBalancer IPs for ovn-kubernetes
version: 0.4.0
appVersion: 0.4.0
