"""Completes the command line of `asr run` in bash, zsh and fish.

Hydra's own completion knows neither recipes nor the keys that only a class has. Torch is imported only to complete a
key within a section.
"""

import os
import shlex
import sys
from collections.abc import Collection
from contextlib import suppress

from asr.config_files import EXPERIMENT, ConfigFiles
from asr.errors import UserError

SHELLS = ("bash", "zsh", "fish")

_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_RECIPE_FLAGS = ("--config-name", "-cn")
# These are the keys at the top of the settings, and the sections that have no group. Tests hold them to the classes.
_PLAIN_KEYS = ("backend=", "cache_dir=", "device=", "exp_dir=", "seed=", "lang.", "lm.", "log.", "train.")
_HYDRA_KEYS = ("hydra.run.dir=", "hydra.sweep.dir=", "hydra/launcher=", "hydra/sweeper=")

# bash replaces only what follows the last "=" of a word. zsh's emulation of bash has no COMP_WORDBREAKS.
_BASH = """\
_asr_complete() {{
  local candidate
  COMPREPLY=()
  while IFS= read -r candidate; do
    [[ ${{COMP_WORDBREAKS:-}} == *=* && $candidate == *=?* ]] && candidate=${{candidate#*=}}
    [[ -n ${{ZSH_VERSION:-}} || $candidate == *[=.] ]] || candidate+=' '
    COMPREPLY+=("$candidate")
  done < <(COMP_LINE=${{COMP_LINE:0:$COMP_POINT}} {query} 2>/dev/null)
}}
complete -o nospace -o default -F _asr_complete asr run.sh ./run.sh"""
_FISH = """\
function _asr_complete
  COMP_LINE=(commandline --current-process --cut-at-cursor) {query} 2>/dev/null
end
complete --command asr --command run.sh --arguments '(_asr_complete)'"""
_INSTALL = {"bash": _BASH, "zsh": f"autoload -Uz bashcompinit && bashcompinit\n{_BASH}", "fish": _FISH}
_UNINSTALL = {
    "bash": "complete -r asr run.sh ./run.sh\nunset -f _asr_complete",
    "zsh": "compdef -d asr run.sh ./run.sh\nunset -f _asr_complete",
    "fish": "complete --erase --command asr --command run.sh\nfunctions --erase _asr_complete",
}


def answer(request: str, flags: dict[str, Collection[str]]) -> str:
    """Return the text for a request such as install=bash. `flags` holds the values that each flag takes, if few."""
    action, _, shell = request.partition("=")
    if action not in ("install", "uninstall", "query") or shell not in SHELLS:
        raise UserError(
            f"--shell-completion {request} is not allowed: write install=SHELL or uninstall=SHELL, where SHELL is "
            f"one of {', '.join(SHELLS)}"
        )
    if action == "install":
        query = shlex.join([sys.executable, "-P", "-m", "asr", "run", "--shell-completion", f"query={shell}"])
        return _INSTALL[shell].format(query=query) + "\n"
    if action == "uninstall":
        return _UNINSTALL[shell] + "\n"
    with suppress(ValueError):  # a line with an open quote or a mistake, such as a wrong folder, has no completions
        return "".join(f"{word}\n" for word in completions(os.environ.get("COMP_LINE", ""), flags))
    return ""


def completions(line: str, flags: dict[str, Collection[str]]) -> list[str]:
    """Return the words that the last word of an unfinished command line may become."""
    *before, word = shlex.split(line) + ([""] if line.endswith(" ") or not line else [])
    if not before:
        return []
    program, *before = before
    if not program.endswith("run.sh"):
        if before[:1] != ["run"]:
            return ["run"] if not before and word and "run".startswith(word) else []
        before = before[1:]
    return sorted({candidate for candidate in _candidates(before, word, flags) if candidate.startswith(word)})


def _candidates(before: list[str], word: str, flags: dict[str, Collection[str]]) -> list[str]:
    pairs = list(zip(["", *before], before, strict=False))
    files = ConfigFiles([value for flag, value in pairs if flag in _FOLDER_FLAGS])
    previous = before[-1] if before else ""
    if previous in _RECIPE_FLAGS:
        return files.recipes
    if previous in _FOLDER_FLAGS or flags.get(previous):
        return list(flags.get(previous, ()))
    if word.startswith("-"):
        return list(flags)
    prefix = word[: len(word) - len(word.lstrip("+~"))]
    key, has_value, _ = word.removeprefix(prefix).partition("=")
    if has_value:
        listed = word[: max(word.index("="), word.rfind(",")) + 1]  # a sweep lists several choices
        return [listed + option for option in files.options(key)]
    recipe = next((each for each in before if each in files.recipes), None)
    if "." in key and not key.startswith("hydra."):
        overrides = [each for each in before if "=" in each and not each.startswith("-")]
        return [f"{prefix}{name}=" for name in _keys_of_section(key.partition(".")[0], recipe, overrides, files)]
    names = [*_PLAIN_KEYS, *_HYDRA_KEYS, *(f"{group}{sign}" for group in files.groups for sign in "=.")]
    recipes = [] if recipe or prefix else files.recipes
    return [*recipes, f"+{EXPERIMENT}=", *(prefix + name for name in names)]


def _keys_of_section(section: str, recipe: str | None, overrides: list[str], files: ConfigFiles) -> list[str]:
    """Return the dotted keys that a section has with the classes that the command line has chosen so far."""
    from asr.config.command import Command
    from asr.config.sweep_config import varies
    from asr.config.tree import merge
    from asr.settings.key_names import section_keys
    from asr.settings.keys import LR_SCALE

    command = Command.parse(recipe, [word for word in overrides if not varies(word)], files.own_folders)
    keys = [f"{section}.{name}" for name in section_keys(merge(command).tree, section) or []]
    return [*keys, LR_SCALE]
