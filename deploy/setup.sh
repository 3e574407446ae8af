# shellcheck shell=bash
# What the project's scripts share: Debian packages, builds under build/, and the Python
# environment. Source it; messages go to standard error.

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/opd/venv
programs=${venv%/*}/bin
PATH=$PATH:$programs
# The sources heed a macro that GCC defines under ASan, and clang 14 does not. Without it, pooled
# memory would hide overruns, and the kernels would take ten times as long to compile.
# shellcheck disable=SC2034 # for the scripts that source this
asan_flags='-O1 -g1 -D__SANITIZE_ADDRESS__'

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 1
}

# Prints the comment at the top of the calling script.
usage() {
    sed -n '2,/^$/s/^# \?//p' "$0"
}

# quietly LOG COMMAND...: shows the command's output only if it fails.
quietly() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 || {
        tail -n 50 "$log" >&2
        die "$1 failed; its whole output is in $log"
    }
}

# packages_in GROUP...: prints the packages of these groups in deploy/packages, one on each line.
packages_in() {
    local group packages
    while read -r group packages; do
        if [[ -n $group && " $* " == *" $group "* ]]; then
            tr -s ' ' '\n' <<<"$packages"
        fi
    done <"$root/deploy/packages"
}

# install_packages GROUP...: installs what the machine lacks of these groups.
install_packages() {
    local package wanted missing=() loose=() as_root=()
    mapfile -t wanted < <(packages_in "$@")

    if ! command -v apt-get >/dev/null; then
        say "No apt-get here; assuming that the equivalents of these are installed: ${wanted[*]}"
        return
    fi
    for package in "${wanted[@]}"; do
        if [[ $package == */* ]]; then
            command -v "${package#*/}" >/dev/null || loose+=("$package")
        elif [[ $(dpkg-query -W -f '<${db:Status-Status}>' "$package" 2>&1) != *'<installed>'* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]} + ${#loose[@]})) || return 0

    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]} ${loose[*]%/*}"
        as_root=(sudo)
    fi
    # One broken source among several fails the update, and need not stop the install.
    "${as_root[@]}" apt-get -qq update >&2 || true
    if ((${#missing[@]})); then
        say "Installing Debian packages${as_root:+ with sudo}: ${missing[*]}"
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get -qq install --no-install-recommends "${missing[@]}" >&2
    fi
    for package in "${loose[@]}"; do
        unpack_program "${package%/*}" "${package#*/}"
    done
}

# unpack_program PACKAGE PROGRAM: puts it in $programs. It may have a package of its own by now.
unpack_program() (
    say "Unpacking $2 in $programs"
    mkdir -p "$programs"
    cd "$programs"
    rm -f ./*.deb
    apt-get download "$2" &>"$programs.log" || quietly "$programs.log" apt-get download "$1"
    dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components=3 "./usr/bin/$2"
    rm ./*.deb
)

# configure_build NAME [CONFIGURE_FLAG...]: sets up build/NAME, to install in build/NAME/prefix.
# Sets OPD_BUILD and OPD_PREFIX to those folders.
configure_build() {
    [[ $root != *[[:space:]]* ]] || die "libtool cannot build under a path with spaces: $root"
    export OPD_BUILD=$root/build/$1 OPD_PREFIX=$root/build/$1/prefix
    local flags=(--prefix="$OPD_PREFIX" "${@:2}")
    local settings="${flags[*]} ${CC-} ${CFLAGS-}"

    # make notices changed files, but not changed flags.
    if [[ ! -f $OPD_BUILD/settings || $(<"$OPD_BUILD/settings") != "$settings" ]]; then
        say "Building in build/$1 from scratch, which takes a few minutes; see make.out there"
        rm -rf "$OPD_BUILD"
        mkdir -p "$OPD_BUILD"
        [[ -x $root/configure ]] || quietly "$OPD_BUILD/autoreconf.out" autoreconf -i "$root"
        (cd "$OPD_BUILD" && quietly "$OPD_BUILD/configure.out" ../../configure "${flags[@]}")
        echo "$settings" >"$OPD_BUILD/settings"
    else
        say "Building in build/$1"
    fi
}

# build NAME [CONFIGURE_FLAG...]: the same, and then builds and installs.
build() {
    configure_build "$@"
    quietly "$OPD_BUILD/make.out" make -C "$OPD_BUILD" -j "$(nproc)"
    quietly "$OPD_BUILD/install.out" make -C "$OPD_BUILD" install
}

# make_tarball FOLDER: leaves a release tarball, and the configured tree that made it, in FOLDER.
make_tarball() (
    say "Making a release tarball"
    mkdir -p "$1"
    cd "$1"
    [[ -x $root/configure ]] || quietly autoreconf.out autoreconf -i "$root"
    quietly configure.out "$root/configure"
    quietly dist.out make dist
)

# Builds opd, unless OPD_PREFIX already names an installation.
provide_opd() {
    if [[ -z ${OPD_PREFIX-} ]]; then
        install_packages build
        build release
    fi
}

# Makes $venv, or brings it up to date with tools/requirements.txt and tools/peers.txt.
make_venv() (
    local requirements=$root/tools/requirements.txt peers=$root/tools/peers.txt
    mkdir -p "${venv%/*}"
    exec 9>"$venv.lock"
    flock 9
    if [[ -x $venv/bin/python ]] && cat "$requirements" "$peers" | cmp -s - "$venv/requirements.txt"; then
        return
    fi
    say "Installing Python packages in $venv (PyTorch makes that several GB)"
    if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            die "python3 must be 3.11 or newer; this is $(python3 --version)"
        quietly "$venv.log" python3 -m venv --clear "$venv"
    fi
    # The downloads would not fit where /tmp is in memory, as on Debian 13.
    TMPDIR=${venv%/*} quietly "$venv.log" "$venv/bin/pip" install --requirement "$requirements"
    TMPDIR=${venv%/*} quietly "$venv.log" "$venv/bin/pip" install --no-deps --requirement "$peers"
    cat "$requirements" "$peers" >"$venv/requirements.txt"
)
