"""Follows docs/tutorial.md, with tiny models in place of those that it names."""

import json
import re
import shlex
import shutil
from pathlib import Path

from rlhf.cli import main
from tests import labelled, tiny
from tests.session.test_hub import files_in

DOCS = tiny.ROOT / "docs"


def test_both_months_of_the_tutorial(hub):
    shutil.copytree(DOCS / "tutorial", ".", dirs_exist_ok=True)
    chat = tiny.save("chat", tiny.model("llama", max_position_embeddings=512), tiny.tokenizer(tiny.TEMPLATE))
    page = (DOCS / "tutorial.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat))
    page = page.replace("cross-encoder/ms-marco-MiniLM-L6-v2", str(labelled.encoder_folder(Path("encoder"))))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if code.startswith("# "):
            Path(code.split()[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                main(shlex.split(line)[1:])
    assert hub.repositories == {"me/support-assistant": {"private": True, "files": files_in("models/february")}}
    card = Path("models/march/README.md").read_text()
    assert all(f"{number}. `{run}`" in card for number, run in enumerate(("january", "february", "march"), 1))
    gate = json.loads(Path("gates/february/summary.json").read_text())
    assert gate["passed"] and "january" in gate["baseline"] and gate["after"]["eval/support/overlap"] == 0
