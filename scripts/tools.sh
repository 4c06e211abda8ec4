# shellcheck shell=bash
# Sourced by the other scripts. Each `need_*` puts programs on PATH, installing those that are missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$root/target/tools
PATH=$PATH:/usr/sbin

apt_install() {
    local as_root=()
    [[ $EUID -eq 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >&2
}

# For programs that have the name of their Debian package.
need_debian() {
    local program
    for program; do
        command -v "$program" >/dev/null || apt_install "$program"
    done
}

# Debian keeps the server's programs off PATH, in a folder per version.
need_postgres() {
    command -v initdb >/dev/null && return
    compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || apt_install postgresql
    PATH=$(dirname "$(printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -V | tail -1)"):$PATH
}

# need_conda PROGRAM PACKAGE
need_conda() {
    PATH=$PATH:$tools/$1/bin
    command -v "$1" >/dev/null && return
    if ! command -v micromamba >/dev/null; then
        echo "$1 is missing: put it on PATH, or install micromamba to have it fetched from conda-forge" >&2
        return 1
    fi
    micromamba create --yes --quiet --root-prefix "$tools/mamba" --prefix "$tools/$1" \
        --override-channels --channel conda-forge "$2" >&2
}

# need_python NAME REQUIREMENTS: a virtual environment, rebuilt whenever the pins change.
need_python() {
    local venv=$tools/$1
    if ! cmp -s "$2" "$venv/installed.txt"; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$2" >&2
        cp "$2" "$venv/installed.txt"
    fi
    PATH=$venv/bin:$PATH
}

# need_framework NAME: the virtual environment of one agent framework, which stays off PATH.
# These are large, and uv installs them many times faster than pip.
need_framework() {
    local venv=$tools/framework-$1 pins=$root/tests/frameworks/requirements
    cmp -s "$pins/$1.txt" "$venv/installed.txt" && return
    (
        need_python uv "$pins/uv.txt"
        export UV_CACHE_DIR=$tools/uv-cache UV_PYTHON_DOWNLOADS=never
        uv venv --quiet --clear --python python3 "$venv"
        uv pip sync --quiet --strict --python "$venv" "$pins/$1.txt"
    ) >&2
    cp "$pins/$1.txt" "$venv/installed.txt"
}

# need_node FOLDER: the packages in FOLDER's lock file, linked from there since Node looks beside a script.
need_node() {
    local home=$tools/node-${1##*/}
    if ! cmp -s "$1/package-lock.json" "$home/installed.json"; then
        mkdir -p "$home"
        cp "$1/package.json" "$1/package-lock.json" "$home"
        (cd "$home" && npm ci --silent --ignore-scripts --no-audit --no-fund >&2)
        cp "$1/package-lock.json" "$home/installed.json"
    fi
    ln -sfn "$home/node_modules" "$1/node_modules"
}
