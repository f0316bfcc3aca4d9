#!/usr/bin/env bash
# Installs the programs that the container tests start. They run their own engines and registry, in temporary folders.
set -euo pipefail

if [ "$(id -u)" != 0 ]; then
  echo "The container tests start engines and make a base image, which needs root." >&2
  exit 1
fi

missing=()
for need in podman:podman runc:runc dockerd:docker.io docker-compose:docker-compose docker-registry:docker-registry \
  htpasswd:apache2-utils debootstrap:debootstrap ip:iproute2 iptables:iptables; do
  command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
done

if [ ${#missing[@]} -gt 0 ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
fi
