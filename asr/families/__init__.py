"""Model families. A family owns all that differs between, say, a transducer and a chain model.

The class of a run's loss names its family, in the attribute `family`. A plain name, such as "chain", is a module of
this package. A dotted name is a module of any other package. That module's `FAMILY` is a subclass of `Family`.
"""

import importlib
import pkgutil

from asr.errors import UserError
from asr.families.base import Family, Lang, PreparedCorpus, SourceRun
from asr.settings import ModelSettings
from asr.settings.schema import fields_of

__all__ = ["Family", "Lang", "PreparedCorpus", "SourceRun", "family_class", "family_of"]

_DEFAULT_FAMILY = "transducer"


def family_class(name: str) -> type[Family]:
    """Return the family that the attribute `family` of a loss or a model names."""
    module = name if "." in name else f"{__name__}.{name}"
    try:
        return importlib.import_module(module).FAMILY
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"the model family '{name}' cannot be imported ({error}). The module {module} must define FAMILY, "
            "a subclass of asr.families.Family."
        ) from None


def family_of(settings: ModelSettings) -> Family:
    """Return the family of a run. Raises `UserError` if its model, loss and decoding method do not belong together."""
    family = family_class(settings.family)
    model_family = _family_of_model(settings)
    method = settings.decode.method
    if model_family is not family or method not in family.decode_methods:
        candidates = (family, model_family, family_class(_DEFAULT_FAMILY), *_bundled_families().values())
        method_family = next(each for each in candidates if method in each.decode_methods)
        involved = dict.fromkeys((model_family, family, method_family))
        raise UserError(
            f"model is for {model_family.description}, loss is for {family.description}, decode is for "
            f"{method_family.description}. All three must be for one family: start from a recipe such as "
            + ", or ".join(f"{each.example_recipe} for {each.description}" for each in involved)
            + "."
        )
    return family(settings)


def _family_of_model(settings: ModelSettings) -> type[Family]:
    """Return the family that the model's attribute `family` names. A model that names none is a transducer.

    A user's model may have a `family` that means something else, such as the kind of its encoder.
    """
    name = str(getattr(settings.model, "family", _DEFAULT_FAMILY))
    is_setting = "family" in fields_of(type(settings.model))
    is_family = not is_setting and ("." in name or name in _bundled_families())
    if name == settings.family or is_family:
        return family_class(name)
    return family_class(_DEFAULT_FAMILY)


def _bundled_families() -> dict[str, type[Family]]:
    modules = {
        found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    }
    return {name: module.FAMILY for name, module in modules.items() if hasattr(module, "FAMILY")}
