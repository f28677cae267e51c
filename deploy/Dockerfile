# From the repository's root, after `cargo build --release`:
#   docker build -f deploy/Dockerfile -t ovn-nb-agent:0.1.0 target/release
ARG BASE_IMAGE=debian:13-slim

# The node helper needs only ovs-vsctl of Open vSwitch, so that is taken out with its libraries.
FROM $BASE_IMAGE AS ovs
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update && apt-get install -y --no-install-recommends openvswitch-switch \
    && mkdir -p /out/bin /out/lib && cp /usr/bin/ovs-vsctl /out/bin \
    && ldd /usr/bin/ovs-vsctl | awk '/=> \// && !/lib(c|m|ssl|crypto|z|zstd)\.so/ {print $3}' | xargs -r cp -L -t /out/lib

FROM $BASE_IMAGE
RUN apt-get update && apt-get install -y --no-install-recommends nftables iproute2 conntrack \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=ovs /out /usr/local
COPY ovn-nb-agent /usr/local/bin/
RUN ldconfig && ovs-vsctl --version && ovn-nb-agent --version
ENTRYPOINT ["ovn-nb-agent"]
