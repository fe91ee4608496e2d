#!/usr/bin/env bash
# usage: image.sh BINARY OUTPUT
# Packs the static causeway binary, and this machine's nft, with no container engine. An OUTPUT that ends in .tar
# becomes the image localhost/causeway:dev; any other becomes a folder with the image's files.
set -euo pipefail
binary=${1:?the causeway binary} output=${2:?an output path}
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

if readelf --program-headers "$binary" | grep -q INTERP; then
    echo "$binary is not static, so it could not run on a node as the CNI plugin; use make image" >&2
    exit 1
fi
install -D --strip "$binary" "$root/bin/causeway"
nft=$(command -v nft)
install "$nft" "$root/bin/"
ldd "$nft" | grep -o '/[^ ]*' | while read -r library; do install -D "$library" "$root$library"; done
install -D -m 644 "$(dirname "$0")/../LICENSE" "$root/usr/share/doc/causeway/LICENSE"
install -d "$root/etc"
printf 'tcp 6 TCP\nudp 17 UDP\n' >"$root/etc/protocols"
printf 'hosts: files dns\nprotocols: files\n' >"$root/etc/nsswitch.conf"
chmod -R a+rX "$root"

if [[ $output != *.tar ]]; then
    cp -a "$root" "$output"
    exit
fi
pack() { tar --sort=name --owner=0 --group=0 --numeric-owner --mtime=@0 --create "$@"; }
pack --file "$work/layer.tar" -C "$root" .
cat >"$work/config.json" <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Entrypoint": ["/bin/causeway"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)"]}}
JSON
echo '[{"Config": "config.json", "RepoTags": ["localhost/causeway:dev"], "Layers": ["layer.tar"]}]' >"$work/manifest.json"
pack --file "$output" -C "$work" manifest.json config.json layer.tar
echo "Wrote localhost/causeway:dev to $output"
