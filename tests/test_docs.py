"""Every Python example in the docs runs. Those that need a model server run in serving/test_commands.py."""

import re
import sys

import pytest
from support import ROOT, run

EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.gpu] if "import cupy" in code else [])
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import openai" not in code
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    if "import transformers" in code:
        pytest.importorskip("transformers")
    assert not re.search(r"\wWarning", run([sys.executable, "-c", code], tmp_path))
