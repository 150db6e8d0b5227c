"""A GPU machine may have torch, Triton, Numba and pytest, and none of our extras."""

import os
import subprocess
import sys

from tests.helpers.child import ROOT

HIDDEN = "expecttest jiwer kaldi_native_fbank kaldi_native_io matplotlib pytest_benchmark soundfile".split()
HIDDEN += ["torchaudio", "xdist"]


def collected(*arguments, setup=""):
    """The test ids that pytest finds without those packages. Any error in collecting fails."""
    script = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))\n{setup}\nimport pytest\n"
    command = [sys.executable, "-c", script + "sys.exit(pytest.main())", "--collect-only", "-q", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return [line for line in done.stdout.splitlines() if "::" in line]


def test_everything_is_collected_and_the_gpu_tests_are_chosen():
    chosen = collected("tests", "benchmarks", "-p", "benchmarks.gpu_tests")  # it chooses after collecting
    assert chosen[0].startswith("tests/lstm/test_barriers.py")
    files = {test.partition("::")[0] for test in chosen}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/dispatch/test_*.py")} < files
    stock = [test for test in chosen if test.startswith("tests/lstm/test_stock.py")]
    assert stock and all("triton" in test for test in stock)


def test_on_a_gpu_the_aims_come_first_and_auto_last():
    setup = "import benchmarks.record, benchmarks.warm_check, benchmarks.machine as m; m.ON_GPU = True"
    names = [test.partition("::")[2] for test in collected("benchmarks", setup=setup)]
    assert names[:3] == [f"test_training[float16-{shape}]" for shape in ("encoder", "kaldi", "awd")]
    assert names[3:7] == [
        "test_stock_layer[float16-GRU-speech]",
        "test_layer_norm_lstm[speech-float32]",
        "test_ode",
        "test_peepholes_and_clip[float16-speech]",
    ]
    assert names.index("test_step[lm-awd-wt2]") < names.index("test_auto[encoder]")
