"""Every public class pickles as a call of `load`, on its name, a format number and plain data.

So the path of `load` must never change, and the classes are free to move.
"""

import copyreg
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxkde._band import Band
from jaxkde._density.grid import Grid
from jaxkde._ecdf import DKWTest
from jaxkde._kde import KDE
from jaxkde._kernels import BY_NAME, Kernel
from jaxkde._questions.modes import Modes
from jaxkde._questions.region import Region
from jaxkde._selection.result import Reason, Selection, Status, Ties, Trace
from jaxkde._stored import density
from jaxkde._two_sample import TwoSampleTest
from jaxkde.theory import NormalMixture

State = dict[str, Any]


class _Form(NamedTuple):
    classes: tuple[type, ...]
    pack: Callable[[Any], State]
    unpack: Callable[[State], Any]


def _of_arrays(cls: type) -> _Form:
    def pack(result: Any) -> State:
        return {f.name: jax.device_get(getattr(result, f.name)) for f in dataclasses.fields(cls)}

    return _Form((cls,), pack, lambda state: cls(**jax.device_put(state)))


def _of_codes(cls: type[enum.IntEnum]) -> _Form:
    return _Form((cls,), lambda code: {"name": code.name}, lambda state: cls[state["name"]])


_FORMS = {
    **{
        cls.__name__: _of_arrays(cls)
        for cls in (Band, DKWTest, Selection, Ties, Trace, TwoSampleTest)
    },
    **{cls.__name__: _of_codes(cls) for cls in (Reason, Status)},
    "KDE": _Form(
        (KDE,),
        lambda kde: density.pack(kde.selection, kde._held, kde._frame, kde._split, kde._copies),
        lambda state: KDE(*density.unpack(state)),
    ),
    "Modes": _Form((Modes,), density.pack_modes, density.unpack_modes),
    "Region": _Form((Region,), density.pack_region, density.unpack_region),
    "Grid": _Form((Grid,), density.pack_grid, density.unpack_grid),
    "Kernel": _Form((Kernel,), lambda kernel: dict(vars(kernel)), lambda state: Kernel(**state)),
    "built-in kernel": _Form(
        tuple({type(kernel) for kernel in BY_NAME.values()}),
        lambda kernel: {"name": kernel.name},
        lambda state: BY_NAME[state["name"]],
    ),
    "NormalMixture": _Form(
        (NormalMixture,),
        lambda mixture: jax.device_get(vars(mixture)),
        # Unchecked, since it may be a batch.
        lambda s: NormalMixture.tree_unflatten(None, (s["weights"], s["means"], s["covariances"])),
    ),
}


def load(name: str, number: int, state: State) -> Any:
    if number > density.FORMAT:
        raise ValueError(
            f"this {name} was pickled by a later release of jaxkde; upgrade to load it."
        )
    if number == 5 and name in ("KDE", "Region"):
        state = density.from_format_5(state)
    return _FORMS[name].unpack(state)


def _register(name: str, form: _Form) -> None:
    for cls in form.classes:
        copyreg.pickle(cls, lambda item: (load, (name, density.FORMAT, form.pack(item))))


for _entry in _FORMS.items():
    _register(*_entry)
