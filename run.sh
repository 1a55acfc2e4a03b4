#!/usr/bin/env bash
# Takes a corpus to a trained speech recogniser and its word and character error rates.
#
# usage: ./run.sh [RECIPE] [--stage N] [--stop-stage N] [-m] [KEY=VALUE ...]
#
# Stages:
#   0 download  fetches and unpacks the corpus                 -> data/download/
#   1 prepare   lists the utterances of train, dev and test    -> data/prepare/
#   2 features  computes the log-mel features                  -> data/features/
#   3 lang      builds the units, the lexicon and the graphs   -> data/lang/
#   4 train     trains the model, or resumes                   -> EXP_DIR/checkpoints/, tensorboard/, train.log
#   5 decode    transcribes dev and test                       -> EXP_DIR/decode/
#   6 score     counts WER and CER, with their intervals       -> EXP_DIR/results.json
# A stage that is already done is skipped. EXP_DIR is exp/RECIPE/OVERRIDES, unless you set exp_dir=FOLDER.
#
# Examples:
#   ./run.sh                                       the demo, on synthetic speech that ships with the code
#   ./run.sh an4/tdnn optim=max_change seed=2      a recipe, with Hydra overrides
#   ./run.sh an4/tdnn --stop_stage 3               only the data; stages go by number or by name
#   ./run.sh exp_dir=FOLDER --stage decode         go on with a run, which remembers its settings
#   ./run.sh an4/tdnn -m optim=adam,lamb seed=1,2  a sweep: one run for each combination
#
# Other uses:
#   ./run.sh tensorboard [FOLDER]  start TensorBoard on exp/ or FOLDER, keeping every step
#   ./run.sh test                  lint, type checks and the quick tests; other arguments go to pytest
#   ./run.sh test --all            the slow tests too; --no-lint runs only tests
#   ./run.sh benchmark             time each part beside its peer
#
# The first call installs the project into .venv; `.venv/bin/asr run --help` then lists every option and Hydra group.
# PYTHON picks the interpreter, ASR_VENV another folder for the environment, and ASR_PIP_ARGS goes to pip.
set -euo pipefail

home=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
venv=${ASR_VENV:-$home/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
# numba keeps compiled kernels beside the source, where two of its versions that run at once overwrite each other's.
[[ -z ${ASR_VENV:-} ]] || export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$venv/numba-cache}

fail() {
  echo "run.sh: $1" >&2
  exit "$2"
}

# The help is the head of this file, so it needs no Python.
show_help() {
  sed -n -e '1d' -e '/^#/!q' -e 's/^# \{0,1\}//p' "$home/run.sh"
  echo
  echo 'Recipes:'
  (cd "$home/recipes" && printf '%s\n' *.yaml */*.yaml) | sed -e 's/^/  /' -e 's/\.yaml$//'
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
    "$venv/bin/python" -m mypy & # it uses only one core, so the tests start beside it
    type_check=$!
  fi
  unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles the source again
  # The tests' tensors are small, so a process for each core is faster than threads.
  OMP_NUM_THREADS=1 "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup \
    --max-worker-restart 0 -m "$markers" ${pytest_args[@]+"${pytest_args[@]}"}
  if $lint; then
    wait "$type_check" || fail "mypy found errors; see above." 1
  fi
  exit
fi
if [[ ${1:-} == benchmark ]]; then
  shift
  set_up '[dev]'
  exec "$venv/bin/python" "$home/benchmarks/run_all.py" "$@"
fi
command=run
if [[ ${1:-} == tensorboard ]]; then
  command=tensorboard
  shift
else
  for argument in "$@"; do
    if [[ $argument == -h || $argument == --help ]]; then
      show_help
      exit
    fi
  done
fi
set_up ''
# By default, glibc gives a step's memory back to the system, and the next step waits for the pages anew. With these
# values, it keeps up to 1 GiB of free blocks that are each under 32 MiB.
export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-1073741824}
export MALLOC_MMAP_THRESHOLD_=${MALLOC_MMAP_THRESHOLD_:-33554432}
# -P: a folder named asr in the working folder must not hide the package.
exec "$venv/bin/python" -P -m asr "$command" "$@"
