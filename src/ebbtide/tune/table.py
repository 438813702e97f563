"""The live table of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ebbtide.tune.allocation import Running
from ebbtide.tune.results import Result

MAX_ROWS = 15


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self.shown = console.is_terminal or console.is_jupyter if wanted is None else wanted
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)

    def show(self, results: Sequence[Result], running: Mapping[int, Running], why: str) -> None:
        def state(result: Result) -> str:
            if result.done:
                return "failed" if result.error else "pruned" if result.pruned else "done"
            return "running" if result.number in running else "waiting"

        counts = ", ".join(f"{n} {name}" for name, n in Counter(map(state, results)).items())
        columns = ("Trial", "State", "CPUs", "Reports", "Value", "Config")
        table = Table(
            *(Column(name, no_wrap=True, overflow="ellipsis") for name in columns),
            caption=Text(counts + f"\n{why}" * bool(why)),
            caption_justify="left",
            box=None,
            pad_edge=False,
        )
        table.columns[-1].no_wrap = False
        ended = [result for result in results if result.done][-MAX_ROWS:]
        for result in [*(results[number] for number in running), *reversed(ended)][:MAX_ROWS]:
            held = running[result.number].resources if result.number in running else []
            value = result.error or result.value
            table.add_row(
                str(result.number),
                state(result),
                f"{sum(bundle.get('cpu', 0) for bundle in held):g}" * bool(held),
                str(len(result.reports)),
                f"{value:.5g}"
                if isinstance(value, float)
                else repr(value)[:24] * (value is not None),
                repr(result.config)[:80],
            )
        self._live.update(table)
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        self._live.stop()
