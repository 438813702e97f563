"""`ebbtide token`."""

from typing import Annotated

from typer import Option

from ebbtide.cli.options import DEFAULT_ADDRESS, Address, Json, StateDir, ask, group
from ebbtide.model.credentials import Role, check_user_name
from ebbtide.wire import tokens

app = group("Make, list and revoke tokens.")


@app.command("create")
def create_token(
    name: str,
    role: Role = "user",
    cluster: Annotated[str, Option(help="Confine it to this virtual cluster.")] = "",
    weight: Annotated[float, Option(help="Its user's share, beside others'.")] = 1.0,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
) -> None:
    """Print a new token. The head keeps only a hash, so it cannot be shown again."""
    from ebbtide.model.messages import CreateToken

    check_user_name(name)
    token = tokens.new_token(name)
    pin = ask(address, state_dir, str, CreateToken, token.id, role, token.verifier, cluster, weight)
    print(token._replace(pin=pin))


@app.command("list")
def list_tokens(
    address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None, json: Json = False
) -> None:
    """Show the names and roles of the tokens that are good."""
    from ebbtide.cli import render
    from ebbtide.model import messages, status

    listing = ask(address, state_dir, list[status.Token], messages.ListTokens)
    (render.as_json if json else render.tokens)(listing)


@app.command("revoke")
def revoke_token(name: str, address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None) -> None:
    """Close the token's connections, and end the work and the nodes that came with it."""
    from ebbtide.model.messages import RevokeToken

    ask(address, state_dir, None, RevokeToken, name)
    print(f"Revoked {name}.")
