#!/bin/bash
# usage: [KEEP_LOGS=DIR] down.sh STATE_DIR
# Stops what up.sh started and deletes the state directory.
set -euo pipefail
STATE=$(realpath -m "${1:?usage: down.sh STATE_DIR}")
# shellcheck source=lib/common.sh
. "$(dirname "$0")/lib/common.sh"
[[ -e $STATE ]] || exit 0
[[ -e $STATE/.k8s-lab ]] || die "$STATE was not made by up.sh"

# Killing PID 1 of the lab ends everything in it, and with that its mounts and networks.
if pid=$(live_pid router); then kill -KILL "$pid"; fi

# Only cgroups outlive the namespaces. A frozen process cannot die, so thaw them too.
remove_cgroup() {
    [[ -d $1 ]] || return 0
    find "$1" -name freezer.state -exec sh -c 'for f; do echo THAWED >"$f"; done' sh {} +
    find "$1" -depth -type d -exec rmdir {} +
}
while read -r dir; do wait_for 60 remove_cgroup "$dir"; done < <(grep /freezer/ "$STATE/cgroups"; cat "$STATE/cgroups")

if [[ ${KEEP_LOGS:-} ]]; then mkdir -p "$KEEP_LOGS" && cp -r "$STATE/logs/." "$KEEP_LOGS"; fi
rm -rf --one-file-system "$STATE"
