"""The distribution installs and runs away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, greedy

PACKAGES = ["vllm_lora", *(f"vllm_lora_{name}" for name in ("kernels", "cpu", "cuda", "neuron"))]


def run(*words, **options):
    return subprocess.check_output([sys.executable, *map(str, words)], **options).decode()


def repository_of_head(tmp_path):
    """A new one, since pip's partial clone of a shallow checkout starts git without end."""
    folder = tmp_path / "repository"
    subprocess.check_call(["git", "archive", "-o", tmp_path / "head.tar", "HEAD"], cwd=ROOT)
    folder.mkdir()
    subprocess.check_call(["tar", "-xf", tmp_path / "head.tar", "-C", folder])
    author = "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=no"
    for words in ["init"], ["add", "--force", "."], ["commit", "-m", "HEAD"]:
        subprocess.check_output(["git", *author, *words], cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_command(llm, model, adapters, tmp_path, source):
    if source == "wheel":
        run("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("vllm_lora-*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{repository_of_head(tmp_path).as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    installed = sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info")
    assert installed == sorted(["bin", *PACKAGES])

    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PYTHONUTF8": "1"}}
    assert run("-c", "import vllm_lora; print(vllm_lora.__file__)", **away).startswith(str(site))
    flags = ["--lora", f"a={adapters[0].path}", "--prompt", "the fox", "--max-tokens", 4]
    printed = run(site / "bin/vllm-lora", "generate", model, *flags, **away)
    outputs = llm.generate(["the fox"] * 2, greedy(4), lora_request=[None, adapters[0]])
    assert printed == "[base] {}\n[a] {}\n".format(*(o.outputs[0].text for o in outputs))


def test_the_light_modules_import_no_heavy_library():
    program = (
        "import sys, vllm_lora.entrypoints.cli, vllm_lora.core.scheduler, vllm_lora.lora.request\n"
        "import vllm_lora.ray_data\n"
        "print(*sorted(sys.modules.keys() & {'torch', 'transformers', 'numba', 'fastapi', 'ray'}))"
    )
    assert run("-c", program).strip() == ""


@pytest.mark.slow
def test_the_engines_need_none_of_the_servers_packages(model):
    program = (
        "import sys\n"
        "web = 'fastapi', 'starlette', 'uvicorn', 'prometheus_client', 'pydantic'\n"
        "sys.modules.update(dict.fromkeys(web))\n"
        "from vllm_lora import LLM, AsyncLLMEngine\n"
        "print(LLM(sys.argv[1], device='cpu').generate('a', use_tqdm=False)[0].finished)"
    )
    assert run("-c", program, model).strip() == "True"


def test_vllms_other_import_paths():
    from vllm_lora import LLMEngine
    from vllm_lora.v1.engine import llm_engine

    assert llm_engine.LLMEngine is LLMEngine
