# shellcheck shell=bash
# Builds single-layer images as docker-save tarballs, with no engine.

# pack_image NAME ROOTFS ENTRYPOINT_JSON: write $STATE/images/NAME.tar, tagged localhost/NAME:test.
pack_image() {
    local work=$STATE/images/$1.d digest
    mkdir -p "$work"
    tar -C "$2" --owner=0 --group=0 -cf "$work/layer.tar" .
    digest=$(sha256sum "$work/layer.tar" | cut -d' ' -f1)
    cat >"$work/config.json" <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Entrypoint": $3},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
JSON
    echo "[{\"Config\":\"config.json\",\"RepoTags\":[\"localhost/$1:test\"],\"Layers\":[\"layer.tar\"]}]" \
        >"$work/manifest.json"
    tar -C "$work" -cf "$STATE/images/$1.tar" manifest.json config.json layer.tar
    rm -r "$work"
}

# add_binary ROOTFS FILE: copy FILE to /bin, with the shared libraries it needs.
add_binary() {
    local lib
    install -D "$2" "$1/bin/${2##*/}"
    while read -r lib; do install -D "$lib" "$1$lib"; done < <(ldd "$2" 2>/dev/null | grep -o '/[^ ]*')
}

build_images() {
    local fs=$STATE/images/rootfs applet
    add_binary "$fs" "$(command -v busybox)"
    pack_image pause "$fs" '["/bin/busybox", "sleep", "2147483647"]'
    for applet in $(busybox --list); do [[ -e $fs/bin/$applet ]] || ln -s busybox "$fs/bin/$applet"; done
    install -d -m 1777 "$fs/tmp"
    pack_image busybox "$fs" null
    rm -r "$fs"
    add_binary "$fs" "$TOOLS/bin/coredns"
    pack_image coredns "$fs" '["/bin/coredns"]'
    rm -r "$fs"
}
