"""Every program compiles for Ampere and Hopper, with no spills, to instructions that round as specified."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import goldens
import pytest

pytest.importorskip("triton")

from kvdelta.kernels.triton import programs

pytestmark = pytest.mark.slow

# No fma, no approx, no ftz, and no add or mul without `rn`, which the assembler would be free to fuse.
EXACT = re.compile(
    r"(add|sub|mul|div|sqrt)\.rn\.f32|(abs|neg|min|max|mov|selp|setp\.\w+)\.f32|cvt\.rn\.f32\.[su](32|64)"
)
SHARED_MEMORY = 99 * 1024  # What a program may have on the smallest Ampere or Ada GPU.


def test_no_program_unpacks_a_nested_tuple_which_triton_3_6_cannot_compile():
    trees = (ast.parse(path.read_text()) for path in Path(programs.__file__).parent.glob("*.py"))
    tuples = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Tuple))
    targets = [node for node in tuples if isinstance(node.ctx, ast.Store)]
    assert targets and not [ast.unparse(x) for x in targets if any(isinstance(each, ast.Tuple) for each in x.elts)]


@pytest.mark.parametrize("architecture", [80, 90])
def test_programs_compile_at_start_up_to_exact_instructions_that_spill_no_register(architecture, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, goldens.ROOT / "tests" / "ptx.py", str(architecture)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    source = "".join(path.read_text() for path in Path(programs.__file__).parent.glob("*.py"))
    assert {each["name"] for each in compiled} == set(re.findall(r"@triton\.jit\(.*\)\ndef (\w+)", source))

    seen = set()
    for each in compiled:
        instructions = set(re.findall(r"^[\s{]*(?:@\S+\s+)?([a-z]\w*(?:\.[\w:]+)+)", each["ptx"], re.MULTILINE))
        floats = {name for name in instructions if re.search(r"\.(b|t)?f(16|32|64)", name)}
        assert each["name"] == "attend_codes" or all(map(EXACT.fullmatch, floats)), each["name"]
        assert " 0 bytes spill stores, 0 bytes spill loads" in each["report"], each["name"]
        assert each["when"] == "start-up", f"A request at 8B shapes would wait for {each['name']} to compile."
        assert f".target sm_{architecture}" in each["ptx"] and each["shared"] <= SHARED_MEMORY
        if each["name"] in ("multiply", "multiply_each", "add_scaled", "attend", "attend_codes", "encode", "decode"):
            assert any("mma" in name and "s32.s8.s8" in name for name in instructions), each["name"]
        if each["name"] in ("read", "predict", "measure", "write"):  # They count on each element staying in one thread.
            assert each["shared"] == 0, each["name"]
        seen |= floats
    assert {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= seen
