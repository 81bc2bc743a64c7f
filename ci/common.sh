# shellcheck shell=bash
# Shared by the commands in this folder. Sourcing it moves to the project's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2

# Commands that run at the same time need separate environments, which they name in VENV.
venv=${VENV:-.venv}

fail() {
    echo "ci: $*" >&2
    exit 2
}

is_suitable() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1
}

find_python() {
    local name
    if [ -n "${PYTHON:-}" ]; then
        is_suitable "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or later. Change it or unset it."
        echo "$PYTHON"
        return
    fi
    for name in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if is_suitable "$name"; then
            echo "$name"
            return
        fi
    done
    fail "found no Python 3.11 or later on PATH. Install one, or set PYTHON to its path."
}

installation_of() {
    "$1" -c 'import sys; print(sys.base_prefix, sys.version)'
}

# A .venv that works is kept, unless PYTHON names another interpreter or the checkout has moved.
venv_is_usable() {
    is_suitable "$venv/bin/python" && [ -x "$venv/bin/pip" ] || return 1
    [ ! -f "$venv/ci-root" ] || [ "$(cat "$venv/ci-root")" = "$(pwd -P)" ] || return 1
    [ -z "${PYTHON:-}" ] || [ "$(installation_of "$PYTHON" 2>&1)" = "$(installation_of "$venv/bin/python")" ]
}

create_venv() {
    local python
    python=$(find_python) || exit 2
    # Only a .venv that these scripts created contains ci-root. Any other belongs to the user, so never delete it.
    if [ -e "$venv" ] && [ ! -f "$venv/ci-root" ]; then
        fail "the existing $venv lacks pip or has the wrong Python. Move it away and run this again."
    fi
    # Resolve the interpreter first, because its name may point into the .venv that is about to be deleted.
    python=$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')
    echo "ci: creating $venv with $("$python" --version)" >&2
    rm -rf "$venv"
    mkdir "$venv"
    pwd -P >"$venv/ci-root"
    "$python" -m venv "$venv" ||
        fail "could not create $venv. On Debian and Ubuntu, install the package python3-venv."
}

install_with_pip() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt "$@"
}

# uv is far quicker, but it does not read pip's settings, such as a private index.
install_with_uv() {
    install_with_pip uv && "$venv/bin/uv" pip install --quiet --python "$venv" -c constraints.txt "$@"
}

# set_up EXTRA [pip|uv]: install the project with that extra into .venv, unless it is there, and activate it.
set_up() {
    local extra=$1 installer=${2:-pip} wanted
    venv_is_usable || create_venv
    wanted=$(cat pyproject.toml constraints.txt | cksum)
    if [ "$(cat "$venv/ci-$extra" 2>/dev/null)" != "$wanted" ]; then
        echo "ci: installing .[$extra] into $venv" >&2
        "install_with_$installer" -e ".[$extra]" ||
            fail "$installer could not install .[$extra]. Fix the error above and run this again."
        echo "$wanted" >"$venv/ci-$extra"
    fi
    activate
}

activate() {
    # --no-compile saves minutes, but only if Python may cache the bytecode of the modules that it imports.
    unset PYTHONDONTWRITEBYTECODE
    export VIRTUAL_ENV="$PWD/$venv" PATH="$PWD/$venv/bin:$PATH"
}

# Give vcrpy and cassetter an environment, and set $peers to its interpreter. They need one of their own, because
# cassetter and pytest-recording cannot share one.
set_up_peers() {
    local folder=$VIRTUAL_ENV/peers
    if [ ! -f "$folder/ready" ]; then
        python -m venv "$folder"
        "$folder/bin/pip" install --quiet --disable-pip-version-check -c constraints.txt vcrpy cassetter==0.17.0 openai
        touch "$folder/ready"
    fi
    # shellcheck disable=SC2034
    peers=$folder/bin/python
}

install_node_packages() {
    npm install --prefix tests/conformance/node --no-package-lock --ignore-scripts --no-audit --no-fund ||
        fail "npm could not install the packages of tests/conformance/node. Install Node.js, or fix the error above."
}

# Print pytest's arguments for each part of tests/taps, which as a whole imports nearly every framework. The tests
# of discovery search the heap most often, so each of their files is a part.
parts_of_taps() {
    find tests/taps -mindepth 2 -name 'test_*.py' | cut -d / -f 1-3 | sort -u |
        sed 's|$| --ignore-glob=tests/taps/functions/test_discovery*.py|'
    printf '%s\n' tests/taps/functions/test_discovery*.py
    echo tests/taps/test_*.py
}

# run_each_folder [PYTEST ARGUMENTS]: run the tests, and exit. Each folder gets a pytest process of its own,
# because an xdist worker imports every test's frameworks, which slows each of its forks, garbage collections
# and searches for an agent's tools.
run_each_folder() {
    local slowest=(tests/sweeps tests/trace_replay tests/conformance tests/pytest_plugin tests/runner)
    # Many tests wait for a server or a child, so one process more than there are cores keeps them all busy.
    local processes=$(($(getconf _NPROCESSORS_ONLN) + 1))
    # shellcheck disable=SC2016
    {
        printf '%s\n' "${slowest[@]}" evals/frameworks
        echo tests/test_*.py
        parts_of_taps
        find tests -mindepth 2 -name 'test_*.py' ! -path 'tests/taps/*' | cut -d / -f 1,2 | sort -u
    } | awk '!seen[$0]++' | xargs -L 1 -P "$processes" bash -c '
        output=$(pytest -q "$@" 2>&1)
        status=$?
        printf "==> pytest %s\n%s\n" "$*" "$output"
        # Status 5 means that there was nothing to run, as in a folder whose tests are all marked slow.
        [[ $status == 0 || ($status == 5 && $1 == -m) ]]' pytest "$@" || {
        echo "ci: some tests failed. Look for FAILED or ERROR above." >&2
        exit 1
    }
    exit 0
}

# run_tests [--all] [PYTEST ARGUMENTS]: replace this process with pytest from the active environment.
run_tests() {
    [ "$#" -gt 0 ] || run_each_folder -m "not slow"
    [ "$*" != --all ] || run_each_folder
    # With other arguments, evals/frameworks is left out, so that not every worker has to import the frameworks.
    local argument arguments=() tier=(-m "not slow" -o testpaths=tests)
    for argument in "$@"; do
        if [ "$argument" = --all ]; then
            tier=()
            continue
        fi
        if [[ $argument == -k* || -e ${argument%%::*} ]]; then
            tier=()
        fi
        arguments+=("$argument")
    done
    # Bash before 4.4 treats an empty array as unset.
    set +u
    exec pytest -n auto --maxprocesses 4 --dist worksteal "${tier[@]}" "${arguments[@]}"
}
