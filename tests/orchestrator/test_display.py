from rich.console import Console

from rollmill.progress import ArmProgress, Progress
from rollmill.runtime.display import panel
from rollmill.terminal import plain


def test_plain_spells_out_what_a_terminal_would_obey():
    assert plain("a\x1b[2J\r\x9b\u202e\ud800 é\r\n\tb") == "a\\x1b[2J\\r\\x9b\\u202e\\ud800 é\n\tb"


def test_the_panel_fits_the_terminal_and_reads_no_markup():
    arms = [ArmProgress("s", f"[red]arm{n}", 10, simulated=True, scored=4, passed=1, errors=2) for n in range(100)]
    progress = Progress(arms=arms, state="running", trials_per_s=12, seconds_left=50, last_error="[/x]\x1b[2J\nmore")
    console = Console(width=80, force_terminal=False)
    with console.capture() as captured:
        console.print(panel("title", progress, height=24))
    text = captured.get()
    for part in ("400 of 1,000", "12.0/s", "0:00:50 left", "[red]arm0", "25.0% simulated", "provisional", "85 more"):
        assert part in text
    assert "\x1b" not in text
    assert len(text.splitlines()) < 24
