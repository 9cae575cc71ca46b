# Shared by the scripts in this folder.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/pombal

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# cached FOLDER FILL: calls `FILL FOLDER` on an empty folder, unless an earlier call got to its end.
cached() {
    local folder=$1 fill=$2
    [[ -e $folder/.complete ]] && return
    mkdir -p "$cache"
    (
        # Several checkouts share the cache.
        flock 9
        [[ -e $folder/.complete ]] && exit
        rm -rf "$folder"
        mkdir "$folder"
        "$fill" "$folder" >&2
        touch "$folder/.complete"
    ) 9>"$folder.lock"
}
