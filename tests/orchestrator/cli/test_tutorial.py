"""The tutorial's files and commands, as it has them. `rollmill` runs in this process, and the rest in a shell."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from tests.perf.harness import ROOT


def test_the_tutorial_works_and_says_what_happens(cli):
    trial, printed = "", {}
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, block in re.findall(r'^```\w+(?: title="(.+?)")?\n(.*?)^```', text, re.MULTILINE | re.DOTALL):
        if name:
            Path(name).write_text(block)
            continue
        for line in block.replace("$TRIAL", "{trial}").splitlines():
            found = re.fullmatch(r"(TRIAL=\$\()?rollmill (.*?)(?: \| tail -1\)| > (\S+))?", line)
            if not found:
                subprocess.run(line, shell=True, check=True)
                continue
            arguments = shlex.split(found[2].format(trial=trial))
            code, out, err = cli(*arguments)
            assert code == 0, f"{line}\n{err}"
            printed.setdefault(arguments[0], out)
            trial = out.split()[-1] if found[1] else trial
            if found[3]:
                Path(found[3]).write_text(out)

    assert re.findall(r"^5 +\w+ +48/48 +(\S+)", printed["report"], re.MULTILINE) == ["0.000"] * 2
    assert "the agent's code" in printed["compare"] and printed["compare"].count(" better\n") == 2
    first, second = (float(Path(f"runs/{name}/spend.json").read_text()) for name in ("first", "second"))
    assert 0 < second < first
    wrong = json.loads(cli("sql", "runs/second", "-f", "json", f"FROM trials WHERE trial_id = '{trial}'").out)[0]
    calls = [message["tool_calls"][0] for message in json.loads(wrong["messages"]) if message.get("tool_calls")]
    box = int(wrong["task_id"].split("-")[1])
    right = [{"item": item, "box": box} for item in ("mug", "lamp", "book", "vase", "clock")]
    step = next(n for n, call in enumerate(calls, 1) if json.loads(call["function"]["arguments"]) not in right)
    assert f"Reply {step} of" in printed["fork"]
    assert r"\label{tab:packing-scores}" in Path("scores.tex").read_text()
    assert Path("figures/packing-differences.pdf").is_file()
