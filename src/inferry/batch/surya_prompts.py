"""Surya's prompts, which are its makers' and must match its training to the letter.

They are read from the source of an installed `surya-ocr` package. It is never imported, so it needs
none of its dependencies, which clash with ours.
"""

import ast
from importlib.util import find_spec
from pathlib import Path

from inferry.system.files import read_text

# Each constant in the package, and our name for that prompt.
_KINDS = {
    "HIGH_ACCURACY_BBOX_PROMPT": "page",
    "LAYOUT_PROMPT": "layout",
    "BLOCK_PROMPT": "block",
    "TABLE_REC_PROMPT": "table",
}
KINDS = tuple(_KINDS.values())
HOW_TO_GET_THEM = (
    "run `pip install --no-deps 'surya-ocr>=0.22'`, or give it under [prompts] in a profile file "
    'that has extends = "surya"'
)


def installed_prompts() -> dict[str, str]:
    """Empty where the package is missing, or is too old to have them."""
    package = find_spec("surya")
    if not package or not package.origin:
        return {}
    path = Path(package.origin).parent / "inference" / "prompts.py"
    if not path.is_file():
        return {}
    prompts = {}
    for statement in ast.parse(read_text(path)).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name in _KINDS:
                prompts[_KINDS[name]] = text
    return prompts
