# From the repository's root:
#   docker build -f deploy/Dockerfile -t ovn-nb-agent:0.4.0 .
# Given a folder that has the program instead, such as target/release, it compiles nothing.
ARG BASE_IMAGE=debian:13-slim
ARG BUILD_IMAGE=rust:1-slim-trixie

FROM $BUILD_IMAGE AS build
WORKDIR /src
COPY . .
RUN if [ -f ovn-nb-agent ]; then install -D -t /out/bin ovn-nb-agent; else cargo install --locked --path . --root /out; fi

# The node agent needs only three programs of Open vSwitch, so those are taken out with their libraries.
FROM $BASE_IMAGE AS ovs
RUN printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && apt-get update && apt-get install -y --no-install-recommends openvswitch-switch \
    && mkdir -p /out/bin /out/lib && cp /usr/bin/ovs-vsctl /usr/bin/ovs-ofctl /usr/bin/ovs-appctl /out/bin \
    && ldd /out/bin/* | awk '/=> \// && !/lib(c|m|ssl|crypto|z|zstd)\.so/ {print $3}' | sort -u | xargs -r cp -L -t /out/lib

# nft needs iptables' extensions to show ovnkube's rules.
FROM $BASE_IMAGE
RUN apt-get update && apt-get install -y --no-install-recommends nftables iptables iproute2 conntrack \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=ovs /out /usr/local
COPY --from=build /out/bin/ovn-nb-agent /usr/local/bin/
RUN ldconfig && ovs-vsctl --version && ovs-ofctl --version && ovn-nb-agent --version
ENTRYPOINT ["ovn-nb-agent"]
