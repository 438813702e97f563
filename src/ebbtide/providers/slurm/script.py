"""The batch script. Slurm may keep a copy, so it holds the path of the secrets and not them."""

import shlex
from pathlib import Path

from ebbtide.model.provision import TIME_LEFT_VARIABLE
from ebbtide.providers.slurm.settings import SlurmSettings

# Only Slurm knows the limit that a partition or a QOS gave the job. Before 23.02 it must be asked,
# and that comes first since `setup` may change PATH. The end is noted on bash's clock, SECONDS.
_FIND_END = r"""
if [[ -n $SLURM_JOB_END_TIME ]]; then
  ebbtide_end=$((SECONDS + SLURM_JOB_END_TIME - $(date +%s)))
else
  if left=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L); then
    since=$SECONDS
  else
    left=$ebbtide_limit since=0
  fi
  if [[ $left =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]]; then
    part=("${BASH_REMATCH[@]}")
    hours=$((10#0${part[2]} * 24 + 10#0${part[4]}))
    seconds=$(((hours * 60 + 10#${part[5]}) * 60 + 10#${part[6]}))
    # A limit of zero is no limit.
    if ((seconds)) || [[ $left != "$ebbtide_limit" ]]; then ebbtide_end=$((since + seconds)); fi
  fi
fi
"""

# The file serves once, so a job that is doubled, requeued or already stopped starts no node.
_TAKE_SECRETS = rf"""
set +x
if [[ ! -r $ebbtide_secrets ]]; then
  echo "$ebbtide_secrets is missing: this node has started before, or was stopped" >&2
  exit 1
fi
while IFS= read -r -d '' secret; do export "$secret"; done <"$ebbtide_secrets"
rm -f -- "$ebbtide_secrets"
if [[ -n ${{ebbtide_end-}} ]]; then
  export {TIME_LEFT_VARIABLE}=$((ebbtide_end > SECONDS ? ebbtide_end - SECONDS : 0))
fi
"""


def job_script(command: list[str], settings: SlurmSettings, secrets: Path) -> str:
    lines = [
        "#!/bin/bash",
        f"ebbtide_secrets={shlex.quote(str(secrets))}",
        f"ebbtide_limit={shlex.quote(settings.time_limit or '')}",
        _FIND_END,
        # Not `set -e`, which the scripts of module systems and conda are not written for.
        *(f"eval {shlex.quote(_unix(step))} || exit" for step in settings.setup),
        _TAKE_SECRETS,
        f"exec {shlex.join(command)}",  # So that Slurm's signals reach the node itself.
    ]
    return "\n".join(lines) + "\n"


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n")
