import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hierarchical_text.py"


def test_the_hierarchical_model_beats_the_majority_label():
    accuracy, baseline = runpy.run_path(str(EXAMPLE))["main"](size=300, epochs=4)
    assert accuracy > baseline + 0.2
