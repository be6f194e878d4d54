"""Install a wheel and a git URL into empty environments outside the checkout, and start every recipe from each.

Both are made of the last commit. Arguments are for pip, to install PyTorch first.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = "classic,robots,driving,mahjong"
# Each recipe's own networks and environment, for one short iteration.
START = """
import pathlib, sys
import hotlap
from hotlap.config.recipes import load_recipe, recipe_names

package = pathlib.Path(hotlap.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
for name in recipe_names():
    settings = {"steps": 1, "num_envs": 4, "workers": 0, "compile": "off", "algo": {"horizon": 16}}
    if load_recipe(name).settings.get("imitate"):
        settings["imitate"] = {"steps": 1, "algo": {"horizon": 16}}
    assert hotlap.train(name, **settings, out=f"started/{name}", quiet=True).state_dict()
    print("started", name, flush=True)
"""


def check(source: str, folder: Path, torch: list[str]) -> None:
    venv.create(folder / "venv", with_pip=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program: str, *arguments: str, status: int = 0) -> str:
        command = [folder / "venv/bin" / program, *arguments]
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert result.returncode == status, (arguments, result.stdout, result.stderr)
        return result.stderr if status else result.stdout

    run("pip", "install", "--no-compile", *torch)
    run("pip", "install", "--no-compile", source)
    names = [line.split()[0] for line in run("hotlap", "list").splitlines()]
    run("hotlap", "train", "cartpole-ppo", "out=base")
    assert json.loads(run("hotlap", "eval", "base", "--json", "--episodes", "10"))["return_mean"] >= 450
    run("hotlap", "export", "base", "--format", "pt2")
    run("hotlap", "report", "base")
    for name, extra in {"go1-walk": "robots", "hopper-ppo": "classic", "drive": "driving"}.items():
        assert f"hotlap[{extra}]" in run("hotlap", "train", name, status=2)
    print(f"{source}: the base install trains, scores, exports and reports", flush=True)

    run("pip", "install", "--no-compile", f"hotlap[{EXTRAS}]")  # adds them to what is installed
    assert run("python", "-c", START).splitlines() == [f"started {name}" for name in names]
    print(f"{source}: all {len(names)} recipes start", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        url = f"git+{ROOT.as_uri()}"
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, url], check=True)
        for name, source in {"wheel": next(Path(scratch).glob("*.whl")).as_uri(), "git": url}.items():
            check(source, Path(scratch, name), sys.argv[1:] or ["torch"])
