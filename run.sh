#!/usr/bin/env bash
# ./run.sh             set up .venv and run the demo
# ./run.sh ARGS...     set up .venv and run `asr run ARGS...`
# ./run.sh test        add the development tools, then run lint, type checks and the quick tests of every feature
# ./run.sh test --all  also run the slow tests; --no-lint runs only tests, and other arguments go to pytest
# ./run.sh benchmark   add the development tools, then run every benchmark beside its peer
#
# PYTHON picks the interpreter and ASR_VENV another folder for the environment.
# ASR_PIP_ARGS goes to pip, such as "torch==2.11.0 torchaudio==2.11.0".
set -euo pipefail

home=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=${ASR_VENV:-$home/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv

fail() {
  echo "run.sh: $1" >&2
  exit "$2"
}

find_python() {
  local candidates=(python3 python python3.14 python3.13 python3.12 python3.11) candidate
  [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail "Python 3.11 or later is needed. Install it, or name it with PYTHON=/path/to/python." 2
}

# A stamp for each set of extras records what was installed, so a second call installs nothing.
set_up() {
  local extras=$1 wanted python pip_args
  wanted="$(cksum <"$home/pyproject.toml") $home ${ASR_PIP_ARGS:-}"
  if [[ -x $venv/bin/python && $(cat "$venv/installed$extras" 2>/dev/null) == "$wanted" ]]; then
    return
  fi
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    if [[ ! -e $venv/made-by-run-sh && -n $(ls -A "$venv" 2>/dev/null) ]]; then
      fail "$venv has no working pip, and run.sh did not make it. Move it away, or set ASR_VENV." 2
    fi
    python=$(find_python)
    echo "run.sh: making $venv" >&2
    rm -rf "$venv"
    mkdir -p "$venv"
    touch "$venv/made-by-run-sh"
    "$python" -m venv "$venv" >&2 || fail "venv failed. On Debian and Ubuntu, install python3-venv." 1
  fi
  echo "run.sh: installing; torch is several GB, so the first time takes a few minutes" >&2
  read -r -a pip_args <<<"${ASR_PIP_ARGS:-}"
  (cd "$home" && "$venv/bin/python" -m pip install --editable ".$extras" ${pip_args[@]+"${pip_args[@]}"}) >&2 ||
    fail "pip failed; see above. The same command tries again." 1
  echo "$wanted" | tee "$venv/installed" >"$venv/installed$extras"
}

if [[ ${1:-} == test ]]; then
  shift
  markers='not slow'
  lint=true
  pytest_args=()
  for argument in "$@"; do
    case $argument in
      --all) markers='' ;;
      --no-lint) lint=false ;;
      *) pytest_args+=("$argument") ;;
    esac
  done
  set_up '[dev]'
  cd "$home"
  if $lint; then
    "$venv/bin/python" -m ruff check .
    "$venv/bin/python" -m ruff format --check .
    "$venv/bin/python" -m mypy
  fi
  # The tests' tensors are small, so a process for each core is faster than threads.
  OMP_NUM_THREADS=1 exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup \
    -m "$markers" ${pytest_args[@]+"${pytest_args[@]}"}
fi
if [[ ${1:-} == benchmark ]]; then
  shift
  set_up '[dev]'
  exec "$venv/bin/python" "$home/benchmarks/run_all.py" "$@"
fi
set_up ''
# -P: a folder named asr in the working folder must not hide the package.
exec "$venv/bin/python" -P -m asr run "$@"
