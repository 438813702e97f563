"""Runs Slurm's own commands."""

import asyncio
import contextlib
import os
import re
import tempfile
from asyncio.subprocess import PIPE

# These would change a request, filter a listing, describe a job that the manager itself runs in,
# or hand the head's credentials to its nodes, since a job inherits sbatch's environment.
_WITHHELD = re.compile(
    r"(SBATCH|SQUEUE|SCANCEL)_|SLURM_(?!CONF|JWT$|SACK_)|EBBTIDE_(?!TLS$|RELAY$)"
)
# The controller may have acted on a request that failed in one of these ways.
_NO_ANSWER = re.compile(
    r"timed out|zero bytes|unable to contact|communication|connection|socket|broken pipe"
    r"|unexpected (missing|message)|message (send|receive)",
    re.IGNORECASE,
)


class SlurmError(Exception):
    """A command failed, and may have taken effect."""


class Rejected(SlurmError):
    """A command failed, and took no effect."""


async def run(program: str, *options: str, stdin: str = "") -> str:
    environment = {name: text for name, text in os.environ.items() if not _WITHHELD.match(name)}
    try:
        # Not a pipe, which cannot be written to once a quick command has ended.
        with tempfile.TemporaryFile() as given:
            given.write(os.fsencode(stdin))
            given.seek(0)
            process = await asyncio.create_subprocess_exec(
                program,
                *options,
                stdin=given,
                stdout=PIPE,
                stderr=PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the head, which still has jobs to cancel.
            )
    except FileNotFoundError:
        raise Rejected(
            f"{program} is not on PATH: run this manager where Slurm's commands work"
        ) from None
    try:
        out, err = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        raise
    if process.returncode == 0:
        return out.decode(errors="replace")
    lines = dict.fromkeys(filter(None, err.decode(errors="replace").splitlines()))
    said = "; ".join(line.removeprefix(f"{program}: ").removeprefix("error: ") for line in lines)
    answered = said and (process.returncode or 0) > 0 and not _NO_ANSWER.search(said)
    failure = Rejected if answered else SlurmError
    raise failure(f"{program}: {said or f'it ended with status {process.returncode}'}")
