"""Start-up imports, shell completion and the public names."""

from helpers import run_python

import tailwise


def test_help_imports_no_large_dependency_and_completion_works():
    program = "import sys, tailwise.cli.main; print(*sys.modules)"
    assert not {"numpy", "torch", "pydantic", "rich.console"} & set(run_python("-c", program).split())
    environment = {"_TAILWISE_COMPLETE": "complete_bash", "COMP_WORDS": "tailwise train --me", "COMP_CWORD": "2"}
    assert set(run_python("-m", "tailwise", **environment).split()) == {"--method", "--merge"}


def test_every_public_name_loads():
    assert all(getattr(tailwise, name).__doc__ for name in tailwise.__all__)
