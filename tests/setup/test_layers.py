import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "scripts/layers.py"


@pytest.mark.parametrize(
    ("file", "line", "breach"),
    [
        ("routing/a.py", "from routebook.log.bus import Bus", "routing/ may not import log/"),
        ("schemas/a.py", "from routebook import cards", "schemas/ may not import api/"),
        ("log/a.py", "from ..routing import state", "log/ may not import routing/"),
        ("api/a.py", "def f():\n    from . import services", "api/ may not import services/"),
        ("replay/a.py", "import routebook.routing.state", ""),
    ],
)
def test_an_upward_import_fails_the_check(tmp_path, file, line, breach):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(line)
    check = subprocess.run([sys.executable, CHECK], cwd=tmp_path, capture_output=True, text=True)
    assert (check.returncode, breach in check.stderr) == (bool(breach), True)
