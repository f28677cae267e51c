name: CI

on:
  push:
  pull_request:

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    # Naming the shell turns pipefail on.
    shell: bash

env:
  # Pinned, because lint fails on any warning and each release of Clippy adds some.
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Compare the tag with the versions
        if: startsWith(github.ref, 'refs/tags/v')
        run: scripts/check-version.sh "$GITHUB_REF_NAME"
      # Several tests make network namespaces under "unshare --map-root-user", which Ubuntu forbids by default.
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # It installs the other tools itself, with sudo.
      - run: .ci/run

  # The dependencies' build scripts run here, so this job may publish nothing.
  build:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --locked --release
      - name: Pack the program
        run: |
          archive=ovn-nb-agent-$GITHUB_REF_NAME-linux-amd64.tar.gz
          mkdir dist
          tar -czf "dist/$archive" LICENSE -C target/release ovn-nb-agent
          cd dist
          sha256sum "$archive" >"$archive.sha256"
      - uses: actions/upload-artifact@v6
        with:
          name: program
          path: dist
          if-no-files-found: error

  image-and-chart:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: program
          path: dist
      # A registry takes only lower case.
      - name: Name the image
        run: |
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      # Given a folder with the program, the Dockerfile compiles nothing and needs no Rust image.
      - name: Build the image
        run: |
          mkdir program
          tar -xzf dist/*.tar.gz -C program
          docker build -f deploy/Dockerfile -t "$IMAGE:$VERSION" --build-arg BUILD_IMAGE=debian:13-slim \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" program
      - name: Pack the chart, with that image as its default
        run: |
          sed -i "s|^  repository: .*|  repository: $IMAGE|" deploy/chart/values.yaml
          helm package deploy/chart
          helm template "ovn-nb-agent-$VERSION.tgz" | grep -F "image: \"$IMAGE:$VERSION\""
      - name: Push both
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE:$VERSION"
          helm push "ovn-nb-agent-$VERSION.tgz" "oci://$IMAGE/charts"

  # This comes last, so that a release never appears without its image and chart.
  release:
    needs: image-and-chart
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: program
          path: dist
      - name: Publish the program
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          flags=(--repo "$GITHUB_REPOSITORY" --verify-tag --title "$GITHUB_REF_NAME")
          [[ $GITHUB_REF_NAME != *-* ]] || flags+=(--prerelease)
          changelog=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md
          gh release create "$GITHUB_REF_NAME" dist/* "${flags[@]}" --notes "Read the [changelog]($changelog) before you upgrade."
