"""Every message that crosses a connection, a module for each conversation.

Control messages state what is true now rather than what has changed, so the next one repairs
whatever a stale one got wrong. Payloads are bytes that only a client or a worker ever opens.
"""

# ruff: noqa: F403
from ebbtide.model.messages.base import *
from ebbtide.model.messages.calls import *
from ebbtide.model.messages.demand import *
from ebbtide.model.messages.managers import *
from ebbtide.model.messages.nodes import *
from ebbtide.model.messages.questions import *
from ebbtide.model.messages.residents import *
from ebbtide.model.messages.teams import *
from ebbtide.model.messages.workers import *
