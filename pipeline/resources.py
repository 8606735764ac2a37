"""Where the recipes, schemas and notices that ship with npupack lie."""

from pathlib import Path

PACKAGE = Path(__file__).parent

# A wheel carries them inside the package; a checkout keeps them at its top.
DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent

# The text that the numerical check and the run on a phone use.
PASSAGE = PACKAGE / "passage.txt"
