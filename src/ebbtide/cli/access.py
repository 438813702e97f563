"""`ebbtide token`."""

from typing import Annotated

from typer import Argument, Option

from ebbtide.cli.options import DEFAULT_ADDRESS, Address, Json, Rows, StateDir, ask, examples, group
from ebbtide.model.credentials import Role, check_user_name
from ebbtide.wire import tokens

app = group("Make, list and revoke tokens.", "token create ada", "token list")


@app.command(
    "create",
    epilog=examples("token create ada --cluster risk", "token create wall --role read-only"),
)
def create_token(
    name: Annotated[str, Argument(help="Whose it is.")],
    role: Annotated[Role, Option(help="What it allows.")] = "user",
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


@app.command("list", epilog=examples("token list", "token list --json"))
def list_tokens(
    rows: Rows = 50,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Show the names and roles of the tokens that are good."""
    from ebbtide.cli import render, terminal
    from ebbtide.model import messages, status

    listing = ask(address, state_dir, list[status.Token], messages.ListTokens)
    terminal.as_json(listing) if json else terminal.show(render.tokens(listing).first(rows))


@app.command("revoke", epilog=examples("token revoke ada"))
def revoke_token(name: str, address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None) -> None:
    """Close the token's connections, and end the work and the nodes that came with it."""
    from ebbtide.model.messages import RevokeToken

    ask(address, state_dir, None, RevokeToken, name)
    print(f"Revoked {name}.")
