# shellcheck shell=bash
# What openstack-lab and peer-cyborg share. They set HERE and DIR.

say() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }
die() { echo "${0##*/}: $*" >&2; exit 1; }
logged() { "$@" >>"$DIR/log/setup.log" 2>&1 || die "$* failed; see $DIR/log/setup.log"; }
answers() { curl --noproxy '*' --silent --fail --max-time 5 "$1"; }
labctl() { "$DIR/venv/bin/python" "$HERE/labctl.py" "$@"; }

# make_venv VENV REQUIREMENTS: does nothing if neither the list nor the pins have changed.
make_venv() {
    local venv=$1 requirements=$HERE/$2 wanted
    wanted=$(cat "$requirements" "$HERE/constraints.txt" | sha256sum)
    [[ $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]] || return 0
    say "installing $2"
    mkdir -p "$DIR/log"
    logged "${LAB_PYTHON:-python3}" -m venv "$venv"
    logged "$venv/bin/pip" install --no-compile -c "$HERE/constraints.txt" -r "$requirements"
    echo "$wanted" >"$venv/installed"
}

install_lab() { make_venv "$DIR/venv" requirements.txt; }
install_peer() { make_venv "$DIR/cyborg/venv" requirements-cyborg.txt; }

# start NAME COMMAND...: run a daemon in its own process group.
start() {
    local name=$1; shift
    setsid "$@" </dev/null >>"$DIR/log/$name.log" 2>&1 &
    echo $! >"$DIR/run/$name.pid"
}

# The command line is checked so that a recycled pid is never taken for ours.
alive() { grep -qsaF "$DIR/" "/proc/$(cat "$1")/cmdline"; }

# stop [PREFIX]: kill the daemons whose names start so. Nova's graceful shutdown takes minutes.
stop() {
    local file
    for file in "$DIR/run/${1:-}"*.pid; do
        [[ -e $file ]] || continue
        if alive "$file"; then kill -KILL -- "-$(cat "$file")" 2>/dev/null || true; fi
        rm "$file"
    done
}

# await WHAT COMMAND...: retry until it succeeds; give up if a daemon has died.
await() {
    local what=$1 deadline=$((SECONDS + 240)) file; shift
    until "$@" >/dev/null 2>&1; do
        for file in "$DIR"/run/*.pid; do
            alive "$file" || die "$(basename "$file" .pid) exited; see $DIR/log"
        done
        ((SECONDS < deadline)) || die "timed out waiting for $what; see $DIR/log"
        sleep 1
    done
}

# credentials SECTION USER: a keystoneauth section for a service user.
credentials() {
    cat <<INI
[$1]
auth_type = password
auth_url = $OS_AUTH_URL
username = $2
password = $LAB_SERVICE_PASSWORD
user_domain_id = default
project_name = $LAB_SERVICE_PROJECT
project_domain_id = default
region_name = $OS_REGION_NAME
INI
}
