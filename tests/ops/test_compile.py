"""The Triton kernels compile for each generation of cards, into code that can be fast. Nothing is run."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, clean_environment

HERE = Path(__file__).parent
JOINT_PRODUCTS = {"_arc_scores", "_logit_gradient", "_weight_gradient", "_hidden_gradient"}
TDT_PRODUCTS = {"_duration_logits"}
LSTM_PRODUCTS = {"forward_steps", "backward_steps"}


def compile_for(architecture, scripts):
    pytest.importorskip("triton")
    command = [sys.executable, HERE / "compile_kernels.py", str(architecture), *scripts]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def kernels_in_the_source():
    """Name the Triton functions that no other one calls."""
    modules = [ast.parse(path.read_text()) for path in (ROOT / "asr").rglob("*.py")]
    jitted = [
        node
        for module in modules
        for node in module.body
        if any(ast.unparse(decorator).startswith("triton.jit") for decorator in getattr(node, "decorator_list", ()))
    ]
    helpers = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted} - helpers


def check_products(variants, names):
    products = [variant for variant in variants if variant["uses_tensor_cores"]]
    assert {product["name"] for product in products} == names
    for product in products:
        assert not product["has_two_byte_accesses"], product
        assert product["loads_ahead"], product
        assert not product["needs_scratch_memory"], product  # we give Triton no allocator


def test_the_joints_products_load_whole_blocks_on_a_card_without_tma():
    check_products(compile_for(80, [HERE / "launches/unusual/joint_odd_widths.py"]), JOINT_PRODUCTS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 89, 90, 100, 120])
def test_every_kernel_compiles_and_fits(architecture):
    variants = compile_for(architecture, sorted(HERE.glob("launches/*.py")))
    assert {variant["name"] for variant in variants} == kernels_in_the_source()
    check_products(variants, JOINT_PRODUCTS | TDT_PRODUCTS | LSTM_PRODUCTS)
    for variant in variants:
        assert variant["shared_kib"] <= variant["card_shared_kib"], variant
        assert variant["tensor_memory_columns"] <= 512, variant
        if variant["name"] in LSTM_PRODUCTS:
            # All its programs are resident at once. The driver keeps 1 KiB of shared memory for each.
            programs = variant["programs_per_multiprocessor"]
            assert programs * (variant["shared_kib"] + 1) <= variant["card_shared_kib"] + 1, variant
            assert programs * variant["tensor_memory_columns"] <= 512, variant
            assert programs * variant["warps"] * 32 * 256 <= 2**16, variant  # registers, at the most for each thread


@pytest.mark.slow
def test_unusual_sizes_and_float32_compile_and_fit_the_smallest_card():
    variants = compile_for(89, sorted(HERE.glob("launches/unusual/*.py")))
    check_products(variants, JOINT_PRODUCTS | TDT_PRODUCTS | LSTM_PRODUCTS)
    assert all(variant["shared_kib"] <= variant["card_shared_kib"] for variant in variants)
    optimizer_passes = [variant for variant in variants if variant["name"] == "over_blocks"]
    assert len(optimizer_passes) == 14
    assert all(variant["has_16_byte_loads"] for variant in optimizer_passes)
